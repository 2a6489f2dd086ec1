"""The distillation loss, straight from logits."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._registry import NATIVE_DTYPES, check_floating, check_same_device, define

REDUCTIONS = ("mean", "sum", "none")
_STATISTICS_PER_ROW = 5  # Statistic, in csrc/api/kl.h


def distill_kl(
    student: Tensor,
    teacher: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    dim: int = -1,
    mask: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """T² KL(teacher ‖ student) between the softmaxes of two tensors of logits at temperature T.

    The classes lie along `dim`, and every other index is a position. `mask`, boolean or integer,
    has one entry per position, true for those that count. The others add nothing to the loss and
    get a zero gradient, whatever their logits. `reduction` is "mean" (over the positions that
    count, and zero if none does), "sum" or "none".

    The two dtypes may differ. The result is float32, or float64 if either input is.
    Under torch.compile, pass a temperature that changes as a tensor: each float compiles anew.
    """
    _check(student, teacher, dim, mask, reduction)
    if isinstance(temperature, Tensor):
        if temperature.requires_grad or temperature.numel() != 1:
            raise TypeError(
                "temperature must be one number that needs no gradient, not a tensor of shape "
                f"{tuple(temperature.shape)} with requires_grad={temperature.requires_grad}"
            )
        if torch.compiler.is_compiling() or not temperature.is_cpu:
            # Reading its value would break the graph or wait for the device.
            scale = temperature.where(temperature > 0, math.nan).reshape(()).float()
            student, teacher = (
                logits.to(torch.promote_types(logits.dtype, torch.float32)) / scale
                for logits in (student, teacher)
            )
            return distill_kl(student, teacher, dim=dim, mask=mask, reduction=reduction) * scale**2
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}")
    dim %= student.ndim
    if mask is not None:
        mask = mask.bool().contiguous()
    if dim < student.ndim - 1 and student.stride(dim) == 1:
        # Channels-last, say: this view of it needs no copy.
        student, teacher, dim = student.movedim(dim, -1), teacher.movedim(dim, -1), student.ndim - 1
    arguments = (student, teacher, mask, float(temperature), dim, reduction)
    if student.dtype not in NATIVE_DTYPES or teacher.dtype not in NATIVE_DTYPES:
        return reference(*arguments)
    if torch.compiler.is_compiling():
        return _forward(*arguments)[0]
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return reference(*arguments)
    return EagerKL.apply(*arguments)


def _check(student: Tensor, teacher: Tensor, dim: int, mask: Tensor | None, reduction: str) -> None:
    shape = tuple(student.shape)
    if shape != teacher.shape:
        raise ValueError(f"student has shape {shape}, but teacher has shape {tuple(teacher.shape)}")
    check_floating(student=student, teacher=teacher)
    check_same_device(student=student, teacher=teacher, mask=mask)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim {dim} is out of range for logits of shape {shape}")
    if shape[dim] == 0:
        raise ValueError(f"logits of shape {shape} have no classes along dim {dim}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, not {reduction!r}")
    if mask is None:
        return
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(f"mask must be a boolean or integer tensor, not {mask.dtype}")
    if mask.shape != (positions := _positions(student, dim)):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but logits of shape {shape} with dim={dim} "
            f"have positions of shape {positions}"
        )


def _positions(logits: Tensor, dim: int) -> tuple[int, ...]:
    shape = list(logits.shape)
    del shape[dim]
    return tuple(shape)


def _distributions(
    student: Tensor, teacher: Tensor, mask: Tensor | None, temperature: float, dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The teacher's probabilities p; and q - p and log(q / p), for the student's q."""
    dtype = torch.float64 if torch.float64 in (student.dtype, teacher.dtype) else torch.float32

    def log_softmax(logits: Tensor) -> Tensor:
        logits = logits.to(dtype)
        if mask is not None:
            logits = logits.where(mask.unsqueeze(dim), 0)
        return ((logits - logits.detach().amax(dim, keepdim=True)) / temperature).log_softmax(dim)

    log_q, log_p = log_softmax(student), log_softmax(teacher)
    p, possible = log_p.exp(), ~log_p.isneginf()
    ratio = (log_q - log_p).where(possible, 0)
    near = (ratio.abs() < 1) & possible
    return p, torch.where(near, p * ratio.where(near, 0).expm1(), log_q.exp() - p), ratio


def _divisor(student: Tensor, mask: Tensor | None, dim: int, reduction: str) -> Tensor | int:
    if reduction != "mean":
        return 1
    return max(math.prod(_positions(student, dim)), 1) if mask is None else mask.sum().clamp(min=1)


