"""The geometry of a convolution, and torch's own convolution over it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class ShapeError(ValueError, RuntimeError):
    """A bad argument to an op, and to a layer the RuntimeError that torch's own would raise."""


class Window(NamedTuple):
    kernel: list[int]
    stride: list[int]
    padding: list[int]  # top, left, bottom, right
    dilation: list[int]
    groups: int

    def output_size(self, size: Sequence[int]) -> list[int]:
        return [
            (size[i] + self.padding[i] + self.padding[i + 2] - self.reach(i)) // self.stride[i] + 1
            for i in (0, 1)
        ]

    def reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1

    def weight_shape(self, images: Tensor, outputs: int) -> tuple[int, ...]:
        return outputs, images.shape[1] // self.groups, *self.kernel

    def check(self, shape: Sequence[int], weight_shape: Sequence[int]) -> None:
        """Refuse an input of this shape, batched or not, unless it fits the weight."""
        groups = self.groups
        if (
            len(shape) not in (3, 4)
            or groups < 1
            or weight_shape[0] % groups
            or shape[-3] != weight_shape[1] * groups
        ):
            raise ShapeError(
                f"input of shape {tuple(shape)} does not fit a weight of shape "
                f"{tuple(weight_shape)} in {groups} groups"
            )
        # Not min(), which would tie a traced graph to the order of its sizes.
        if any(size < 1 for size in (*self.output_size(shape[-2:]), *shape[-2:])):
            raise ShapeError(
                f"input of shape {tuple(shape)} with padding {self.padding} is too small for a "
                f"kernel of size {tuple(self.kernel)} with dilation {self.dilation}"
            )

    def _evened(self, input: Tensor) -> Tensor:
        """Torch pads both sides alike, so what the far sides have over is added first."""
        top, left, bottom, right = self.padding
        if (top, left) == (bottom, right):
            return input
        return F.pad(input, (0, right - left, 0, bottom - top))

    def convolve(self, input: Tensor, dense: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.conv2d(
            self._evened(input),
            dense,
            bias,
            self.stride,
            self.padding[:2],
            self.dilation,
            self.groups,
        )

    def gradients(
        self, gradient: Tensor, input: Tensor, dense: Tensor, wanted: Sequence[bool]
    ) -> tuple[Any, Any, Any]:
        """Those of the input, the weight and the bias, as far as they are `wanted`."""
        options = self.stride, self.padding[:2], self.dilation, False, [0, 0], self.groups
        of_input, of_dense, of_bias = torch.ops.aten.convolution_backward.default(
            gradient, self._evened(input), dense, dense.shape[:1], *options, wanted
        )
        if wanted[0] and of_input.shape != input.shape:
            of_input = of_input[:, :, : input.shape[2], : input.shape[3]]
        return of_input if wanted[0] else None, of_dense, of_bias if wanted[2] else None


def _pair(value: Any, name: str, least: int) -> list[int]:
    pair = list(value) if isinstance(value, (tuple, list)) else [value, value]
    pair = pair * 2 if len(pair) == 1 else pair
    if len(pair) != 2 or pair[0] < least or pair[1] < least:
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value}")
    return pair


def make_window(
    kernel: int | Sequence[int],
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
    groups: int,
) -> Window:
    kernel = _pair(kernel, "kernel_size", 1)
    strides, dilations = _pair(stride, "stride", 1), _pair(dilation, "dilation", 1)
    if not isinstance(padding, str):
        sides = _pair(padding, "padding", 0) * 2
    elif padding == "valid":
        sides = [0] * 4
    elif padding == "same" and strides == [1, 1]:
        totals = [dilations[axis] * (kernel[axis] - 1) for axis in (0, 1)]
        sides = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        raise ValueError(
            f"padding must be sizes, 'valid' or, with a stride of 1, 'same'; "
            f"not {padding!r} with a stride of {stride}"
        )
    return Window(kernel, strides, sides, dilations, groups)


def is_channels_last(images: Tensor) -> bool:
    """As torch judges it: the strides grow from channels to images, with no overlap."""
    sizes, strides = images.shape, images.stride()
    least = strides[1]
    for axis in 1, 3, 2:
        if strides[axis] < least:
            return False
        least = strides[axis] * sizes[axis]
    return 0 < strides[1] < least <= strides[0]
