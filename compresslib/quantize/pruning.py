"""Keeps pruned weights at zero, which is then entry 0 of a table of single weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .methods import PQ
from .products import times

# Zeros that are rarer than this are taken for chance, as where float16 underflows.
_STRAY_SHARE = 1e-3
_ROOMY_TABLE = 8  # has an entry near zero anyway, so even stray zeros are kept
_PANEL = 64


def _is_pruned(zeros: Tensor) -> bool:
    return int(zeros.count_nonzero()) >= _STRAY_SHARE * zeros.numel()


def zeros_to_keep(weight: Tensor, method: PQ) -> Tensor | None:
    """Where the weight must stay zero, if anywhere."""
    if method.block > 1 or not (zeros := weight == 0).any():
        return None
    return zeros if method.centroids >= _ROOMY_TABLE or _is_pruned(zeros) else None


def _row_losses(
    indices: Tensor, target: Tensor, table: Tensor, hessians: Sequence[Tensor]
) -> Tensor:
    errors = target - table[:, 0].take(indices)
    return (times(errors, hessians) * errors).sum(1)


def _descend(
    table: Tensor, indices: Tensor, target: Tensor, zeros: Tensor, hessian: Tensor
) -> Tensor:
    """One pass of coordinate descent over the columns, which never raises a row's loss."""
    levels, order = table[:, 0].sort()
    edges = (levels[:-1] + levels[1:]) / 2
    values, kept = table[:, 0].take(indices.T), ~zeros.T.contiguous()
    # Row j of `best` is where column j would go if the others stayed as they are.
    coupling = hessian / hessian.diagonal()[:, None]
    best = values + coupling @ (target.T - values)
    chosen = []
    for start in range(0, len(values), _PANEL):
        end = start + _PANEL
        for j in range(start, min(end, len(values))):
            chosen.append(order.take(torch.bucketize(best[j], edges)).mul_(kept[j]))
            values[j] -= table.take(chosen[j])  # from here on, the step that it took back
            best[j + 1 : end].addr_(coupling[j + 1 : end, j], values[j])
        best[end:].addmm_(coupling[end:, start:end], values[start:end])
    return torch.stack(chosen, 1)


def improve_around_zeros(
    starts: Sequence[Tensor],
    target: Tensor,
    zeros: Tensor,
    table: Tensor,
    hessians: Sequence[Tensor],
) -> Tensor:
    """Indices that are 0 at `zeros`, and in each row at least as good as any of `starts` made so.

    Error feedback counts on later weights to make up for earlier ones, which pruned ones cannot.
    """
    starts = [start.masked_fill(zeros, 0) for start in starts]
    if not hessians or not _is_pruned(zeros):
        return starts[0]
    best = torch.stack([_row_losses(start, target, table, hessians) for start in starts]).argmin(0)
    indices = starts[0]
    for place, start in enumerate(starts[1:], 1):
        indices = torch.where(best[:, None] == place, start, indices)
    widths = [len(hessian) for hessian in hessians]
    columns = [matrix.split(widths, 1) for matrix in (indices, target, zeros)]
    return torch.cat([_descend(table, *part) for part in zip(*columns, hessians, strict=True)], 1)
