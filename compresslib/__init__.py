"""Makes trained PyTorch networks 10 to 40 times smaller."""

from . import nn, ops
from .nn.binary import unfreeze
from .nn.notes import freeze
from .nn.swap import decompress
from .pipeline.binarize import binarize
from .pipeline.compare import Comparison, compare
from .pipeline.compress import compress, plan
from .pipeline.recipes import BitGoesDown
from .pipeline.report import Report, report
from .quantize.methods import PQ, Binary, Dense, Shared
from .storage.files import load, save
from .storage.onnx_export import export_onnx
from .train.distill import distill
from .train.fit import fit
from .train.settings import History

__all__ = [
    "PQ",
    "Binary",
    "BitGoesDown",
    "Comparison",
    "Dense",
    "History",
    "Report",
    "Shared",
    "binarize",
    "compare",
    "compress",
    "decompress",
    "distill",
    "export_onnx",
    "fit",
    "freeze",
    "load",
    "nn",
    "ops",
    "plan",
    "report",
    "save",
    "unfreeze",
]
