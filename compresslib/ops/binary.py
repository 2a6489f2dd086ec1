"""Products with a weight of one bit a value, held as `scale[:, None] * signs`.

One rule gives every sign: values below zero are -1, and all others, both zeros too, are +1.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._binary_reference import (
    BinaryWeight,
    bits_shape,
    conv2d_op,
    conv2d_reference,
    linear_op,
    linear_reference,
    pack_op,
    pack_reference,
    product_reference,
    shape_like,
    take_signs,
    unpack_op,
    unpack_reference,
)
from ._direct import shortcut
from ._registry import (
    NATIVE_DTYPES,
    autocast_dtype,
    check_floating,
    check_same_device,
    needs_gradient,
)
from ._window import Window, is_channels_last, make_window

try_linear, _try_conv2d = shortcut(linear_op), shortcut(conv2d_op)


def _is_native(*tensors: Tensor | None) -> bool:
    for tensor in tensors:  # noqa: SIM110  (a generator costs as much as a small kernel)
        if tensor is not None and tensor.dtype not in NATIVE_DTYPES:
            return False
    return True


def _unpack(weight: BinaryWeight, dtype: torch.dtype) -> Tensor:
    bits, scale, shape = weight
    op = unpack_op if dtype in NATIVE_DTYPES and _is_native(scale) else unpack_reference
    rows = op(bits.contiguous(), scale.contiguous(), math.prod(shape[1:]), dtype)
    return shape_like(rows, shape)


def _product(
    input: Tensor,
    weight: BinaryWeight,
    bias: Tensor | None,
    window: Window | None,
    binary_input: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The forward pass of rows or, with a window, of a batch of images."""
    bits, scale = weight.bits.contiguous(), weight.scale.contiguous()
    bias = None if bias is None else bias.contiguous()
    native = _is_native(input, scale, bias)
    if window is None:
        op = linear_op if native else linear_reference
        return op(input, bits, scale, bias, binary_input, dtype)
    op = conv2d_op if native else conv2d_reference
    return _convolve(op, input, bits, scale, bias, window, dtype)


def _convolve(
    op: Any,
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    window: Window,
    dtype: torch.dtype,
) -> Any:
    if not is_channels_last(input):
        return op(input, bits, scale, bias, *window, False, dtype)
    pixels = op(input.permute(0, 2, 3, 1), bits, scale, bias, *window, True, dtype)
    return None if pixels is None else pixels.permute(0, 3, 1, 2)


def pass_through(gradient: Tensor, values: Tensor) -> Tensor:
    # Zero from the first value beyond 1 on, in a single pass.
    beyond = 1 + torch.finfo(values.dtype).eps
    return torch.ops.aten.hardtanh_backward.default(gradient, values, -beyond, beyond)


