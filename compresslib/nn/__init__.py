"""Drop-in modules."""

from .binary import BinaryConv2d, BinaryLinear
from .codebook import CodebookConv2d, CodebookLinear
from .convolutions import (
    CodebookConv1d,
    CodebookConv3d,
    CodebookConvTranspose1d,
    CodebookConvTranspose2d,
    CodebookConvTranspose3d,
)
from .distillation import DistillationLoss
from .embedding import CodebookEmbedding

__all__ = [
    "BinaryConv2d",
    "BinaryLinear",
    "CodebookConv1d",
    "CodebookConv2d",
    "CodebookConv3d",
    "CodebookConvTranspose1d",
    "CodebookConvTranspose2d",
    "CodebookConvTranspose3d",
    "CodebookEmbedding",
    "CodebookLinear",
    "DistillationLoss",
]
