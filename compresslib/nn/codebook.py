"""Drop-in layers whose weight is `scales[:, None] * codebook[codes]`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import ops
from ..ops._codebook_layout import zero_codes
from ..ops._direct import plainly_starts_with_zero
from ..ops.codebook import convolve, try_linear
from ..quantize.methods import CODEBOOK_DTYPE, PQ, SCALE_DTYPE
from .layer import Coding, CompressedLayer, Conv2dShell, LinearShell, groups_of
from .notes import annotate, freeze


class CodebookLayer(CompressedLayer):
    """The tensors and the decoding."""

    representation = "codebook"

    codes: Tensor
    # Entry 0 of the table stands for pruned weights: it is read as zero, whatever training does.
    pruned = False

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
        codes = zero_codes(method.centroids, self.rows, method.blocks(self.columns), device)
        self.register_buffer("codes", codes)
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
        self.pruned = False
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
    def codewords(self) -> Tensor:
        """The codebook as products read it."""
        return F.pad(self.codebook[1:], (0, 0, 1, 0)) if self.pruned else self.codebook

    def find_pruning(self) -> None:
        """Call after filling the codebook. The values say so, so `pruned` travels with them."""
        table = self.codebook
        self.pruned = table.shape[1] == 1 and not table.is_meta and bool(table[0] == 0)

    def share_weight(self, other: "CodebookLayer") -> None:
        """Tie this layer's weight to that of `other`."""
        self.codes, self.codebook, self.scales = other.codes, other.codebook, other.scales
        self.pruned = other.pruned

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        codes, codebook = self._buffers.get("codes"), self._parameters.get("codebook")
        super()._apply(fn, recurse)
        # Torch moves a parameter in place but replaces a buffer, which would untie shared codes.
        if codes is not None and codes is not self.codes and codebook is self.codebook:
            codes.data, self.codes = self.codes, codes
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        if prefix + "codebook" in state:
            self.find_pruning()

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self.pruned and not torch.compiler.is_compiling():
            with torch.inference_mode(self.codebook.is_inference()):
                self.codebook.data[0] = 0  # an optimizer that adds noise may have moved it
        super()._save_to_state_dict(*args, **kwargs)

    @property
    def weight(self) -> Tensor:
        """The decoded weight, differentiable in the codebook and scales. It is not kept."""
        matrix = ops.codebook_decode(self.codes, self.codewords, self.scales, self.columns)
        return self.weight_of(matrix, self.weight_shape, groups_of(self)).contiguous()

    def _operands(self) -> tuple[Any, Any, Any, Any]:
        """Codes, codewords, scales and bias, without the slow `Module.__getattr__`."""
        parameters = self._parameters
        try:
            codewords: Any = parameters["codebook"]
            if self.pruned and not plainly_starts_with_zero(codewords):
                codewords = self.codewords
            return self._buffers["codes"], codewords, parameters["scales"], parameters["bias"]
        except KeyError:  # moved, as by pruning or a parametrization
            return self.codes, self.codewords, self.scales, self.bias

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
        shape = input.shape
        if not shape or shape[-1] != self.in_features:
            raise RuntimeError(
                f"expected {self.in_features} input features, got shape {tuple(shape)}"
            )
        codes, codebook, scales, bias = self._operands()
        if (output := try_linear(input, codes, codebook, scales, bias, 0)) is not None:
            return output
        return ops.codebook_linear(input, codes, codebook, scales, bias)


class CodebookConv2d(CodebookLayer, Conv2dShell):
    """Takes the arguments of `torch.nn.Conv2d`, and `block` and `centroids` by keyword."""

    def forward(self, input: Tensor) -> Tensor:
        codes, codebook, scales, bias = self._operands()
        weight = codes, codebook, scales
        input = self._padded(input)
        return convolve(input, weight, self.weight_shape, bias, self._window(), self.channels_last)
