"""Drop-in layers whose weight is `scales[:, None] * codebook[codes]`."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops._window import make_window
from ..ops.codebook import convolve
from ..quantize.methods import CODEBOOK_DTYPE, PQ, SCALE_DTYPE
from .layer import Coding, CompressedLayer, Conv2dShell, LinearShell
from .notes import annotate, freeze


class CodebookLayer(CompressedLayer):
    """The tensors and the decoding."""

    representation = "codebook"

    codes: Tensor

    def __init__(
        self,
        *args: Any,
        block: int = 4,
        centroids: int = 256,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, device=device, dtype=dtype, **kwargs)
        self._allocate(PQ(block, centroids), device, dtype)
        annotate(self).precision.update(codebook=CODEBOOK_DTYPE, scales=SCALE_DTYPE)
        if not self.codebook.is_meta:
            self.reset_parameters()

    def _allocate(self, method: PQ, device: Any, dtype: torch.dtype | None) -> None:
        indices = torch.zeros((), dtype=torch.int32, device=device)
        indices = indices.expand(self.rows, method.blocks(self.columns))
        self.register_buffer("codes", ops.pack_codes(indices, method.centroids))
        shape = method.centroids, method.block
        self.codebook = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.scales = nn.Parameter(torch.empty(self.rows, device=device, dtype=dtype))
        self._put_bias_last()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Random codes and codewords, with the spread that torch gives a dense layer."""
        bound, method = max(1, self.columns) ** -0.5, self.method
        shape = self.rows, method.blocks(self.columns)
        self.set_indices(torch.randint(method.centroids, shape, device=self.codes.device))
        self.codebook.uniform_(-1, 1)
        self.scales.fill_(bound)
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)
        freeze(self)

    @property
    def method(self) -> PQ:
        return PQ(self.codebook.shape[1], self.codebook.shape[0])

    @property
    def settings(self) -> dict[str, Any]:
        return {"block": self.method.block, "centroids": self.method.centroids}

    @property
    def weight(self) -> Tensor:
        """The decoded weight, differentiable in the codebook and scales. It is not kept."""
        matrix = ops.codebook_decode(self.codes, self.codebook, self.scales, self.columns)
        return matrix.reshape(self.weight_shape)

    @property
    def coding(self) -> Coding:
        return Coding("codes", (self.rows, self.method.blocks(self.columns)), self.method.centroids)

    def indices(self) -> Tensor:
        """Each block's row of the codebook, as (rows, blocks)."""
        method = self.method
        return ops.unpack_codes(
            self.codes, method.centroids, self.rows, method.blocks(self.columns)
        )

    def set_indices(self, indices: Tensor) -> None:
        self.codes.copy_(ops.pack_codes(indices, self.method.centroids))


class CodebookLinear(CodebookLayer, LinearShell):
    """Takes the arguments of `torch.nn.Linear`, and `block` and `centroids` by keyword."""

    def forward(self, input: Tensor) -> Tensor:
        # The codes alone cannot tell a narrower input from a last block that is cut short.
        if input.shape[-1:] != (self.in_features,):
            raise RuntimeError(
                f"expected {self.in_features} input features, got shape {tuple(input.shape)}"
            )
        return ops.codebook_linear(input, self.codes, self.codebook, self.scales, self.bias)


class CodebookConv2d(CodebookLayer, Conv2dShell):
    """Takes the arguments of `torch.nn.Conv2d`, and `block` and `centroids` by keyword."""

    def forward(self, input: Tensor) -> Tensor:
        input, padding = self._padded(input)
        window = make_window(self.kernel_size, self.stride, padding, self.dilation, self.groups)
        weight = self.codes, self.codebook, self.scales
        return convolve(
            input,
            weight,
            self.weight_shape,
            self.bias,
            window,
            self.channels_last,
        )
