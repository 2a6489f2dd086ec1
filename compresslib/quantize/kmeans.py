"""Weighted k-means. Every loop has a fixed length, and nothing waits for the device."""

import torch
from torch import Generator, Tensor

from .. import ops

_POINTS_PER_CENTROID = 128
_ITERATIONS = 12


def _draw(priorities: Tensor, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Up to `count` distinct indices, more often those of high priority, and the odds of each."""
    keys = priorities / torch.empty_like(priorities).uniform_(1e-7, 1, generator=generator)
    top, indices = keys.topk(min(count, len(keys)), sorted=False)
    return indices, (priorities[indices] / top.min().clamp_min(1e-30)).clamp(1e-12, 1)


def _squared_norms(offsets: Tensor, metric: Tensor) -> Tensor:
    return (metric @ offsets.T).mul_(offsets.T).sum(0).clamp_min_(0)


def kmeans(
    points: Tensor, weights: Tensor, metric: Tensor, count: int, generator: Generator
) -> Tensor:
    """`count` centroids for `points` (n, d), where n is at least `count`."""
    if len(points) > count * _POINTS_PER_CENTROID:
        # Far points are drawn more often and weighted down to match, so the tails stay covered.
        norms = _squared_norms(points, metric)
        chosen, odds = _draw(
            weights * (norms + norms.mean()), count * _POINTS_PER_CENTROID, generator
        )
        points, weights = points[chosen], weights[chosen] / odds

    def fit(centroids: Tensor) -> tuple[Tensor, Tensor]:
        indices = ops.assign(points, centroids, metric)
        return indices, weights * _squared_norms(
            points - centroids.index_select(0, indices), metric
        )

    # k-means++, a quarter more centroids at a time.
    centroids = points[_draw(weights, 1, generator)[0]]
    while len(centroids) < count:
        more = min(count - len(centroids), max(1, len(centroids) // 4))
        centroids = torch.cat([centroids, points[_draw(fit(centroids)[1], more, generator)[0]]])

    for _ in range(_ITERATIONS):
        indices, losses = fit(centroids)
        sums, totals = ops.cluster_sums(points, indices, count, weights)
        empty = totals <= 0
        worst_served = points[losses.topk(count).indices[empty.cumsum(0) - 1]]
        centroids = torch.where(empty[:, None], worst_served, sums / totals[:, None])
    return centroids
