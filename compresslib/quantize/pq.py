"""Product quantization with error feedback: weight = scales[:, None] * codebook[indices]."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from .. import ops
from .kmeans import kmeans
from .methods import CODEBOOK_DTYPE, PQ, SCALE_DTYPE
from .objective import Objective, cholesky
from .products import times

_CONJUGATE_STEPS = 3


@dataclass
class Quantized:
    indices: Tensor  # (rows, blocks)
    codebook: Tensor  # (centroids, block)
    scales: Tensor  # (rows,)

    def compact(self) -> "Quantized":
        """For keeping many: a quarter of the memory."""
        return Quantized(self.indices.short(), self.codebook, self.scales)

    def decode(self, columns: int) -> Tensor:
        rows = F.embedding(self.indices.int(), self.codebook).flatten(1)
        return rows[:, :columns] * self.scales[:, None]


def _blocks(matrix: Tensor, block: int) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % block)).unflatten(1, (-1, block))


def _diagonal_blocks(matrix: Tensor, block: int) -> Tensor:
    tiles = matrix.unflatten(0, (-1, block)).unflatten(2, (-1, block))
    return tiles.diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()


def quantize_exactly(weight: Tensor, method: PQ) -> Quantized | None:
    """The weight's own distinct blocks, if there are no more of them than centroids."""
    blocks = _blocks(weight, method.block)
    points = blocks.flatten(0, 1)
    # Nearly every layer is ruled out by a glance at a few values.
    if len(points[:: max(1, len(points) // (4 * method.centroids)), 0].unique()) > method.centroids:
        return None
    indices = points.new_zeros(len(points), dtype=torch.int64)
    for values in points.T:  # one coordinate at a time: unique(dim=0) is far slower
        distinct, ranks = values.unique(return_inverse=True)
        distinct, indices = (indices * len(distinct) + ranks).unique(return_inverse=True)
        if len(distinct) > method.centroids:
            return None
    codebook = points.new_empty(len(distinct), method.block)
    codebook[indices] = points + 0.0  # -0.0 and 0.0 share an entry
    return Quantized(indices.view(blocks.shape[:2]), codebook, weight.new_ones(len(weight)))


class Segment:
    """A damped hessian, with its blocks in the order of the sweep and factored for it."""

    def __init__(self, hessian: Tensor, damping: float, block: int) -> None:
        if padding := -len(hessian) % block:
            hessian = F.pad(hessian, (0, padding, 0, padding))
        # The blocks that matter most go first, while the most columns are left to make up for them.
        self.order = (
            hessian.diagonal().reshape(-1, block).sum(1).argsort(descending=True, stable=True)
        )
        columns = (
            self.order[:, None] * block + torch.arange(block, device=hessian.device)
        ).flatten()
        self.hessian = hessian[columns].index_select(1, columns)
        # hessian = upper @ upper.T, so the loss |errors @ upper|² splits into one term a block.
        upper = cholesky(self.hessian.flip(0, 1), damping).flip(0, 1)
        self.hessian.diagonal().add_(damping)
        pivots = _diagonal_blocks(upper, block)
        self.block_metrics = pivots @ pivots.mT
        feedback = torch.einsum("ibj,bjk->ibk", upper.unflatten(1, (-1, block)), pivots.inverse())
        self.feedback = feedback.flatten(1).contiguous()


def sweep_blocks(target: Tensor, codebook: Tensor, segments: list[Segment]) -> Tensor:
    parts = target.split([len(segment.hessian) for segment in segments], 1)
    indices = [
        ops.assign_with_feedback(part, codebook, segment.feedback, segment.block_metrics)
        for part, segment in zip(parts, segments, strict=True)
    ]
    return torch.cat(indices, 1)


def _refit(
    codebook: Tensor, indices: Tensor, target: Tensor, hessians: list[Tensor], row_weights: Tensor
) -> Tensor:
    """Conjugate-gradient steps toward the codebook that is best for these indices."""
    (count, block), blocks = codebook.shape, indices.shape[1]
    weights = row_weights.repeat_interleave(blocks)

    def pull_back(rows: Tensor) -> Tensor:
        return ops.cluster_sums(
            times(rows, hessians).view(-1, block), indices.flatten(), count, weights
        )[0]

    # The preconditioner: each centroid's sum of the diagonal blocks that it is used under.
    slots = (indices * blocks + torch.arange(blocks, device=indices.device)).flatten()
    usage = ops.cluster_sums(weights.new_empty(len(slots), 0), slots, count * blocks, weights)[1]
    diagonal = torch.cat([_diagonal_blocks(hessian, block) for hessian in hessians])
    curvature = (usage.view(count, blocks) @ diagonal.flatten(1)).view(count, block, block)
    curvature.diagonal(dim1=1, dim2=2).add_(1e-6 * curvature.amax())
    inverse = torch.linalg.inv_ex(curvature).inverse

    residual = pull_back(target - F.embedding(indices, codebook).flatten(1))
    direction, previous = torch.zeros_like(codebook), codebook.new_ones(())
    for _ in range(_CONJUGATE_STEPS):
        step = (inverse @ residual[:, :, None])[:, :, 0]
        slope = (residual * step).sum()
        direction, previous = step + slope / previous * direction, slope.clamp_min(1e-30)
        change = pull_back(F.embedding(indices, direction).flatten(1))
        length = slope / (direction * change).sum().clamp_min(1e-30)
        codebook, residual = codebook + length * direction, residual - length * change
    return codebook


def quantize(
    objective: Objective,
    method: PQ,
    generator: Generator,
    importance: Tensor | None = None,
    rounds: int = 4,
) -> Quantized:
    """Quantize the target, which has at least as many blocks as `method` has centroids.

    `importance` is how much an error in each row's output costs. Each of `rounds` is a sweep and a
    refit of the codebook; 0 is a sweep alone. The results are rounded to storage precision.
    """
    block = method.block
    norms = objective.target.double().square().mean(1).sqrt().float()
    blocks = _blocks(objective.target / norms.clamp_min(1e-30)[:, None], block)
    row_weights = (norms / norms.max().clamp_min(1e-30)).square()
    if importance is not None:
        row_weights = row_weights * (importance / importance.max().clamp_min(1e-30))
    row_weights = (row_weights / row_weights.mean().clamp_min(1e-30)).clamp_min(1e-4)

    segments = [Segment(hessian, objective.damping, block) for hessian in objective.hessians]
    hessians = [segment.hessian for segment in segments]
    order = torch.arange(blocks.shape[1], device=blocks.device)
    block_metrics = torch.eye(block, device=blocks.device).expand(len(order), -1, -1)
    if segments:
        stride = len(segments[0].order)
        order = torch.cat([segment.order + i * stride for i, segment in enumerate(segments)])
        block_metrics = torch.cat([segment.block_metrics for segment in segments])
        blocks = blocks[:, order]
    weights = (row_weights[:, None] * block_metrics.diagonal(dim1=1, dim2=2).sum(1)).flatten()
    target = blocks.flatten(1)
    codebook = kmeans(
        blocks.flatten(0, 1), weights, block_metrics.mean(0), method.centroids, generator
    )

    indices = sweep_blocks(target, codebook, segments) if segments else ops.assign(blocks, codebook)
    for refits in range(rounds if segments else 0):
        if refits:
            indices = sweep_blocks(target, codebook, segments)
        codebook = _refit(codebook, indices, target, hessians, row_weights)

    codebook = codebook.to(CODEBOOK_DTYPE).float()
    rows = F.embedding(indices, codebook).flatten(1)
    weighted = times(rows, hessians)
    gains = (weighted * target).sum(1) / (weighted * rows).sum(1).clamp_min(1e-30)
    return Quantized(indices[:, order.argsort()], codebook, (norms * gains).to(SCALE_DTYPE).float())
