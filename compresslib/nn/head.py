"""A linear head and the loss on its logits as one step, a few rows at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ..ops._registry import autocast_dtype

RowLoss = Callable[[Tensor, slice], Tensor]  # the summed loss of the logits of some rows

# A chunk reads the whole weight, so it needs enough rows to pay for that.
_CHUNK_LOGITS = 1 << 24
_ROW_MULTIPLE = 128


def in_working_precision(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """The three as autocast would have them, cast once and not for each chunk."""
    dtype = autocast_dtype(hidden)
    return [t if t is None or dtype is None else t.to(dtype) for t in (hidden, weight, bias)]


def _chunks(rows: int, classes: int) -> list[slice]:
    step = max(1, _CHUNK_LOGITS // (classes * _ROW_MULTIPLE)) * _ROW_MULTIPLE
    return [slice(start, start + step) for start in range(0, rows, step)]


class _ChunkedLoss(torch.autograd.Function):
    """The gradients are found while each chunk's logits exist, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, loss: RowLoss, wanted: list[bool], hidden: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        total = hidden.new_zeros((), dtype=wide)
        to_hidden = torch.empty_like(hidden) if wanted[0] else None
        to_weight = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
        to_bias = torch.zeros_like(bias, dtype=wide) if wanted[2] else None
        for rows in _chunks(len(hidden), len(weight)):
            logits = F.linear(hidden[rows], weight, bias).requires_grad_(any(wanted))
            with torch.enable_grad():
                part = loss(logits, rows)
            total += part.detach()
            if not any(wanted):
                continue
            (slopes,) = torch.autograd.grad(part, logits)
            del logits, part
            if to_hidden is not None:
                torch.mm(slopes, weight, out=to_hidden[rows])
            if to_weight is not None and slopes.dtype == wide:
                to_weight.addmm_(slopes.T, hidden[rows])
            elif to_weight is not None:
                to_weight += slopes.T @ hidden[rows]
            if to_bias is not None:
                to_bias += slopes.sum(0, dtype=wide)
            del slopes
        ctx.save_for_backward(to_hidden, to_weight, to_bias)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if g is None else g * upstream for g in ctx.saved_tensors)


def chunked_loss(loss: RowLoss, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`loss(F.linear(hidden, weight, bias), slice(None))`, without all the logits at once."""
    tensors = in_working_precision(hidden, weight, bias)
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors]
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(loss, wanted, *tensors)
