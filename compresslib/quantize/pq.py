"""Product quantization with error feedback: weight = scales[:, None] * codebook[indices]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from .. import ops
from .kmeans import kmeans
from .methods import CODEBOOK_DTYPE, PQ, SCALE_DTYPE
from .objective import Objective, cholesky
from .products import times
from .pruning import improve_around_zeros
from .scalar import scalar_kmeans, stretches

_CONJUGATE_STEPS = 3
_MOST_REGAIN = 1.05
_SPARE_BITS = 0.02  # of each code, so that a codebook that has to shrink seldom does so twice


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


def split_into_blocks(matrix: Tensor, block: int) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % block)).unflatten(1, (-1, block))


def diagonal_blocks(matrix: Tensor, block: int) -> Tensor:
    tiles = matrix.unflatten(0, (-1, block)).unflatten(2, (-1, block))
    return tiles.diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()


def quantize_exactly(weight: Tensor, method: PQ) -> Quantized | None:
    """The weight's own distinct blocks, if there are no more of them than centroids."""
    blocks = split_into_blocks(weight, method.block)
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
    if method.block == 1 and (zero := (codebook == 0).nonzero()).numel():  # it goes first
        codebook, indices = (
            codebook.roll(-int(zero[0, 0]), 0),
            (indices - zero[0, 0]) % len(codebook),
        )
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
        pivots = diagonal_blocks(upper, block)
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
    codebook: Tensor,
    indices: Tensor,
    target: Tensor,
    hessians: list[Tensor],
    row_weights: Tensor,
    keeps_first: bool,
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
    diagonal = torch.cat([diagonal_blocks(hessian, block) for hessian in hessians])
    curvature = (usage.view(count, blocks) @ diagonal.flatten(1)).view(count, block, block)
    curvature.diagonal(dim1=1, dim2=2).add_(1e-6 * curvature.amax())
    inverse = torch.linalg.inv_ex(curvature).inverse
    if keeps_first:
        inverse[0] = 0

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


class _Problem:
    """A target with rows of about unit size, and with its blocks in the order of the sweep."""

    def __init__(
        self, objective: Objective, method: PQ, importance: Tensor | None, zeros: Tensor | None
    ) -> None:
        block, device = method.block, objective.target.device
        kept = objective.target.shape[1] if zeros is None else (~zeros).sum(1).clamp_min(1)
        self.norms = (objective.target.double().square().sum(1) / kept).sqrt().float()
        blocks = split_into_blocks(objective.target / self.norms.clamp_min(1e-30)[:, None], block)
        weights = (self.norms / self.norms.max().clamp_min(1e-30)).square()
        if importance is not None:
            weights = weights * (importance / importance.max().clamp_min(1e-30))
        self.row_weights = (weights / weights.mean().clamp_min(1e-30)).clamp_min(1e-4)

        self.assumed = objective.assumed
        self.segments = [Segment(h, objective.damping, block) for h in objective.hessians]
        self.hessians = [segment.hessian for segment in self.segments]
        order = torch.arange(blocks.shape[1], device=device)
        self.block_metrics = torch.eye(block, device=device).expand(len(order), -1, -1)
        if self.segments:
            stride = len(self.segments[0].order)
            order = torch.cat([part.order + i * stride for i, part in enumerate(self.segments)])
            self.block_metrics = torch.cat([segment.block_metrics for segment in self.segments])
            blocks = blocks[:, order]
        self.blocks, self.target, self.inverse_order = blocks, blocks.flatten(1), order.argsort()
        self.zeros = None if zeros is None else zeros[:, order]

    def stretch_rows(self, table: Tensor) -> None:
        survivors = self.target if self.zeros is None else self.target.masked_fill(self.zeros, 0)
        factors = stretches(survivors, table)
        self.norms, self.row_weights = self.norms * factors, self.row_weights * factors.square()
        self.blocks = self.blocks / factors[:, None, None]
        self.target = self.blocks.flatten(1)

    def cluster(self, count: int, generator: Generator) -> Tensor:
        traces = self.block_metrics.diagonal(dim1=1, dim2=2).sum(1)
        points, weights = self.blocks.flatten(0, 1), (self.row_weights[:, None] * traces).flatten()
        if points.shape[1] > 1:
            return kmeans(points, weights, self.block_metrics.mean(0), count, generator)
        if self.zeros is not None:
            weights = weights.masked_fill(self.zeros.flatten(), 0)
        return scalar_kmeans(points[:, 0], weights, count, with_zero=self.zeros is not None)

    def _assign(self, codebook: Tensor, previous: Tensor | None) -> Tensor:
        if self.segments:
            indices = sweep_blocks(self.target, codebook, self.segments)
        else:
            indices = ops.assign(self.blocks, codebook)
        if self.zeros is None:
            return indices
        starts = indices, ops.assign(self.blocks, codebook) if previous is None else previous
        return improve_around_zeros(starts, self.target, self.zeros, codebook, self.hessians)

    def solve(self, codebook: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
        indices, pruned = self._assign(codebook, None), self.zeros is not None
        for refits in range(rounds if self.segments else 0):
            if refits:
                indices = self._assign(codebook, indices)
            codebook = _refit(
                codebook, indices, self.target, self.hessians, self.row_weights, pruned
            )
        return codebook, indices

    def scales(self, codebook: Tensor, indices: Tensor) -> Tensor:
        rows = F.embedding(indices, codebook).flatten(1)
        weighted = times(rows, self.hessians)
        match = (weighted * self.target).sum(1)
        gains = match / (weighted * rows).sum(1).clamp_min(1e-30)
        if self.assumed:
            # Least squares shrinks the signal a little, which compounds with depth.
            whole = (times(self.target, self.hessians) * self.target).sum(1)
            gains *= (whole / (gains * match).clamp_min(1e-30)).clamp(1, _MOST_REGAIN)
        return self.norms * gains


def quantize(
    objective: Objective,
    method: PQ,
    generator: Generator,
    importance: Tensor | None = None,
    rounds: int = 4,
    *,
    zeros: Tensor | None = None,
    excess_bits: Callable[[Tensor], float] | None = None,
) -> Quantized:
    """Quantize the target, which has at least as many blocks as `method` has centroids.

    The results are rounded to storage precision.

    Args:
        importance: How much an error in each row's output costs.
        rounds: Each is a sweep and a refit of the codebook; 0 is a sweep alone.
        zeros: With a block of 1, the weights that must be exactly zero.
        excess_bits: Given indices, by how much each is too costly to store. While that is above
            zero, fewer of the centroids are used.
    """
    problem = _Problem(objective, method, importance, zeros)
    codebook = problem.cluster(method.centroids, generator)
    if method.block == 1:
        problem.stretch_rows(codebook)
        codebook = problem.cluster(method.centroids, generator)

    codebook, indices = problem.solve(codebook, rounds)
    while excess_bits and len(codebook) > 1:
        if (excess := excess_bits(indices[:, problem.inverse_order])) <= 0:
            break
        fewer = max(1, int(len(codebook) * 2 ** -(excess + _SPARE_BITS)))
        codebook, indices = problem.solve(problem.cluster(fewer, generator), rounds)

    codebook = codebook.to(CODEBOOK_DTYPE).float()
    scales = problem.scales(codebook, indices).to(SCALE_DTYPE).float()
    unused = codebook[-1:].expand(method.centroids - len(codebook), -1)
    return Quantized(indices[:, problem.inverse_order], torch.cat([codebook, unused]), scales)