def reference(
    student: Tensor,
    teacher: Tensor,
    mask: Tensor | None,
    temperature: float,
    dim: int,
    reduction: str,
) -> Tensor:
    """The loss in plain PyTorch, for any device and dtype, differentiable any number of times."""
    p, surplus, ratio = _distributions(student, teacher, mask, temperature, dim)
    # The surpluses add up to zero, but with them no term is negative and nothing cancels.
    terms = surplus - p * ratio
    # A class that only the student rules out costs infinitely much, even if p underflows.
    losses = terms.masked_fill(ratio.isneginf() & (p == 0), math.inf).sum(dim) * temperature**2
    return losses if reduction == "none" else losses.sum() / _divisor(student, mask, dim, reduction)


def _new_statistics(student: Tensor, dim: int) -> Tensor:
    size = _STATISTICS_PER_ROW * math.prod(_positions(student, dim)) + 1
    return student.new_zeros(size, dtype=torch.float32)


def _forward_reference(student: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return reference(student, *arguments).contiguous(), _new_statistics(student, arguments[3])


def _forward_fake(
    student: Tensor,
    teacher: Tensor,
    mask: Tensor | None,
    temperature: float,
    dim: int,
    reduction: str,
) -> tuple[Tensor, Tensor]:
    shape = _positions(student, dim) if reduction == "none" else ()
    return student.new_empty(shape, dtype=torch.float32), _new_statistics(student, dim)


def _backward_reference(
    upstream: Tensor, statistics: Tensor, student: Tensor, teacher: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    mask, temperature, dim, reduction, *wanted = rest
    p, surplus, ratio = _distributions(student, teacher, mask, temperature, dim)
    slopes = surplus, p * ((p * ratio).sum(dim, keepdim=True) - ratio)
    scale = upstream * temperature / _divisor(student, mask, dim, reduction)
    if reduction == "none":
        scale = scale.unsqueeze(dim)
    return tuple(
        (slope * scale).to(logits.dtype).contiguous() if needed else logits.new_empty(0)
        for logits, slope, needed in zip((student, teacher), slopes, wanted, strict=True)
    )


def _backward_fake(
    upstream: Tensor, statistics: Tensor, student: Tensor, teacher: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    return tuple(
        logits.new_empty(logits.shape if wanted else 0)
        for logits, wanted in zip((student, teacher), rest[-2:], strict=True)
    )


_ARGUMENTS = (
    "Tensor student, Tensor teacher, Tensor? mask, float temperature, int dim, str reduction"
)
_forward = define(
    f"distill_kl({_ARGUMENTS}) -> (Tensor loss, Tensor statistics)",
    _forward_reference,
    _forward_fake,
)
_backward = define(
    f"distill_kl_backward(Tensor upstream, Tensor statistics, {_ARGUMENTS}, "
    "bool for_student, bool for_teacher) -> (Tensor, Tensor)",
    _backward_reference,
    _backward_fake,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:3])
    ctx.settings = inputs[3:]


def _gradients(ctx: Any, upstream: Tensor, _: Tensor | None = None) -> tuple[Tensor | None, ...]:
    for_student, for_teacher = ctx.needs_input_grad[:2]
    # Under create_graph the gradient must be differentiable in turn.
    backward = _backward_reference if torch.is_grad_enabled() else _backward
    student, teacher = backward(
        upstream.contiguous(), *ctx.saved_tensors, *ctx.settings, for_student, for_teacher
    )
    return student if for_student else None, teacher if for_teacher else None, *[None] * 4


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    _save(ctx, inputs, output)


torch.library.register_autograd(_forward, _gradients, setup_context=_set_up)


class EagerKL(torch.autograd.Function):
    """The same derivative without the wrappers, which take as long as a small problem."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    backward = staticmethod(_gradients)


def self_check(device: torch.device) -> None:
    """Compare the kernels with the reference on short, long and strided rows of each dtype."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(37, 10), (19, 1001), (2, 40_003), (3, 21, 50)]
    for shape, dtype in itertools.product(shapes, NATIVE_DTYPES):
        logits = 3 * torch.randn(2, *shape, generator=generator)
        logits = logits.to(device, dtype).requires_grad_()
        results = []
        for loss in (
            distill_kl(logits[0], logits[1], 2.0, dim=1),
            reference(logits[0], logits[1], None, 2.0, 1, "mean"),
        ):
            results.append((loss, *torch.autograd.grad(loss, logits)))
        losses, gradients = zip(*results, strict=True)
        torch.testing.assert_close(*losses, rtol=3e-4, atol=0)
        torch.testing.assert_close(*gradients, rtol=3e-4 + torch.finfo(dtype).eps, atol=1e-6)
