"""Huffman-coded indices: a deflated table of code lengths, and then the stream."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import compresslib._lib.coding as coding

from .bits import packed_bytes

WIDEST_SYMBOL: int = coding.WIDEST_SYMBOL
# A symbol of several codes can get below a bit a code, as in pruned layers, with a larger table.
_SYMBOL_WIDTHS = (1, 8, 12)
_RAW_DEFLATE = -15


class Packing(NamedTuple):
    group: int  # codes in each Huffman symbol; 0 where they are bit-packed
    bytes: int


def _values(indices: Tensor) -> np.ndarray:
    return indices.to("cpu", torch.int16).contiguous().numpy().reshape(-1).view(np.uint16)


def _deflated(lengths: np.ndarray) -> bytes:
    deflater = zlib.compressobj(9, wbits=_RAW_DEFLATE, memLevel=9, strategy=zlib.Z_RLE)
    return deflater.compress(lengths.data) + deflater.flush()


def smallest_packing(indices: Tensor, bits: int) -> Packing:
    """The smallest way to store them, found without encoding."""
    values = _values(indices)
    packings = [Packing(0, packed_bytes(len(values), bits))]
    for group in sorted({max(1, width // bits) for width in _SYMBOL_WIDTHS}):
        counts = coding.count_symbols(values, bits, group)
        lengths = coding.code_lengths(counts)
        stream = coding.OFFSET_BYTES + packed_bytes(int(counts @ lengths), 1)
        packings.append(Packing(group, len(_deflated(lengths)) + stream))
    return min(packings, key=lambda packing: packing.bytes)


def order_of_use(indices: Tensor, levels: int) -> Tensor:
    """The values from the rarest up. Numbered so, their table of lengths is a few runs.

    Value 0 keeps its place, since it may stand for pruned weights.
    """
    counts = indices.flatten().int().bincount(minlength=levels)
    counts[0] = -1
    return counts.argsort(stable=True)


def encode(indices: Tensor, bits: int, group: int) -> Tensor:
    values = _values(indices)
    lengths = coding.code_lengths(coding.count_symbols(values, bits, group))
    table = np.frombuffer(_deflated(lengths), np.uint8)
    return torch.from_numpy(np.concatenate([table, coding.encode(values, bits, group, lengths)]))


def decode(data: Tensor, count: int, bits: int, group: int) -> Tensor:
    """The inverse of `encode`, as int16. Damage raises ValueError."""
    inflater = zlib.decompressobj(_RAW_DEFLATE)
    try:
        lengths = inflater.decompress(data.numpy().data, (1 << WIDEST_SYMBOL) + 1)
    except zlib.error as error:
        raise ValueError(f"the Huffman table does not inflate: {error}") from None
    if not inflater.eof:
        raise ValueError("the Huffman table does not end")
    table, stream = (np.frombuffer(part, np.uint8) for part in (lengths, inflater.unused_data))
    return torch.from_numpy(coding.decode(stream, bits, group, table, count).view(np.int16))
