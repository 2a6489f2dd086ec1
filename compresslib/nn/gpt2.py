"""GPT-2's `Conv1D`, which is a Linear layer whose weight lies the other way round."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .codebook import CodebookLinear


class Conv1D(nn.Module):
    """Like transformers' own, so that a file opens without that library."""

    def __init__(self, nf: int, nx: int, device: Any = None) -> None:
        super().__init__()
        self.nf, self.nx = nf, nx
        self.weight = nn.Parameter(torch.empty(nx, nf, device=device))
        self.bias = nn.Parameter(torch.empty(nf, device=device))

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}"

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


def _original() -> type[nn.Module]:
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", Conv1D)


class CodebookTransposedLinear(CodebookLinear):
    """Takes `nf` outputs and `nx` inputs, as transformers' `Conv1D` does."""

    dense_type = Conv1D
    option_names = ("nf", "nx")
    optional_bias = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.out_features, self.in_features = self.rows, self.columns

    @classmethod
    def base_of(cls, kind: type) -> type | None:
        return next((base for base in (Conv1D, _original()) if issubclass(kind, base)), None)

    @staticmethod
    def matrix_of(weight: Tensor, groups: int) -> Tensor:
        return weight.T

    @staticmethod
    def weight_of(matrix: Tensor, shape: Sequence[int], groups: int) -> Tensor:
        return matrix.T

    def to_dense(self) -> nn.Module:
        dense = super().to_dense()
        dense.__class__ = _original()
        return dense

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)
