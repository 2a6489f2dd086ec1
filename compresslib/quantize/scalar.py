"""k-means on single weights. In one dimension, a fine histogram of all of them is enough."""

import numpy as np
import torch
from torch import Tensor

from .. import ops

_BINS = 1 << 13
_ITERATIONS = 200
_STRETCHES = (1.0, 0.87, 1.15, 1.35, 1.7)


def _histogram(values: Tensor, weights: Tensor, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the total weight of each bin that is not empty, in rising order."""
    places = values.asinh()  # so that an outlier does not make the middle bins coarse
    least, most = places.aminmax()
    places = places.sub_(least).mul_((bins - 1) / (most - least).clamp_min(1e-30)).long()
    found = ops.cluster_sums(values[:, None], places, bins, weights)
    sums, totals = (part.flatten().cpu().double().numpy() for part in found)
    return np.sort(sums[totals > 0] / totals[totals > 0]), totals[totals > 0]


def _first_guess(means: np.ndarray, totals: np.ndarray, count: int) -> np.ndarray:
    """Different bins, spaced by the cube root of the density, as is best for many levels."""
    shares = np.cumsum(np.cbrt(totals * np.gradient(means) ** 2))
    ranks = np.arange(count)
    places = np.searchsorted(shares, (ranks + 0.5) / count * shares[-1])
    return means[np.maximum.accumulate(places - ranks).clip(max=len(means) - count) + ranks]


def _lloyd(
    means: np.ndarray, totals: np.ndarray, levels: np.ndarray, zero: int | None
) -> tuple[float, np.ndarray]:
    """Better levels, after the loss that they remove. The one at the index `zero` stays 0."""
    cumulative = np.pad(np.stack([means * totals, totals]).cumsum(1), ((0, 0), (1, 0)))
    edges = np.append(np.zeros(len(levels), int), len(means))
    for _ in range(_ITERATIONS):
        inner = np.searchsorted(means, (levels[:-1] + levels[1:]) / 2)
        settled, edges[1:-1] = np.array_equal(inner, edges[1:-1]), inner
        sums, weights = np.diff(cumulative[:, edges])
        levels = np.divide(sums, weights, out=levels.copy(), where=weights > 0)
        if zero is not None:
            levels[zero] = 0
        if settled:
            break
    return float(levels @ sums), levels


def scalar_kmeans(values: Tensor, weights: Tensor, count: int, with_zero: bool = False) -> Tensor:
    """A table (count, 1) for weighted `values` (n,). `with_zero` makes its first entry 0."""
    means, totals = _histogram(values, weights, max(_BINS, 8 * count))
    if len(means) <= count - with_zero:
        levels = np.concatenate([[0] * with_zero, np.resize(means, count - with_zero)])
    elif count == 1:
        levels = np.array([0 if with_zero else np.average(means, weights=totals)])
    elif with_zero:
        # Zero either takes the place of the nearest level, or stands in a gap that pruning left.
        replaced, added = _first_guess(means, totals, count), _first_guess(means, totals, count - 1)
        replaced[np.abs(replaced).argmin()] = 0
        starts = replaced, np.sort(np.append(added, 0))
        tried = [_lloyd(means, totals, start, int(np.abs(start).argmin())) for start in starts]
        levels = max(tried, key=lambda result: result[0])[1]
        levels = np.roll(levels, -np.abs(levels).argmin())
    else:
        levels = _lloyd(means, totals, _first_guess(means, totals, count), None)[1]
    return torch.from_numpy(levels).to(values)[:, None]


def stretches(rows: Tensor, table: Tensor) -> Tensor:
    """For each row, the factor on `table` that fits it best: a row with outliers wants more."""
    losses = []
    for stretch in _STRETCHES:
        levels = table * stretch
        errors = levels[:, 0].take(ops.assign(rows[:, :, None], levels)).sub_(rows)
        losses.append(errors.square_().sum(1))
    return rows.new_tensor(_STRETCHES)[torch.stack(losses).argmin(0)]
