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


def unpack(data: Tensor, count: int, bits: int) -> Tensor:
    """The inverse of `pack`, as int32."""
    if bits == 1:
        return torch.from_numpy(np.unpackbits(data.numpy(), count=count, bitorder="little")).int()
    if bits == 8:
        return data.int()
    # Eight values fill `bits` bytes, and each lies within three of them.
    groups = torch.nn.functional.pad(data, (0, -len(data) % bits)).view(-1, bits).int()
    values = groups.new_zeros(len(groups), 8)
    for place in range(8):
        first, shift = divmod(place * bits, 8)
        for byte in range(packed_bytes(shift + bits, 1)):
            values[:, place] |= groups[:, first + byte] << 8 * byte
        values[:, place] >>= shift
    return values.flatten()[:count] & (1 << bits) - 1
