"""Codebook convolutions of one and three dimensions, and transposed ones."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.codebook import convolve
from .codebook import CodebookLayer
from .layer import ConvShell


class CodebookConv1d(CodebookLayer, ConvShell):
    """Takes the arguments of `torch.nn.Conv1d`, and `block` and `centroids` by keyword."""

    dense_type = nn.Conv1d

    def _window_options(self) -> tuple[Any, Any, Any, Any, int]:
        """It runs as an image of one row."""
        kernel, stride, padding, dilation, groups = super()._window_options()
        padding = padding if isinstance(padding, str) else (0, *padding)
        return (1, *kernel), (1, *stride), padding, (1, *dilation), groups

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() not in (2, 3):
            raise RuntimeError(f"expected 2 or 3 dimensions, got shape {tuple(input.shape)}")
        codes, codebook, scales, bias = self._operands()
        shape = *self.weight_shape[:2], 1, *self.kernel_size
        # Contiguous like torch's output, which models go on to `view`.
        row = self._padded(input).contiguous().unsqueeze(-2)
        output = convolve(row, (codes, codebook, scales), shape, bias, self._window(), False)
        return output.squeeze(-2).contiguous()


class CodebookConv3d(CodebookLayer, ConvShell):
    """Takes the arguments of `torch.nn.Conv3d`, and `block` and `centroids` by keyword."""

    dense_type = nn.Conv3d

    def forward(self, input: Tensor) -> Tensor:
        _, *options = self._window_options()
        return F.conv3d(self._padded(input), self.weight, self.bias, *options)


class TransposedShell(ConvShell):
    """Torch's weight has the inputs first. Here too a row belongs to one output."""

    option_names = (*ConvShell.option_names, "output_padding")
    _output_padding = nn.ConvTranspose2d._output_padding

    @staticmethod
    def matrix_of(weight: Tensor, groups: int) -> Tensor:
        return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flatten(1)

    @staticmethod
    def weight_of(matrix: Tensor, shape: Sequence[int], groups: int) -> Tensor:
        by_group = matrix.reshape(groups, shape[1], shape[0] // groups, *shape[2:])
        return by_group.transpose(1, 2).reshape(shape)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        output: Tensor = self.dense_type.forward(self, input, output_size)
        return output


class CodebookConvTranspose1d(CodebookLayer, TransposedShell):
    """Takes the arguments of `torch.nn.ConvTranspose1d`, and `block` and `centroids`."""

    dense_type = nn.ConvTranspose1d


class CodebookConvTranspose2d(CodebookLayer, TransposedShell):
    """Takes the arguments of `torch.nn.ConvTranspose2d`, and `block` and `centroids`."""

    dense_type = nn.ConvTranspose2d


class CodebookConvTranspose3d(CodebookLayer, TransposedShell):
    """Takes the arguments of `torch.nn.ConvTranspose3d`, and `block` and `centroids`."""

    dense_type = nn.ConvTranspose3d
