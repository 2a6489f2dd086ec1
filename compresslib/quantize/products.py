"""The large matrix products of calibration."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_LARGE = 1 << 27  # multiply-adds


def row_products(many: Tensor, few: Tensor) -> Tensor:
    """`many @ few.T`, for contiguous matrices."""
    if not many.is_cpu or many.numel() * len(few) < _LARGE:
        return many @ few.T
    # As a 1 x 1 convolution it goes to oneDNN, which on AMD processors is twice as fast as MKL.
    pixels = many[None, None].permute(0, 3, 1, 2)
    return F.conv2d(pixels, few[:, :, None, None])[0, :, 0].T


def times(rows: Tensor, hessians: Sequence[Tensor]) -> Tensor:
    """`rows` times the block-diagonal matrix of symmetric `hessians`; with none, the identity."""
    if not hessians:
        return rows
    parts = rows.split([len(hessian) for hessian in hessians], 1)
    return torch.cat(
        [row_products(h, part.contiguous()).T for part, h in zip(parts, hessians, strict=True)], 1
    ).contiguous()
