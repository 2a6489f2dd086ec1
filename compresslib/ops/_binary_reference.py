"""The binary layout in plain PyTorch, and the ops that it is the reference of."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ._registry import check_same_device, define
from ._window import Window

PANEL = 16
WORD_BITS = 32


class BinaryWeight(NamedTuple):
    """A packed weight, the same on every device.

    `bits` is int32 of shape (ceil(outputs / 16), ceil(columns / 32), 16). Bit i of `bits[p, w, r]`
    is set where row 16 p + r is -1 in column 32 w + i. A convolution's columns run over
    (kernel y, kernel x, channel). `scale` has a float for each output, and `shape` is that of the
    dense weight: (outputs, inputs) or (outputs, channels per group, height, width).
    """

    bits: Tensor
    scale: Tensor
    shape: Sequence[int]


def bits_shape(outputs: int, columns: int) -> tuple[int, int, int]:
    return (outputs + PANEL - 1) // PANEL, (columns + WORD_BITS - 1) // WORD_BITS, PANEL


def take_signs(values: Tensor) -> Tensor:
    # Several times as fast as `where` on a CPU, and a NaN stays one.
    return values.clamp(-1, 0).floor_().mul_(2).add_(1)


def shape_like(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _bit_places(device: torch.device) -> Tensor:
    return torch.arange(WORD_BITS, dtype=torch.int32, device=device)


def pack_reference(values: Tensor) -> Tensor:
    panels, words, _ = bits_shape(*values.shape)
    negative = F.pad(values < 0, (0, -values.shape[1] % WORD_BITS, 0, -len(values) % PANEL))
    placed = negative.view(panels, PANEL, words, WORD_BITS).int() << _bit_places(values.device)
    return placed.sum(-1, dtype=torch.int32).mT.clone(memory_format=torch.contiguous_format)


def unpack_reference(bits: Tensor, scale: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    words = bits.mT.flatten(0, 1)[: len(scale), :, None]
    negative = (words >> _bit_places(bits.device) & 1).flatten(1)[:, :columns].bool()
    plus = scale.to(dtype)[:, None]
    return torch.where(negative, -plus, plus).contiguous()


def product_reference(
    input: Tensor,
    weight: BinaryWeight,
    bias: Tensor | None,
    window: Window | None,
    binary_input: bool,
    dtype: torch.dtype,
) -> Tensor:
    exact = torch.promote_types(dtype, torch.float32)
    bits, scale, shape = weight
    signs = shape_like(
        unpack_reference(bits, torch.ones_like(scale), math.prod(shape[1:]), exact), shape
    )
    input = (take_signs(input) if binary_input else input).to(exact)
    with torch.autocast(input.device.type, enabled=False):
        if window is None:
            output = F.linear(input, signs)
        else:
            # A library may convolve through transforms, which round, and spread a NaN about.
            output = window.convolve(input.nan_to_num(0), signs).round()
            nans = input.isnan().unflatten(1, (window.groups, -1)).any(2).to(exact)
            tainted = window.convolve(nans, nans.new_ones(window.groups, 1, *window.kernel)) > 0.5
            tainted = tainted.repeat_interleave(len(signs) // window.groups, 1)
            output = output.masked_fill(tainted, math.nan).movedim(1, -1)
    output = output * scale
    return (output if bias is None else output + bias).to(dtype)


def linear_reference(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    binary_input: bool,
    dtype: torch.dtype,
) -> Tensor:
    weight = BinaryWeight(bits, scale, (len(scale), input.shape[-1]))
    return product_reference(input, weight, bias, None, binary_input, dtype)


def conv2d_reference(
    input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    window, (channels_last, dtype) = Window(*options[:-2]), options[-2:]
    input = input.movedim(-1, 1) if channels_last else input
    shape = (len(scale), input.shape[1] // window.groups, *window.kernel)
    output = product_reference(input, BinaryWeight(bits, scale, shape), bias, window, True, dtype)
    output = output if channels_last else output.movedim(-1, 1)
    return output.clone(memory_format=torch.contiguous_format)


def _linear_fake(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    binary_input: bool,
    dtype: torch.dtype,
) -> Tensor:
    check_same_device(input=input, bits=bits, scale=scale, bias=bias)
    return input.new_empty((*input.shape[:-1], scale.shape[0]), dtype=dtype)


def _conv2d_fake(
    input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    window, (channels_last, dtype) = Window(*options[:-2]), options[-2:]
    check_same_device(input=input, bits=bits, scale=scale, bias=bias)
    if channels_last:
        shape = (*window.output_size(input.shape[1:3]), scale.shape[0])
    else:
        shape = (scale.shape[0], *window.output_size(input.shape[2:]))
    return input.new_empty((input.shape[0], *shape), dtype=dtype)


pack_op = define(
    "binary_pack(Tensor values) -> Tensor",
    pack_reference,
    lambda values: values.new_empty(bits_shape(*values.shape), dtype=torch.int32),
)
unpack_op = define(
    "binary_unpack(Tensor bits, Tensor scale, int columns, ScalarType dtype) -> Tensor",
    unpack_reference,
    lambda bits, scale, columns, dtype: scale.new_empty((scale.shape[0], columns), dtype=dtype),
)
linear_op = define(
    "binary_linear(Tensor input, Tensor bits, Tensor scale, Tensor? bias, bool binary_input,"
    " ScalarType dtype) -> Tensor",
    linear_reference,
    _linear_fake,
)
conv2d_op = define(
    "binary_conv2d(Tensor input, Tensor bits, Tensor scale, Tensor? bias, int[] kernel,"
    " int[] stride, int[] padding, int[] dilation, int groups, bool channels_last,"
    " ScalarType dtype) -> Tensor",
    conv2d_reference,
    _conv2d_fake,
)
