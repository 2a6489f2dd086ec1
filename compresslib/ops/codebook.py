"""Products with a weight that is held as `scales[:, None] * codebook[codes]`."""

import torch
from torch import Tensor
from torch.nn import functional as F


def pack_codes(indices: Tensor, centroids: int) -> Tensor:
    """Integer indices of shape (rows, blocks), in the layout that the kernels read."""
    return indices.T.to(torch.uint8 if centroids <= 256 else torch.int16).contiguous()


def unpack_codes(codes: Tensor, centroids: int, rows: int, blocks: int) -> Tensor:
    """The inverse of `pack_codes`, as int32."""
    return codes.T.int().contiguous()


def codebook_decode(codes: Tensor, codebook: Tensor, scales: Tensor, columns: int) -> Tensor:
    """The dense (rows, columns) weight. The last block of a row may be cut short."""
    return F.embedding(codes.T.int(), codebook).flatten(1)[:, :columns] * scales[:, None]


def codebook_linear(
    input: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    return F.linear(input, codebook_decode(codes, codebook, scales, input.shape[-1]), bias)
