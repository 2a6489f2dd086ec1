"""Products with a weight that is held as `scales[:, None] * codebook[codes]`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._codebook_layout import pack_codes, unpack_codes
from ._codebook_reference import (
    conv2d_op,
    conv2d_reference,
    decode_reference,
    embedding_op,
    embedding_reference,
    gradient_reference,
    linear_op,
    linear_reference,
)
from ._codebook_weight import (
    checked_weight,
    codebook_decode,
    codebook_gradient,
    needs_reference,
)
from ._direct import shortcut
from ._registry import autocast_dtype, check_floating, check_same_device, needs_gradient
from ._window import Window, is_channels_last, make_window

__all__ = [
    "codebook_conv2d",
    "codebook_decode",
    "codebook_embedding",
    "codebook_gradient",
    "codebook_linear",
    "pack_codes",
    "unpack_codes",
]

# In the order of csrc/api/codebook.h.
PATHS = {"fastest": 0, "table": 1, "fused": 2, "library": 3, "winograd": 4, "tiled": 5, "narrow": 6}

try_linear, try_conv2d = shortcut(linear_op), shortcut(conv2d_op)
_try_embedding = shortcut(embedding_op, (torch.int64,))


def _multiply(
    op: Any,
    input: Tensor,
    codes: Tensor,
    codebook: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> Tensor:
    dtype = input.dtype
    if codebook.dtype != dtype:
        codebook, scales = codebook.to(dtype), scales.to(dtype)
    return op(input, codes, codebook, scales, bias, *options)


class _Linear(torch.autograd.Function):
    """Decodes again in backward, so that no dense weight is held in between.

    Under autocast the codebook arrives uncast, and its gradient, a long sum, keeps its precision.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        codes: Tensor,
        codebook: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        path: int,
    ) -> Tensor:
        ctx.columns = input.shape[-1]
        trains_weight = codebook.requires_grad or scales.requires_grad
        ctx.save_for_backward(input if trains_weight else None, codes, codebook, scales)
        return _multiply(linear_op, input, codes, codebook, scales, bias, path)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, codes, codebook, scales = ctx.saved_tensors
        samples = gradient.shape[:-1].numel()
        flat = gradient.reshape(samples, scales.shape[0])
        of_input = of_codebook = of_scales = of_bias = None
        if ctx.needs_input_grad[0]:
            dtype = gradient.dtype
            of_input = gradient @ codebook_decode(
                codes, codebook.to(dtype), scales.to(dtype), ctx.columns
            )
        if input is not None:
            of_dense = flat.T @ input.reshape(samples, ctx.columns)
            of_codebook, of_scales = codebook_gradient(of_dense, codes, codebook, scales)
        if ctx.needs_input_grad[4]:
            of_bias = flat.sum(0)
        return of_input, None, of_codebook, of_scales, of_bias, None


class _Conv2d(torch.autograd.Function):
    """As `_Linear`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        codes: Tensor,
        codebook: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        window: Window,
        channels_last: bool,
        path: int,
    ) -> Tensor:
        ctx.window, ctx.channels_last = window, channels_last
        ctx.save_for_backward(input, codes, codebook, scales)
        return _multiply(
            conv2d_op, input, codes, codebook, scales, bias, *window, channels_last, path
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, codes, codebook, scales = ctx.saved_tensors
        rows, channels, height, width = shape = ctx.window.weight_shape(input, scales.shape[0])
        cast = codes, codebook.to(input.dtype), scales.to(input.dtype), math.prod(shape[1:])
        if ctx.channels_last:
            flat = codebook_decode(*cast, taps=height * width)
            dense = flat.view(rows, height, width, channels).permute(0, 3, 1, 2)
        else:
            dense = codebook_decode(*cast).view(shape)
        needs = ctx.needs_input_grad
        wanted = needs[0], needs[2] or needs[3], needs[4]
        of_input, of_dense, of_bias = ctx.window.gradients(gradient, input, dense, wanted)
        of_codebook = of_scales = None
        if wanted[1]:
            of_codebook, of_scales = codebook_gradient(
                of_dense.reshape(rows, -1), codes, codebook, scales
            )
        return of_input, None, of_codebook, of_scales, of_bias, None, None, None


def _path_number(path: str) -> int:
    if path not in PATHS:
        raise ValueError(f"path is {path!r}; choose from {', '.join(PATHS)}")
    return PATHS[path]


def _checked_operands(
    input: Tensor, codebook: Tensor, scales: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The input and the bias, in the dtype of the output."""
    device = codebook.device
    if input.device != device or (bias is not None and bias.device != device):
        check_same_device(input=input, codebook=codebook, bias=bias)
    if (dtype := autocast_dtype(input)) is not None:
        check_floating(input=input)
        input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
    elif input.dtype != codebook.dtype:
        raise TypeError(f"input is {input.dtype}, but the codebook is {codebook.dtype}")
    if bias is not None:
        if bias.shape != scales.shape or bias.dtype != input.dtype:
            raise ValueError(
                f"bias must be {input.dtype} of shape {tuple(scales.shape)}, "
                f"not {bias.dtype} of shape {tuple(bias.shape)}"
            )
        bias = bias.contiguous()
    return input, bias


