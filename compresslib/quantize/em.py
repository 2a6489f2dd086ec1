"""The clustering of "And the Bit Goes Down": EM under one Gram matrix for all blocks."""

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from .. import ops
from .methods import CODEBOOK_DTYPE, PQ
from .objective import Objective
from .pq import Quantized, diagonal_blocks, split_into_blocks

_MOST_SPLITS = 10  # in each step: a layer of few distinct blocks can never fill its clusters
_SPLIT_NOISE = 1e-3  # of the weights' size


def pooled_gram(objective: Objective, block: int) -> Tensor | None:
    if not objective.hessians:
        return None
    padded = (F.pad(h, (0, -len(h) % block) * 2) for h in objective.hessians)
    gram = torch.cat([diagonal_blocks(hessian, block) for hessian in padded]).mean(0)
    return gram + 1e-6 * torch.eye(block, device=gram.device)


def _expect(points: Tensor, centroids: Tensor, gram: Tensor | None, generator: Generator) -> Tensor:
    """Each point's centroid, after empty clusters have split the fullest ones, in place."""
    indices = ops.assign(points, centroids, gram)
    for _ in range(_MOST_SPLITS):
        counts = indices.bincount(minlength=len(centroids))
        if not len(empty := (counts == 0).nonzero()[:, 0]):
            break
        fullest = counts.topk(min(len(empty), len(centroids) - len(empty))).indices
        noise = torch.empty_like(centroids[fullest]).normal_(0, _SPLIT_NOISE, generator=generator)
        centroids[empty[: len(fullest)]] = centroids[fullest] + noise
        centroids[fullest] -= noise
        indices = ops.assign(points, centroids, gram)
    return indices


def quantize_by_em(objective: Objective, method: PQ, generator: Generator, steps: int) -> Quantized:
    """All rows get one scale, a power of two that only keeps the codebook within float16."""
    target, gram = objective.target, pooled_gram(objective, method.block)
    scale = target.double().square().mean().sqrt().clamp_min(1e-30).log2().round().exp2().float()
    blocks = split_into_blocks(target / scale, method.block)
    points = blocks.flatten(0, 1)
    drawn = torch.randperm(len(points), generator=generator, device=points.device)
    centroids, previous = points[drawn[: method.centroids]], None
    for _ in range(steps):
        indices = _expect(points, centroids, gram, generator)
        # Under a metric that all points share, the mean is a least-squares centroid.
        sums, counts = ops.cluster_sums(points, indices, len(centroids))
        centroids = torch.where(counts[:, None] > 0, sums / counts[:, None], centroids)
        if previous is not None and torch.equal(indices, previous):
            break
        previous = indices
    codebook = centroids.to(CODEBOOK_DTYPE).float()
    indices = ops.assign(points, codebook, gram).view(blocks.shape[:2])
    return Quantized(indices, codebook, scale.repeat(len(target)))
