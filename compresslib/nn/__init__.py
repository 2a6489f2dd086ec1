"""Drop-in modules."""

from .binary import BinaryConv2d, BinaryLinear
from .codebook import CodebookConv2d, CodebookLinear
from .distillation import DistillationLoss

__all__ = ["BinaryConv2d", "BinaryLinear", "CodebookConv2d", "CodebookLinear", "DistillationLoss"]