def codebook_linear(
    input: Tensor,
    codes: Tensor,
    codebook: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    path: str = "fastest",
) -> Tensor:
    """`F.linear` with the decoded weight, which few rows of input never need.

    `path` is for measurements: "table", "fused", "tiled", "narrow" or "library" overrides the
    choice of kernel. One that cannot serve the shape gives way to another.
    """
    number = _path_number(path)
    output = try_linear(input, codes, codebook, scales, bias, number)
    if output is not None:
        return output
    if not input.dim():
        raise ValueError("input must have shape (..., columns), not ()")
    codes, codebook, scales = checked_weight(codes, codebook, scales, input.shape[-1])
    input, bias = _checked_operands(input, codebook, scales, bias)
    if needs_reference(codebook):
        return linear_reference(input, codes, codebook, scales, bias, number)
    if needs_gradient(input, codebook, scales, bias):
        return _Linear.apply(input, codes, codebook, scales, bias, number)
    return _multiply(linear_op, input, codes, codebook, scales, bias, number)


def convolve(
    input: Tensor,
    weight: tuple[Tensor, Tensor, Tensor],
    shape: Sequence[int],
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
    path: int = 0,
) -> Tensor:
    """With the codes, codebook and scales of a weight of this shape.

    The output is channels-last if the input is, or if `channels_last` says so.
    """
    size = input.shape
    if len(size) != 4 or size[1] != shape[1] * window.groups:
        window.check(size, shape)
        return convolve(input[None], weight, shape, bias, window, channels_last, path)[0]
    channels_last = channels_last or is_channels_last(input)
    options = *window, channels_last, path
    if (output := try_conv2d(input, *weight, bias, *options)) is not None:
        return output
    window.check(size, shape)
    codes, codebook, scales = weight = checked_weight(*weight, math.prod(shape[1:]))
    input, bias = _checked_operands(input, codebook, scales, bias)
    if needs_reference(codebook):
        return conv2d_reference(input, *weight, bias, *options)
    if needs_gradient(input, codebook, scales, bias):
        return _Conv2d.apply(input, *weight, bias, window, channels_last, path)
    return _multiply(conv2d_op, input, codes, codebook, scales, bias, *options)


def codebook_conv2d(
    input: Tensor,
    codes: Tensor,
    codebook: Tensor,
    scales: Tensor,
    kernel_size: int | Sequence[int],
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    path: str = "fastest",
) -> Tensor:
    """`F.conv2d` with the decoded weight, whose rows run over (channel, kernel y, kernel x).

    The output keeps the input's memory format. `path` is as in `codebook_linear`, and may also be
    "winograd".
    """
    window = make_window(kernel_size, stride, padding, dilation, groups)
    channels = input.shape[-3] // max(groups, 1) if input.dim() > 2 else 0
    shape = scales.numel(), channels, *window.kernel
    weight = codes, codebook, scales
    return convolve(input, weight, shape, bias, window, False, _path_number(path))


def codebook_embedding(
    input: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor, columns: int
) -> Tensor:
    """`F.embedding` with the decoded weight, of which it decodes only the rows in `input`."""
    input = input.long() if input.dtype == torch.int32 else input
    if (output := _try_embedding(input, codes, codebook, scales, columns)) is not None:
        return output
    return embedding_reference(input, *checked_weight(codes, codebook, scales, columns), columns)


def self_check(device: torch.device) -> None:
    """Compare each kernel with its reference in float64."""
    generator = torch.Generator().manual_seed(0)
    rows, columns, window = 70, 153, make_window(3, 1, 1, 1, 1)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def compare(actual: Tensor, expected: Tensor) -> None:
        tolerance = 3e-4 * float(expected.abs().max())
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=tolerance)

    for block, centroids in (4, 256), (1, 16), (9, 300):
        indices = torch.randint(centroids, (rows, -(-columns // block)), generator=generator)
        codes = pack_codes(indices, centroids)
        codebook, scales = normal(centroids, block), normal(rows)
        exact = codes, codebook.double(), scales.double()
        weight = codes.to(device), codebook.to(device), scales.to(device)
        dense = decode_reference(*exact, columns)
        compare(codebook_decode(*weight, columns), dense)
        tokens = torch.tensor([0, rows - 1, 5])
        compare(codebook_embedding(tokens.to(device), *weight, columns), dense[tokens])
        input, gradient = normal(3, columns), normal(rows, columns)
        images = normal(1, columns // 9, 5, 7)
        convolved = window.convolve(images.double(), dense.view(rows, -1, 3, 3))
        for path in PATHS:
            compare(codebook_linear(input.to(device), *weight, path=path), input.double() @ dense.T)
        # Not the library's convolution, which on a GPU rounds to TF32.
        for path in ("table", "fused", "winograd", "tiled")[: 4 if device.type == "cpu" else 2]:
            compare(codebook_conv2d(images.to(device), *weight, 3, padding=1, path=path), convolved)
        expected = gradient_reference(gradient.double(), *exact)
        for pair in zip(codebook_gradient(gradient.to(device), *weight), expected, strict=True):
            compare(*pair)