class _Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return take_signs(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return pass_through(gradient, *ctx.saved_tensors)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        bits: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        shape: Sequence[int],
        window: Window | None,
        binary_input: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(input, bits, scale)
        ctx.options = shape, window, binary_input, None if bias is None else bias.dtype
        weight = BinaryWeight(bits, scale, shape)
        # Detached, since autograd forbids changing a view that a Function returns in place.
        return _product(input, weight, bias, window, binary_input, dtype).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, bits, scale = ctx.saved_tensors
        shape, window, binary_input, bias_dtype = ctx.options
        wants_input, _, wants_scale, wants_bias = ctx.needs_input_grad[:4]
        exact = torch.promote_types(gradient.dtype, torch.float32)
        totals = (shape[0],) if window is None else (shape[0], 1, 1)
        to_input = to_scale = to_bias = None
        if wants_input:
            dense = _dense(BinaryWeight(bits, scale, shape), gradient.dtype)
            if window is None:
                to_input = gradient @ dense
            else:
                to_input = window.gradients(
                    gradient, input.to(gradient.dtype), dense, (True, False, False)
                )[0]
            to_input = pass_through(to_input, input) if binary_input else to_input
        if wants_scale:
            # Computed again, since a scale of zero leaves no trace of the sums in the output.
            signs = BinaryWeight(bits, torch.ones_like(scale), shape)
            values = input if binary_input else input.to(exact)
            with torch.autocast(input.device.type, enabled=False):
                sums = _apply(values, signs, None, window, binary_input, exact)
            to_scale = (gradient * sums).sum_to_size(totals).flatten()
        if wants_bias:
            to_bias = gradient.to(bias_dtype).sum_to_size(totals).flatten()
        return to_input, None, to_scale, to_bias, None, None, None, None


def _apply(
    input: Tensor,
    weight: BinaryWeight,
    bias: Tensor | None,
    window: Window | None,
    binary_input: bool,
    dtype: torch.dtype,
) -> Tensor:
    bits, scale, shape = weight
    if needs_gradient(input, scale, bias):
        return _Product.apply(input, bits, scale, bias, shape, window, binary_input, dtype)
    return _product(input, weight, bias, window, binary_input, dtype)


def _dense(weight: BinaryWeight, dtype: torch.dtype) -> Tensor:
    bits, scale, shape = weight
    if not (scale.requires_grad and torch.is_grad_enabled()):
        return _unpack(weight, dtype)
    signs = _unpack(BinaryWeight(bits, torch.ones_like(scale), shape), dtype)
    return signs * scale.to(dtype).view(-1, *[1] * (len(shape) - 1))


def _check_shape(shape: Sequence[int], ranks: tuple[int, ...] = (2, 4)) -> None:
    if len(shape) not in ranks or min(shape) < 1:
        wanted = " or ".join([str(rank) for rank in ranks])
        raise ValueError(f"weight must have {wanted} dimensions, none empty, not {tuple(shape)}")


def _check(
    input: Tensor | None, weight: BinaryWeight, bias: Tensor | None, ranks: tuple[int, ...]
) -> None:
    if not isinstance(weight, BinaryWeight):
        raise TypeError(f"weight must be a BinaryWeight from pack_signs, not {type(weight)}")
    bits, scale, shape = weight
    _check_shape(shape, ranks)
    outputs = shape[0]
    packed = bits_shape(outputs, math.prod(shape[1:]))
    if bits.dtype != torch.int32 or bits.shape != packed:
        raise ValueError(
            f"a weight of shape {tuple(shape)} packs to torch.int32 bits of shape {packed}, "
            f"not {bits.dtype} of shape {tuple(bits.shape)}"
        )
    for name, vector in (("scale", scale), ("bias", bias)):
        if vector is not None and vector.shape != (outputs,):
            raise ValueError(f"{name} must have shape ({outputs},), not {tuple(vector.shape)}")
    if not _is_native(input, scale, bias):
        check_floating(input=input, scale=scale, bias=bias)
    device = bits.device
    for tensor in (input, scale, bias):
        if tensor is not None and tensor.device != device:
            check_same_device(input=input, bits=bits, scale=scale, bias=bias)


def try_conv2d(
    input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor | None, channels: int, window: Window
) -> Tensor | None:
    """The XNOR convolution with a weight of `channels` to a group, by the shortcut."""
    shape = input.shape
    if len(shape) != 4 or shape[1] != channels * window.groups:
        return None
    return _convolve(_try_conv2d, input, bits, scale, bias, window, input.dtype)


def binary_sign(values: Tensor) -> Tensor:
    """-1 below zero, +1 from -0.0 up, NaN for NaN. Gradients pass where |values| <= 1."""
    check_floating(values=values)
    return _Sign.apply(values)


def pack_signs(weight: Tensor, scale: Tensor | None = None) -> BinaryWeight:
    """Pack the signs of a Linear or Conv2d weight.

    `scale` defaults to each output's mean magnitude, which is the least-squares choice. A bit
    cannot hold a NaN, so an output with a NaN among its weights gets a NaN scale, given or not.
    """
    check_floating(weight=weight)
    _check_shape(weight.shape)
    rows = weight.detach().movedim(1, -1).flatten(1).contiguous()
    bits = pack_op(rows) if _is_native(rows) else pack_reference(rows)
    exact = torch.promote_types(rows.dtype, torch.float32)
    if rows.is_cpu:  # where torch's norm is not vectorised
        magnitude = rows.abs().mean(1, dtype=exact)
    else:
        magnitude = torch.linalg.vector_norm(rows, 1, dim=1, dtype=exact) / rows.shape[1]
    if scale is None:
        return BinaryWeight(bits, magnitude.to(rows.dtype), tuple(weight.shape))
    _check(None, BinaryWeight(bits, scale, weight.shape), None, (2, 4))
    return BinaryWeight(bits, scale.masked_fill(magnitude.isnan(), math.nan), tuple(weight.shape))


def unpack_signs(weight: BinaryWeight, dtype: torch.dtype | None = None) -> Tensor:
    """The dense weight, in the scale's type unless told otherwise; differentiable in the scale."""
    _check(None, weight, None, (2, 4))
    if dtype is not None and not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point type, not {dtype}")
    return _dense(weight, dtype or weight.scale.dtype).contiguous()


def binary_linear(
    input: Tensor, weight: BinaryWeight, bias: Tensor | None = None, *, binary_input: bool = False
) -> Tensor:
    """`F.linear` with a packed weight, of `binary_sign(input)` if `binary_input`.

    The output has the input's type, or autocast's; scale and bias may have any floating type.
    Differentiable in input, scale and bias.
    """
    if type(weight) is BinaryWeight and weight.shape == (weight.scale.numel(), *input.shape[-1:]):
        output = try_linear(input, weight.bits, weight.scale, bias, binary_input, input.dtype)
        if output is not None:
            return output
    _check(input, weight, bias, (2,))
    shape = input.shape
    if not shape or shape[-1] != weight.shape[1]:
        raise ValueError(
            f"input of shape {tuple(shape)} does not fit a weight of shape {tuple(weight.shape)}"
        )
    dtype = autocast_dtype(input) or input.dtype
    if dtype != input.dtype and not binary_input:
        input = input.to(dtype)
    return _apply(input, weight, bias, None, binary_input, dtype)


def binary_conv2d(
    input: Tensor,
    weight: BinaryWeight,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    binary_input: bool = False,
) -> Tensor:
    """`F.conv2d` with a packed weight, of `binary_sign(input)` if `binary_input`.

    Padding adds true zeros, which are neither +1 nor -1. The output keeps the input's memory
    format; types and gradients are as in `binary_linear`.
    """
    if binary_input and type(weight) is BinaryWeight:
        bits, scale, filters = weight
        if len(filters) == 4 and filters[0] == scale.numel() and min(filters) > 0:
            window = make_window(filters[2:], stride, padding, dilation, groups)
            if (output := try_conv2d(input, bits, scale, bias, filters[1], window)) is not None:
                return output
    _check(input, weight, bias, (4,))
    shape = input.shape
    window = make_window(weight.shape[2:], stride, padding, dilation, groups)
    window.check(shape, weight.shape)
    images = input if len(shape) == 4 else input[None]
    dtype = autocast_dtype(input) or input.dtype
    if binary_input:
        output = _apply(images, weight, bias, window, True, dtype)
    else:
        # A convolution uses each weight many times over, so unpacking is a small part of it.
        dense = _dense(weight, dtype)
        if not is_channels_last(images):
            dense = dense.clone(memory_format=torch.contiguous_format)
        output = window.convolve(images, dense, None if bias is None else bias.to(dtype))
    return output if len(shape) == 4 else output[0]


def self_check(device: torch.device) -> None:
    """Compare each kernel with its reference."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    dense, bias = random(70, 200), random(70)
    weight = pack_signs(dense)
    torch.testing.assert_close(weight.bits, pack_reference(dense))
    torch.testing.assert_close(unpack_signs(weight), take_signs(dense) * weight.scale[:, None])
    for dtype, tolerance in zip(NATIVE_DTYPES, (1e-4, 5e-2, 5e-1), strict=True):
        for rows, binary_input in ((3, False), (40, False), (3, True), (40, True)):
            input = random(rows, 200).to(dtype)
            torch.testing.assert_close(
                binary_linear(input, weight, bias, binary_input=binary_input),
                product_reference(input, weight, bias, None, binary_input, dtype),
                atol=tolerance,
                rtol=0,
            )
    images, weight = random(2, 40, 6, 5), pack_signs(random(70, 40, 3, 3))
    window = make_window((3, 3), 1, 1, 1, 1)
    torch.testing.assert_close(
        binary_conv2d(images, weight, bias, padding=1, binary_input=True),
        product_reference(images, weight, bias, window, True, torch.float32).movedim(-1, 1),
    )
