"""Drop-in layers whose weight is `scales[:, None] * codebook[codes]`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import ops
from ..quantize.methods import CODEBOOK_DTYPE, PQ, SCALE_DTYPE
from .notes import annotate, freeze


class CodebookLayer(nn.Module):
    """The tensors and the decoding. A subclass names the torch layer that it stands in for."""

    dense_type: type[nn.Module]
    # That layer's constructor arguments, which are its attributes too, apart from `bias`.
    option_names: tuple[str, ...]

    codes: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        *args: Any,
        block: int = 4,
        centroids: int = 256,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        # Torch's own layer checks and normalises the arguments; on "meta" it takes no memory.
        dense: Any = self.dense_type(*args, device="meta", **kwargs)
        for name in self.option_names:
            setattr(self, name, getattr(dense, name))
        self.weight_shape: tuple[int, ...] = tuple(dense.weight.shape)
        self.rows, self.columns = self.weight_shape[0], math.prod(self.weight_shape[1:])
        self.bias = None
        self._allocate(PQ(block, centroids), device, dtype)
        if dense.bias is not None:
            self.bias = nn.Parameter(torch.empty(self.rows, device=device, dtype=dtype))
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

    @classmethod
    def options_of(cls, layer: nn.Module) -> dict[str, Any]:
        """The constructor arguments of a layer of this kind, dense or not."""
        options = {name: getattr(layer, name) for name in cls.option_names}
        return options | {"bias": layer.bias is not None}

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
    def weight(self) -> Tensor:
        """The decoded weight, differentiable in the codebook and scales. It is not kept."""
        matrix = ops.codebook_decode(self.codes, self.codebook, self.scales, self.columns)
        return matrix.reshape(self.weight_shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(
                f"the weight of a {type(self).__name__} is decoded from its codes and cannot be "
                "assigned; decompress the model first"
            )
        super().__setattr__(name, value)

    def indices(self) -> Tensor:
        """Each block's row of the codebook, as (rows, blocks)."""
        method = self.method
        return ops.unpack_codes(
            self.codes, method.centroids, self.rows, method.blocks(self.columns)
        )

    def set_indices(self, indices: Tensor) -> None:
        self.codes.copy_(ops.pack_codes(indices, self.method.centroids))

    def to_dense(self) -> nn.Module:
        """An ordinary torch layer with the same outputs."""
        dense: Any = self.dense_type(**self.options_of(self), device="meta")
        dense.weight = nn.Parameter(self.weight.detach().contiguous(), self.codebook.requires_grad)
        if self.bias is not None:
            dense.bias = nn.Parameter(self.bias.detach().clone(), self.bias.requires_grad)
        return dense.train(self.training)

    def extra_repr(self) -> str:
        dense = self.dense_type(**self.options_of(self), device="meta")
        return f"{dense.extra_repr()}, block={self.method.block}, centroids={self.method.centroids}"


class CodebookLinear(CodebookLayer):
    """Takes the arguments of `torch.nn.Linear`, and `block` and `centroids` by keyword."""

    dense_type = nn.Linear
    option_names = ("in_features", "out_features")

    in_features: int
    out_features: int

    def forward(self, input: Tensor) -> Tensor:
        # The codes alone cannot tell a narrower input from a last block that is cut short.
        if input.shape[-1:] != (self.in_features,):
            raise RuntimeError(
                f"expected {self.in_features} input features, got shape {tuple(input.shape)}"
            )
        return ops.codebook_linear(input, self.codes, self.codebook, self.scales, self.bias)


def edge_padding(conv: Any) -> list[int]:
    """A convolution's padding in the form that `F.pad` takes."""
    edges = []
    for axis in reversed(range(len(conv.kernel_size))):
        if isinstance(conv.padding, str):
            total = conv.dilation[axis] * (conv.kernel_size[axis] - 1) * (conv.padding == "same")
        else:
            total = 2 * conv.padding[axis]
        edges += [total // 2, total - total // 2]
    return edges


class CodebookConv2d(CodebookLayer):
    """Takes the arguments of `torch.nn.Conv2d`, and `block` and `centroids` by keyword."""

    dense_type = nn.Conv2d
    option_names = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
        "padding_mode",
    )

    stride: tuple[int, int]
    padding: str | tuple[int, int]
    dilation: tuple[int, int]
    groups: int
    padding_mode: str

    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, edge_padding(self), self.padding_mode), (0, 0)
        if input.dim() >= 3 and input.stride(-3) == 1:
            # Channels-last: decoding in that order saves torch a transposing copy.
            rows, channels, height, width = self.weight_shape
            flat = ops.codebook_decode(
                self.codes, self.codebook, self.scales, self.columns, taps=height * width
            )
            weight = flat.view(rows, height, width, channels).permute(0, 3, 1, 2)
        else:
            weight = self.weight
        return F.conv2d(input, weight, self.bias, self.stride, padding, self.dilation, self.groups)
