"""Signs and row scales for a trained weight, with error feedback where there are statistics."""

import torch
from torch import Tensor

from .objective import Objective
from .pq import Quantized, Segment, sweep_blocks
from .products import times

_ROUNDS = 2


def quantize_signs(objective: Objective) -> Quantized:
    """The result's codebook is (+1, -1)."""
    target = objective.target
    codebook = target.new_tensor([[1.0], [-1.0]])
    indices, scales = (target < 0).long(), target.abs().mean(1)
    if not objective.hessians:
        return Quantized(indices, codebook, scales)

    segments = [Segment(hessian, objective.damping, 1) for hessian in objective.hessians]
    hessians, stride = [segment.hessian for segment in segments], len(segments[0].order)
    order = torch.cat([segment.order + i * stride for i, segment in enumerate(segments)])
    target, indices = target[:, order] / scales.clamp_min(1e-30)[:, None], indices[:, order]

    def fitted(indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's least-squares gain, and the loss that it removes."""
        signs = 1 - 2 * indices.to(target.dtype)
        weighted = times(signs, hessians)
        match = (weighted * target).sum(1)
        gains = match / (weighted * signs).sum(1).clamp_min(1e-30)
        return gains, gains * match

    gains, merits = fitted(indices)
    for _ in range(_ROUNDS):
        tried = sweep_blocks(target / gains.clamp_min(0.1)[:, None], codebook, segments)
        tried_gains, tried_merits = fitted(tried)
        # Two levels cannot always absorb the errors that are fed forward.
        better = tried_merits > merits
        indices = torch.where(better[:, None], tried, indices)
        gains, merits = torch.where(better, tried_gains, gains), merits.maximum(tried_merits)
    return Quantized(indices[:, order.argsort()], codebook, scales * gains)
