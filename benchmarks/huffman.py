"""Decoding a million codes on one core, and their size, beside zlib's Huffman-only mode."""

import heapq
import zlib
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from harness import OURS, Row, main, race

import compresslib as cl
from compresslib.quantize.methods import code_bits
from compresslib.storage import huffman

COUNT = 1_000_000


def optimal_bytes(indices: torch.Tensor) -> float:
    """Of a Huffman code on single indices, with no limit on lengths and no table."""
    heap, bits = sorted(count for count in indices.bincount().tolist() if count), 0
    while len(heap) > 1:
        merged = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, merged)
        bits += merged
    return bits / 8


def bell(bits: int) -> torch.Tensor:
    return ((torch.randn(COUNT) / 7 + 0.5).clamp(0, 0.99999) * 2**bits).long()


def power_law(bits: int, exponent: float) -> torch.Tensor:
    odds = (1.0 + torch.randperm(1 << bits)) ** -exponent
    return torch.multinomial(odds, COUNT, replacement=True)


def as_compressed(indices: torch.Tensor) -> tuple[int, torch.Tensor]:
    """The bits and codes that `compress` gives a layer with a distinct weight for each index."""
    halves = torch.arange(1 << 10, 17 << 10, dtype=torch.int16).view(torch.float16)
    layer = torch.nn.Linear(1000, COUNT // 1000)
    layer.weight.data = torch.cat([halves, -halves]).float()[indices].view_as(layer.weight)
    layer = cl.compress(layer, method=cl.PQ(1, 1 << 15))
    return code_bits(layer.method.centroids), layer.indices().flatten().long()


def run(device: str) -> Iterator[Row]:
    torch.set_num_threads(1)
    cases = {
        "2 bits, bell-shaped": (2, bell(2)),
        "4 bits, bell-shaped": (4, bell(4)),
        "4 bits, 90% zeros": (4, bell(4) * (torch.rand(COUNT) < 0.1)),
        "8 bits, bell-shaped": (8, bell(8)),
        "8 bits, nearly even": (8, power_law(8, 0.4)),
        "8 bits, steep power law": (8, power_law(8, 2)),
        "11 bits, power law": (11, power_law(11, 1)),
        "15 bits, power law": (15, power_law(15, 1)),
        "15 bits, steeper, shuffled": (15, steep := power_law(15, 1.4)),
        "the same, from compress": as_compressed(steep),
    }
    for case, (bits, indices) in cases.items():
        group = huffman.smallest_packing(indices, bits).group
        data = huffman.encode(indices, bits, group)
        decode = partial(huffman.decode, data, COUNT, bits, group)
        assert torch.equal(decode().long(), indices)
        raw = indices.numpy().astype(np.uint8 if bits <= 8 else np.uint16).tobytes()
        deflater = zlib.compressobj(9, wbits=-15, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
        deflated = deflater.compress(raw) + deflater.flush()
        inflate = partial(zlib.decompress, deflated, -15, len(raw))
        row = race(case, {OURS: decode, "zlib": inflate}, device)
        optimal = optimal_bytes(indices)
        row["million_codes_a_second"] = {
            name: round(COUNT / time) for name, time in row["microseconds"].items()
        }
        row["bytes_over_optimal"] = {
            OURS: round(len(data) / optimal, 4),
            "zlib": round(len(deflated) / optimal, 4),
        }
        print(f"    {row['million_codes_a_second']} {row['bytes_over_optimal']}")
        yield row


if __name__ == "__main__":
    main(run)
