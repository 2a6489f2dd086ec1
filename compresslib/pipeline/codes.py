"""Finds one layer's codes, and says how many bytes they take once they are Huffman-coded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Generator, Tensor

from ..quantize.methods import PQ, code_bits
from ..quantize.objective import Objective
from ..quantize.pq import Quantized, quantize
from ..quantize.prior import assumed_objective
from ..quantize.pruning import zeros_to_keep
from ..storage.huffman import order_of_use, smallest_packing
from .layers import Layer

# Of the saving that trials predict. A layer that saves less than was counted on loses centroids.
_TRUSTED_SAVING = 0.9
# Refits, which trials skip, make the codes of blocks less even: by about 0.1 bits on ResNets.
_REFIT_GAIN, _MOST_REFIT_BITS = 0.35, 0.07
# With a bit for each code and this much for the table, any layer can be made to fit.
_TABLE_BYTES = 128
_MOST_UNORDERED = 256  # centroids, whose table fits in that


def coded_bytes(indices: Tensor, method: PQ) -> int:
    return smallest_packing(indices, code_bits(method.centroids)).bytes


def order_centroids(layer: Any) -> None:
    """Renumber a large codebook, so that its Huffman table takes next to no room."""
    if (centroids := layer.method.centroids) > _MOST_UNORDERED:
        order = order_of_use(indices := layer.indices(), centroids)
        layer.set_indices(order.argsort().int()[indices.int()])
        layer.codebook.copy_(layer.codebook[order])


class CodeBudget:
    """The bytes for each layer's codes. What one layer leaves is there for those after it."""

    def __init__(self, shares: Mapping[Layer, int]) -> None:
        self._shares, self._left_over = shares, 0

    def limit(self, layer: Layer) -> int | None:
        return self._shares[layer] + self._left_over if layer in self._shares else None

    def spend(self, layer: Layer, indices: Tensor, method: PQ) -> None:
        if layer in self._shares:
            self._left_over += self._shares[layer] - coded_bytes(indices, method)


def try_method(layer: Layer, objective: Objective, method: PQ, generator: Generator) -> Quantized:
    """A quick look at what `quantize_layer` would give."""
    zeros = zeros_to_keep(layer.matrix(), method)
    return quantize(objective, method, generator, rounds=0, zeros=zeros)


def quantize_layer(
    layer: Layer,
    objective: Objective,
    method: PQ,
    generator: Generator,
    importance: Tensor | None = None,
    most_bytes: int | None = None,
) -> Quantized:
    """The layer's codebook, scales and codes. The codes take at most `most_bytes` in a file."""

    def excess_bits(indices: Tensor) -> float:
        assert most_bytes is not None
        return 8 * (coded_bytes(indices, method) - most_bytes) / indices.numel()

    rounds = 4
    if method.block == 1 and not (objective.hessians or layer.lookups):
        objective, rounds = assumed_objective(objective.target, layer.module.weight.shape[2:]), 0
    limited = most_bytes is not None and most_bytes < method.packed_bytes(layer.rows, layer.columns)
    return quantize(
        objective,
        method,
        generator,
        importance,
        rounds,
        zeros=zeros_to_keep(layer.matrix(), method),
        excess_bits=excess_bits if limited else None,
    )


def predicted_bytes(layer: Layer, method: PQ, tried: Mapping[PQ, int], calibrated: bool) -> int:
    """The bytes of codes to count on, from those of the methods that were tried, by rising rate."""

    def count(pq: PQ) -> int:
        return layer.rows * pq.blocks(layer.columns)

    def saved_bits(pq: PQ) -> float:
        return 8 * (pq.packed_bytes(layer.rows, layer.columns) - tried[pq]) / count(pq)

    packed = method.packed_bytes(layer.rows, layer.columns)
    if not tried:
        return packed
    saving = float(np.interp(method.rate, [pq.rate for pq in tried], list(map(saved_bits, tried))))
    if calibrated and method.block > 1:
        saving += min(_REFIT_GAIN * saving, _MOST_REFIT_BITS)
    else:
        saving *= _TRUSTED_SAVING
    least = count(method) // 8 + _TABLE_BYTES
    return min(packed, max(least, packed - int(saving * count(method) / 8)))
