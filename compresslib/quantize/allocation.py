"""Shares a budget of bytes between layers, from a few trials of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .methods import PQ, Method, code_bits

# Bits a weight. Loss rises unpredictably below the lowest rate that was tried, so none goes there.
TRIAL_RATES = (0.44, 0.9, 2.0, 4.0, 8.0)
BLOCK_ALIGNMENT = 720  # every block on a menu divides it
_BLOCKS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
_LARGEST_BLOCK = 18
_BLOCKS_PER_CENTROID = 16
# The time of one code in a product with one row, by its bits, in that of a dense weight. Measured
# with AVX2, which most users have and where shapes differ most.
_CODE_TIMES = {1: 0.06, 2: 0.11, 3: 0.2, 4: 0.2, 5: 0.33, 6: 0.55, 7: 1.0, 8: 1.3, 9: 1.7}
# A convolution spreads each code over many pixels, so its shape matters far less.
_CONVOLUTION_CODE_TIME = 0.2
# The share of its loss that a layer gives up to save the time that the dense layer takes.
_PRICE_OF_TIME = 0.15
# The further share that it gives up not to be slower than the dense layer.
_PRICE_OF_LOSING = 0.1
# A call, and waking other threads, in the time of a dense weight.
_CALL_TIME, _FORK_TIME = 90_000, 110_000
_CACHED_WEIGHTS = 4_000_000  # beyond which the dense layer waits for memory, and always loses


@dataclass(frozen=True)
class Option:
    method: Method
    bytes: int
    loss: float = 0.0
    error: float = 0.0  # relative error of the layer's own output
    exact: bool = False  # the codebook is the layer's own distinct blocks
    reason: str = ""  # for the report


def _shapes(rows: int, columns: int, filter_size: int) -> list[PQ]:
    blocks: Sequence[int] = _BLOCKS
    if filter_size > 6 and BLOCK_ALIGNMENT % filter_size == 0:
        # The weights of one filter are alike, so large blocks hold whole filters.
        blocks = [1, 2, 3, 4, 6, *range(filter_size, _LARGEST_BLOCK + 1, filter_size)]
    shapes = []
    for block in (block for block in blocks if block <= columns):
        fitting = rows * PQ(block).blocks(columns) // _BLOCKS_PER_CENTROID
        most = min(fitting.bit_length() - 1, 8 if block == 1 else 9)
        fewest = max(1, min(most - 3, 4 if block == 1 else 6))
        shapes += [PQ(block, 1 << bits) for bits in range(fewest, most + 1)]
    return shapes


def menu(
    rows: int, columns: int, filter_size: int, lowest_rate: float
) -> tuple[list[PQ], list[PQ]]:
    """The methods to try on a layer, and all those whose loss the trials then predict."""
    shapes = [shape for shape in _shapes(rows, columns, filter_size) if shape.rate >= lowest_rate]
    if not shapes:
        return [], []

    def nearest(rate: float) -> PQ:
        return min(
            shapes,
            key=lambda pq: abs(math.log(pq.rate / rate)) + 0.1 * abs(math.log2(pq.centroids / 256)),
        )

    rates = [lowest_rate, *(rate for rate in TRIAL_RATES if rate > 1.25 * lowest_rate)]
    trials = sorted({pq.rate: pq for pq in map(nearest, rates)}.values(), key=lambda pq: pq.rate)
    return trials, [shape for shape in shapes if trials[0].rate <= shape.rate <= trials[-1].rate]


def predict(method: PQ, measured: Mapping[PQ, float]) -> float:
    """A squared error for `method`, from those of the trials, given in order of rate."""

    def advantage(pq: PQ) -> float:  # at one rate, a larger codebook does slightly better
        return 0.08 * math.log(pq.centroids)

    logs = [math.log(max(loss, 1e-30)) + advantage(pq) for pq, loss in measured.items()]
    return math.exp(np.interp(method.rate, [pq.rate for pq in measured], logs) - advantage(method))


def handicap(method: PQ, convolution: bool, weights: int = 0) -> float:
    """A factor on the loss, so that of two shapes that lose about as much, the faster is chosen."""
    if convolution:
        return 1 + _PRICE_OF_TIME * _CONVOLUTION_CODE_TIME / method.block
    time = _CODE_TIMES[min(code_bits(method.centroids), max(_CODE_TIMES))] / method.block
    # A small layer runs on one thread, and beside a dense one that is in the nearest caches.
    ours = _CALL_TIME + min(3.5 * time * weights, _FORK_TIME + 1.2 * time * weights)
    loses = weights < _CACHED_WEIGHTS and 0.9 * ours > _CALL_TIME + weights
    return 1 + _PRICE_OF_TIME * time + _PRICE_OF_LOSING * loses


def choose(menus: Sequence[Sequence[Option]], budget: float, enough: float = 0.0) -> list[Option]:
    """One option of each menu: the least loss within `budget` bytes, stopping at loss `enough`.

    Starts from the smallest and keeps buying the step that saves the most loss for its bytes. That
    is a Lagrangian search, and it also spends what a single multiplier would leave over.
    """
    chosen = [min(options, key=lambda option: (option.bytes, option.loss)) for options in menus]
    if not chosen:
        return chosen
    owners = np.array([layer for layer, options in enumerate(menus) for _ in options])
    flat = [option for options in menus for option in options]
    all_bytes, all_losses = np.array([(option.bytes, option.loss) for option in flat], float).T
    sizes, losses = np.array([(option.bytes, option.loss) for option in chosen], float).T
    while losses.sum() > enough:
        costs, savings = all_bytes - sizes[owners], losses[owners] - all_losses
        worth = np.where(costs <= budget - sizes.sum(), savings / np.maximum(costs, 0.5), 0)
        best = worth.argmax()
        if worth[best] <= 0:
            break
        layer = owners[best]
        chosen[layer], sizes[layer], losses[layer] = flat[best], all_bytes[best], all_losses[best]
    return chosen
