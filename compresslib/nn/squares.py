"""The squared difference of logits, in one autograd node with their KL."""

from typing import Any

import torch
from torch import Tensor

from ..ops._direct import is_transformed
from ..ops._registry import NATIVE_DTYPES
from ..ops.kl import EagerKL

_RULED_OUT = -9000
# (a, b, least) gives `a.where(b > least, 0)` in one operation.
_where_above = torch.ops.aten.threshold_backward.default


def differences(student: Tensor, teacher: Tensor, mask: Tensor | None) -> Tensor:
    """Zero outside the mask, and where the teacher rules a class out by -inf or the like."""
    wide = student.float() if student.element_size() < 4 else student
    gaps: Tensor = _where_above(wide - teacher, teacher, _RULED_OUT)
    return gaps if mask is None else gaps.where(mask[..., None], 0)


class KLAndSquares(torch.autograd.Function):
    """Both means, for classes that lie last. Separate nodes would show in a small model's step."""

    @staticmethod
    def takes(student: Tensor, teacher: Tensor, temperature: Any) -> bool:
        """`distill_kl` deals with all else, or says what is wrong."""
        if torch.compiler.is_compiling() or is_transformed() or isinstance(temperature, Tensor):
            return False
        native = student.dtype in NATIVE_DTYPES and teacher.dtype in NATIVE_DTYPES
        return native and student.device == teacher.device and student.numel() > 0

    @staticmethod
    def forward(
        ctx: Any, student: Tensor, teacher: Tensor, mask: Any, temperature: float, weight: float
    ) -> Tensor:
        loss = EagerKL.forward(ctx, student, teacher, mask, temperature, student.ndim - 1, "mean")
        ctx.gaps, ctx.weight = differences(student, teacher, mask), weight / student.numel()
        squares = (flat := ctx.gaps.reshape(-1)).dot(flat)
        ctx.stretch = None if mask is None else mask.numel() / mask.sum().clamp(min=1)
        return loss.add_(squares if mask is None else squares * ctx.stretch, alpha=ctx.weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        slopes: Any = EagerKL.backward(ctx, upstream)[0]
        # Under create_graph they must depend on the student.
        gaps = differences(*ctx.saved_tensors[1:]) if torch.is_grad_enabled() else ctx.gaps
        factor = upstream if ctx.stretch is None else upstream * ctx.stretch
        return slopes.addcmul_(gaps, factor, value=2 * ctx.weight), None, None, None, None
