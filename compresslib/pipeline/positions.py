"""Any layer as a product with a matrix, once for each position of each sample."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd

from ..nn.layer import edge_padding


def spatial_dims(module: nn.Module) -> int:
    return len(module.kernel_size) if isinstance(module, _ConvNd) else 0


def _batched(conv: nn.Module, maps: Tensor) -> Tensor:
    return maps if maps.dim() == spatial_dims(conv) + 2 else maps[None]


def _windows(maps: Tensor, conv: Any, strides: Sequence[int]) -> Tensor:
    for axis, (size, stride, gap) in enumerate(
        zip(conv.kernel_size, strides, conv.dilation, strict=True), 2
    ):
        maps = maps.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return maps.movedim(1, 1 + len(strides))


def _spread(conv: Any, maps: Tensor) -> Tensor:
    """What a transposed convolution slides its mirrored filter over."""
    sizes = [(size - 1) * step + 1 for size, step in zip(maps.shape[2:], conv.stride, strict=True)]
    spread = maps.new_zeros(*maps.shape[:2], *sizes)
    spread[(slice(None),) * 2 + tuple(slice(None, None, step) for step in conv.stride)] = maps
    axes = zip(conv.kernel_size, conv.dilation, conv.padding, strict=True)
    edges = [gap * (size - 1) - padding for size, gap, padding in axes for _ in range(2)]
    return F.pad(spread, edges[::-1])


class InputRows:
    """What each output position multiplies. `grid` is the shape of the positions, samples first."""

    def __init__(self, module: Any, inputs: Tensor) -> None:
        self._dims, self._transposed = spatial_dims(module), isinstance(module, _ConvTransposeNd)
        if not self._dims:
            self._rows = output_rows(module, inputs)
        elif self._transposed:
            spread = _spread(module, _batched(module, inputs))
            self._rows = _windows(spread, module, [1] * self._dims)
        else:
            maps, edges = _batched(module, inputs), edge_padding(module)
            if any(edges):
                maps = F.pad(maps, edges, module.padding_mode.replace("zeros", "constant"))
            self._rows = _windows(maps, module, module.stride)
        self.grid = self._rows.shape[: -1 - self._dims]

    def at(self, positions: tuple[Tensor, ...]) -> Tensor:
        """As (positions, the columns of every group in turn)."""
        rows = self._rows[positions]
        return (rows.flip(*range(-self._dims, 0)) if self._transposed else rows).flatten(1)


def output_rows(module: nn.Module, outputs: Tensor) -> Tensor:
    """The outputs as (samples, *positions, channels)."""
    if spatial_dims(module):
        return _batched(module, outputs).movedim(1, -1)
    return outputs if outputs.dim() > 1 else outputs[None]


def pick_positions(
    grid: Sequence[int], counted: Tensor | None, count: int, generator: Generator
) -> tuple[Tensor, ...]:
    """An index of up to `count` different positions, among those that are `counted`."""
    places = torch.arange(math.prod(grid)) if counted is None else counted.flatten().nonzero()[:, 0]
    flat = places.cpu()[torch.randperm(len(places), generator=generator)[:count].sort().values]
    return tuple(flat // math.prod(grid[axis + 1 :]) % size for axis, size in enumerate(grid))


def output_with(module: Any, inputs: Tensor, weight: Tensor, bias: Tensor, like: Tensor) -> Tensor:
    """The layer's output with another weight and bias, in float32 and the shape of `like`."""
    twin = copy.copy(module)
    twin._parameters = {"weight": weight, "bias": bias}
    if isinstance(module, _ConvTransposeNd):
        return twin.forward(inputs, like.shape[-spatial_dims(module) :]).float()
    return twin.forward(inputs).float()
