"""Makes trained PyTorch networks 10 to 40 times smaller."""

from . import nn, ops
from .nn.binary import unfreeze
from .nn.notes import freeze
from .nn.swap import decompress
from .pipeline.compare import Comparison, compare
from .pipeline.compress import compress, plan
from .pipeline.report import Report, report
from .quantize.methods import PQ, Dense
from .storage.files import load, save

__all__ = [
    "PQ",
    "Comparison",
    "Dense",
    "Report",
    "compare",
    "compress",
    "decompress",
    "freeze",
    "load",
    "nn",
    "ops",
    "plan",
    "report",
    "save",
    "unfreeze",
]
