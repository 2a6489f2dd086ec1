"""Kernels, as functions of tensors."""

from . import _registry  # noqa: F401
