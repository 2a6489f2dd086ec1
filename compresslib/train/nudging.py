"""Finds how to train a model of codebooks, which was made from its teacher and needs only a nudge.

No one setting suits them all: the best rates of a perceptron and of a MobileNet lie a hundred
times apart, and BatchNorm's statistics may be the largest error or exactly right.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from statistics import median_low
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..nn.binary import BinaryLayer
from ..nn.codebook import CodebookLayer
from .batches import evaluating, modes_kept, samples_in
from .feed import Feed
from .judge import Judge
from .optimizers import adam
from .randomness import randomness_kept
from .settings import Settings
from .statistics import (
    SavedStatistics,
    batch_statistics,
    has_norms,
    pool_norms,
    set_mode,
    settle_norms,
)
from .world import World

# Rates are powers of two, as shares of each tensor's size.
_LOWEST, _FIRST, _HIGHEST = -20, -10, -5
_WARM_UP_STEPS = 5


def is_near_its_teacher(student: nn.Module) -> bool:
    kinds = {type(module) for module in student.modules()}
    has_binary = any(issubclass(kind, BinaryLayer) for kind in kinds)
    return not has_binary and any(issubclass(kind, CodebookLayer) for kind in kinds)


def renew_norms(
    student: nn.Module, run: Callable[[Any], Any], feed: Feed, judge: Judge, world: World
) -> None:
    """Measure BatchNorm's statistics again, if that helps. Clustering without data spoils them."""
    if not (has_norms(student) and judge.measure(by_batch=True)[0] < judge.first_marks[0]):
        return
    before = SavedStatistics(student)
    with modes_kept(student):
        batches = feed if feed.repeats else feed.first
        settle_norms(student.train(), (batch for batch in batches if samples_in(batch) > 1), run)
        pool_norms(student, world)
    if feed.repeats:
        feed.end_pass()
    if not judge.measure()[0] < judge.first_marks[0]:
        before.restore()


def _size(parameter: Tensor) -> float:
    least = 1e-2 if parameter.dim() < 2 else 1e-6  # a bias may well be zero
    return max(float(parameter.detach().square().mean()) ** 0.5, least)


def _best_power(student: nn.Module, loss: Callable[[Any], Tensor], batches: list[Any]) -> int:
    """Adam's first step on the first batch, at the length that does most for all of them."""
    trained: list[Tensor] = [p for p in student.parameters() if p.requires_grad]
    with torch.enable_grad():
        slopes = torch.autograd.grad(loss(batches[0]), trained, materialize_grads=True)
    starts = [parameter.detach().clone() for parameter in trained]
    moves = [slope.to_dense().sign() * _size(p) for p, slope in zip(trained, slopes, strict=True)]

    @cache
    def after(power: int) -> float:
        for parameter, start, move in zip(trained, starts, moves, strict=True):
            parameter.copy_(start - 2.0**power * move)
        total = sum(float(loss(batch)) for batch in batches)
        return total if math.isfinite(total) else math.inf

    with torch.no_grad():
        try:
            power = _FIRST
            while power < _HIGHEST and after(power + 1) < after(power):
                power += 1
            # Not `<`: a step that is far too long leaves the loss on a plateau.
            while _LOWEST < power <= _FIRST and after(power - 1) <= after(power):
                power -= 1
            return power
        finally:
            torch._foreach_copy_(trained, starts)


def nudging_adam(
    student: nn.Module,
    loss: Callable[[Any], Tensor],
    batches: list[Any],
    settings: Settings,
    world: World,
) -> Optimizer:
    """Each tensor's rate is the same share of its size, which a line search on `batches` finds."""
    power, precision = None, settings.autocast
    with (
        evaluating(student),
        randomness_kept(None, world.device),
        torch.autocast(world.device.type, precision, bool(precision), cache_enabled=False),
    ):
        set_mode(student, False)
        with batch_statistics(student) if settings.train_mode else nullcontext():
            if batches:
                others = [batch for batch in batches[1:] if samples_in(batch) > 1]
                power = _best_power(student, loss, batches[:1] + others)
    powers = [found for found in world.gather(power) if found is not None]
    settings.warm_up = _WARM_UP_STEPS
    return adam(student, 2.0 ** median_low(powers), settings.weight_decay, _size)
