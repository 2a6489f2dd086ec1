"""Drop-in modules."""

from .codebook import CodebookConv2d, CodebookLinear

__all__ = ["CodebookConv2d", "CodebookLinear"]
