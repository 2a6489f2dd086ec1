"""Drop-in modules."""

from .binary import BinaryConv2d, BinaryLinear
from .codebook import CodebookConv2d, CodebookLinear

__all__ = ["BinaryConv2d", "BinaryLinear", "CodebookConv2d", "CodebookLinear"]
