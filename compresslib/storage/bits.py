"""Integers packed at a fixed number of bits, least significant bit first."""

import numpy as np
import torch
from torch import Tensor

_CHUNK = 1 << 20  # a multiple of 8, so that every chunk ends on a byte


def packed_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(values: Tensor, bits: int) -> Tensor:
    """Values below 2**bits, for up to 16 bits, as bytes."""
    if bits == 1:
        return torch.from_numpy(np.packbits(values.flatten().cpu().numpy(), bitorder="little"))
    words = values.flatten().cpu().numpy().astype("<u2")
    if bits == 8:
        return torch.from_numpy(words.astype(np.uint8))
    chunks = [np.empty(0, np.uint8)]
    for start in range(0, len(words), _CHUNK):
        digits = np.unpackbits(words[start : start + _CHUNK].view(np.uint8), bitorder="little")
        chunks.append(np.packbits(digits.reshape(-1, 16)[:, :bits], bitorder="little"))
    return torch.from_numpy(np.concatenate(chunks))


def index_dtype(bits: int) -> torch.dtype:
    return torch.uint8 if bits <= 8 else torch.int16


def unpack(data: Tensor, count: int, bits: int) -> Tensor:
    """The inverse of `pack`, for up to 15 bits, in the narrowest dtype."""
    if bits == 1:
        return torch.from_numpy(np.unpackbits(data.numpy(), count=count, bitorder="little"))
    if bits == 8:
        return data
    # Eight values fill `bits` bytes, and each lies within three of them.
    groups = np.pad(data.numpy(), (0, -len(data) % bits)).reshape(-1, bits)
    values = torch.empty(len(groups), 8, dtype=index_dtype(bits))
    for place in range(8):
        first, shift = divmod(place * bits, 8)
        word = np.zeros(len(groups), np.uint32)
        for byte in range(packed_bytes(shift + bits, 1)):
            word |= groups[:, first + byte].astype(np.uint32) << 8 * byte
        values.numpy()[:, place] = word >> shift & (1 << bits) - 1
    return values.flatten()[:count]
