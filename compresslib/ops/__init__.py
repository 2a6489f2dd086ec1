"""Kernels, as functions of tensors."""

from .assign import assign, assign_with_feedback, cluster_sums
from .binary import (
    BinaryWeight,
    binary_conv2d,
    binary_linear,
    binary_sign,
    pack_signs,
    unpack_signs,
)
from .codebook import (
    codebook_conv2d,
    codebook_decode,
    codebook_embedding,
    codebook_gradient,
    codebook_linear,
    pack_codes,
    unpack_codes,
)
from .kl import distill_kl

__all__ = [
    "BinaryWeight",
    "assign",
    "assign_with_feedback",
    "binary_conv2d",
    "binary_linear",
    "binary_sign",
    "cluster_sums",
    "codebook_conv2d",
    "codebook_decode",
    "codebook_embedding",
    "codebook_gradient",
    "codebook_linear",
    "distill_kl",
    "pack_codes",
    "pack_signs",
    "unpack_codes",
    "unpack_signs",
]
