"""The codebook products in plain PyTorch, and the ops that they are the references of."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._codebook_layout import TILE_ROWS, unpack_codes, unpack_rows
from ._registry import check_same_device, define, follow_autocast
from ._window import Window


def _indices(codes: Tensor, codebook: Tensor, scales: Tensor, columns: int) -> Tensor:
    centroids, block = codebook.shape
    return unpack_codes(codes, centroids, scales.shape[0], -(-columns // block))


def decode_reference(
    codes: Tensor, codebook: Tensor, scales: Tensor, columns: int, taps: int = 1
) -> Tensor:
    blocks = F.embedding(_indices(codes, codebook, scales, columns), codebook)
    dense = blocks.flatten(1)[:, :columns] * scales[:, None]
    return dense.unflatten(1, (columns // taps, taps)).transpose(1, 2).flatten(1).contiguous()


def embedding_reference(
    input: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor, columns: int
) -> Tensor:
    own_scales = F.embedding(input, scales[:, None])  # first, since it checks the numbers
    rows = input.flatten()
    units = codes[rows // TILE_ROWS, :, rows % TILE_ROWS]
    indices = unpack_rows(units, len(codebook), -(-columns // codebook.shape[1]))
    values = F.embedding(indices, codebook).flatten(1)[:, :columns]
    return values.reshape(*input.shape, columns) * own_scales


def gradient_reference(
    gradient: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    indices = _indices(codes, codebook, scales, gradient.shape[1])
    blocks, block = indices.shape[1], codebook.shape[1]
    padded = F.pad(gradient, (0, blocks * block - gradient.shape[1])).unflatten(1, (blocks, block))
    padded = padded.to(torch.promote_types(gradient.dtype, torch.float32))
    terms = (padded * scales[:, None, None]).flatten(0, 1)
    of_codebook = terms.new_zeros(codebook.shape).index_add(0, indices.flatten(), terms)
    of_scales = (padded * F.embedding(indices, codebook)).sum((1, 2))
    return of_codebook.to(codebook.dtype), of_scales.to(scales.dtype)


def linear_reference(
    input: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor, bias: Tensor | None, path: int
) -> Tensor:
    dense = decode_reference(codes, codebook, scales, input.shape[-1])
    return F.linear(input.contiguous(), dense, bias)


def conv2d_reference(
    input: Tensor,
    codes: Tensor,
    codebook: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> Tensor:
    window, channels_last = Window(*options[:-2]), options[-2]
    shape = window.weight_shape(input, scales.shape[0])
    dense = decode_reference(codes, codebook, scales, math.prod(shape[1:])).view(shape)
    output = window.convolve(input, dense, bias)
    # A copy, since `contiguous` leaves the strides of axes of size 1 as they are. Under vmap it
    # cannot be asked for channels-last.
    axis = -1 if channels_last else 1
    return output.movedim(1, axis).clone(memory_format=torch.contiguous_format).movedim(axis, 1)


def _linear_fake(
    input: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor, bias: Tensor | None, path: int
) -> Tensor:
    # One tensor on "meta" is enough to bring a call here, and the others must not get garbage back.
    check_same_device(input=input, codes=codes, codebook=codebook, scales=scales, bias=bias)
    return input.new_empty(*input.shape[:-1], scales.shape[0])


def _conv2d_fake(
    input: Tensor,
    codes: Tensor,
    codebook: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> Tensor:
    check_same_device(input=input, codes=codes, codebook=codebook, scales=scales, bias=bias)
    window, channels_last = Window(*options[:-2]), options[-2]
    shape = input.shape[0], scales.shape[0], *window.output_size(input.shape[2:])
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)


decode_op = define(
    "codebook_decode(Tensor codes, Tensor codebook, Tensor scales, SymInt columns, int taps)"
    " -> Tensor",
    decode_reference,
    lambda codes, codebook, scales, columns, taps: codebook.new_empty(scales.shape[0], columns),
)
embedding_op = define(
    "codebook_embedding(Tensor input, Tensor codes, Tensor codebook, Tensor scales, int columns)"
    " -> Tensor",
    embedding_reference,
    lambda input, codes, codebook, scales, columns: codebook.new_empty(*input.shape, columns),
)
gradient_op = define(
    "codebook_gradient(Tensor gradient, Tensor codes, Tensor codebook, Tensor scales)"
    " -> (Tensor, Tensor)",
    gradient_reference,
    lambda gradient, codes, codebook, scales: (
        torch.empty_like(codebook),
        torch.empty_like(scales),
    ),
)
linear_op = define(
    "codebook_linear(Tensor input, Tensor codes, Tensor codebook, Tensor scales, Tensor? bias,"
    " int path) -> Tensor",
    linear_reference,
    _linear_fake,
)
conv2d_op = define(
    "codebook_conv2d(Tensor input, Tensor codes, Tensor codebook, Tensor scales, Tensor? bias,"
    " int[] kernel, int[] stride, int[] padding, int[] dilation, int groups, bool channels_last,"
    " int path) -> Tensor",
    conv2d_reference,
    _conv2d_fake,
)
follow_autocast(linear_op)
follow_autocast(conv2d_op)
