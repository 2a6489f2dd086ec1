"""Kernels, as functions of tensors."""

from .assign import assign, assign_with_feedback, cluster_sums
from .codebook import codebook_decode, codebook_linear, pack_codes, unpack_codes
from .kl import distill_kl

__all__ = [
    "assign",
    "assign_with_feedback",
    "cluster_sums",
    "codebook_decode",
    "codebook_linear",
    "distill_kl",
    "pack_codes",
    "unpack_codes",
]
