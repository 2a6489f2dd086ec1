"""How codes lie in memory, on every device: (tiles of 64 rows, units, rows of a tile).

A unit is an int16 for more than 256 centroids. Otherwise it is a byte, which holds the codes of
1, 2, 4 or 8 consecutive blocks of a row, the first in its lowest bits.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

TILE_ROWS = 64
MOST_CENTROIDS = 32768


def _codes_per_unit(centroids: int) -> int:
    if not 1 <= centroids <= MOST_CENTROIDS:
        raise ValueError(f"a codebook has 1 to {MOST_CENTROIDS} centroids, not {centroids}")
    return 1 if centroids > 16 else 2 if centroids > 4 else 4 if centroids > 2 else 8


def _unit_dtype(centroids: int) -> torch.dtype:
    return torch.uint8 if centroids <= 256 else torch.int16


def packed_shape(centroids: int, rows: int, blocks: int) -> tuple[int, int, int]:
    return -(-rows // TILE_ROWS), -(-blocks // _codes_per_unit(centroids)), TILE_ROWS


def zero_codes(centroids: int, rows: int, blocks: int, device: Any) -> Tensor:
    shape = packed_shape(centroids, rows, blocks)
    return torch.zeros(shape, dtype=_unit_dtype(centroids), device=device)


def check_codes(codes: Tensor, centroids: int, rows: int, blocks: int) -> None:
    shape, dtype = packed_shape(centroids, rows, blocks), _unit_dtype(centroids)
    if codes.shape != shape or codes.dtype != dtype:
        raise ValueError(
            f"{rows} rows of {blocks} blocks and {centroids} centroids take codes of shape {shape} "
            f"and {dtype}, as pack_codes makes them, not {tuple(codes.shape)} and {codes.dtype}"
        )


def pack_codes(indices: Tensor, centroids: int) -> Tensor:
    """Integer indices of shape (rows, blocks), in the layout that the kernels read."""
    if indices.dim() != 2 or indices.is_floating_point():
        raise ValueError(
            "indices must be integers of shape (rows, blocks), "
            f"not {indices.dtype} of shape {tuple(indices.shape)}"
        )
    rows, blocks = indices.shape
    tiles, units, _ = packed_shape(centroids, rows, blocks)
    if indices.numel() and not indices.is_meta:
        least, most = map(int, indices.aminmax())
        if least < 0 or most >= centroids:
            raise ValueError(f"indices run from {least} to {most}, outside {centroids} centroids")
    places = _codes_per_unit(centroids)
    padding = (0, units * places - blocks, 0, tiles * TILE_ROWS - rows)
    padded = F.pad(indices.to(_unit_dtype(centroids)), padding)
    packed = padded[:, ::places]
    for place in range(1, places):
        packed = packed | padded[:, place::places] << place * (8 // places)
    return packed.unflatten(0, (tiles, TILE_ROWS)).transpose(1, 2).contiguous()


def unpack_codes(codes: Tensor, centroids: int, rows: int, blocks: int) -> Tensor:
    """The inverse of `pack_codes`, as int32. Damaged codes come out as the kernels read them."""
    check_codes(codes, centroids, rows, blocks)
    return unpack_rows(codes.transpose(1, 2).flatten(0, 1)[:rows], centroids, blocks)


def unpack_rows(units: Tensor, centroids: int, blocks: int) -> Tensor:
    """The same for units of shape (rows, units)."""
    indices = units
    places = _codes_per_unit(centroids)
    if places > 1:
        indices = torch.stack([indices >> shift for shift in range(0, 8, 8 // places)], 2)
    mask = 1
    while mask < centroids:  # not bit_length(), which a traced size lacks
        mask *= 2
    return (indices.flatten(1)[:, :blocks] & mask - 1).clamp(max=centroids - 1).int().contiguous()
