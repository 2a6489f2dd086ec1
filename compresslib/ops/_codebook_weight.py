"""A codebook weight on its own: checking it, decoding it, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from ._codebook_layout import check_codes
from ._codebook_reference import (
    decode_op,
    decode_reference,
    gradient_op,
    gradient_reference,
)
from ._direct import is_transformed
from ._registry import NATIVE_DTYPES, check_floating, check_same_device, needs_gradient


def needs_reference(codebook: Tensor) -> bool:
    return codebook.dtype not in NATIVE_DTYPES or is_transformed()


def checked_weight(
    codes: Tensor, codebook: Tensor, scales: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The weight's tensors as the kernels take them: contiguous, and of one floating dtype."""
    if codebook.dim() != 2 or scales.dim() != 1 or not codebook.numel():
        raise ValueError(
            "codebook and scales must have shapes (centroids, block) and (rows,), "
            f"not {tuple(codebook.shape)} and {tuple(scales.shape)}"
        )
    centroids, block = codebook.shape
    check_codes(codes, centroids, scales.shape[0], -(-columns // block))
    if not codes.device == codebook.device == scales.device:
        check_same_device(codes=codes, codebook=codebook, scales=scales)
    if codebook.dtype != scales.dtype or not codebook.dtype.is_floating_point:
        check_floating(codebook=codebook, scales=scales)
        dtype = torch.promote_types(codebook.dtype, scales.dtype)
        codebook, scales = codebook.to(dtype), scales.to(dtype)
    return codes.contiguous(), codebook.contiguous(), scales.contiguous()


def codebook_gradient(
    gradient: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `codebook` and `scales`, from that of the dense (rows, columns) weight."""
    if gradient.dim() != 2 or gradient.shape[:1] != scales.shape:
        raise ValueError(
            f"a gradient of shape {tuple(gradient.shape)} is not (rows, columns) "
            f"for scales of shape {tuple(scales.shape)}"
        )
    check_same_device(gradient=gradient, codebook=codebook)
    codes, codebook, scales = checked_weight(codes, codebook, scales, gradient.shape[1])
    gradient = gradient.to(codebook.dtype).contiguous()
    if needs_reference(codebook) or needs_gradient(gradient, codebook, scales):
        return gradient_reference(gradient, codes, codebook, scales)
    return gradient_op(gradient, codes, codebook, scales)


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, codes: Tensor, codebook: Tensor, scales: Tensor, columns: int, taps: int
    ) -> Tensor:
        ctx.save_for_backward(codes, codebook, scales)
        ctx.taps = taps
        return decode_op(codes, codebook, scales, columns, taps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.taps > 1:
            gradient = gradient.unflatten(1, (ctx.taps, -1)).transpose(1, 2).flatten(1)
        return None, *codebook_gradient(gradient, *ctx.saved_tensors), None, None


def codebook_decode(
    codes: Tensor, codebook: Tensor, scales: Tensor, columns: int, *, taps: int = 1
) -> Tensor:
    """The dense (rows, columns) weight. The last block of a row may be cut short.

    With `taps`, the number of positions in a convolution's window, each row comes out
    channels-last: as (taps, channels) rather than (channels, taps).
    """
    if taps < 1 or columns % taps:
        raise ValueError(f"{taps} taps do not divide {columns} columns")
    codes, codebook, scales = checked_weight(codes, codebook, scales, columns)
    if needs_reference(codebook):
        return decode_reference(codes, codebook, scales, columns, taps)
    decode = _Decode.apply if needs_gradient(codebook, scales) else decode_op
    return decode(codes, codebook, scales, columns, taps)
