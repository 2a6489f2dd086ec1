"""Judges a model on held-out batches, and holds on to its best weights."""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .batches import copy_of, evaluating, numbers, samples_in
from .identity import digest
from .randomness import randomness_kept
from .settings import History
from .statistics import batch_statistics
from .student import narrow_dtype
from .world import World


class Keeper:
    """`marks` gives a batch's loss, and then any others that must not end worse than they began."""

    def __init__(
        self,
        model: nn.Module,
        marks: Callable[[Any], list[Tensor]],
        batches: list[Any],
        world: World,
    ) -> None:
        self._model, self._marks, self._world = model, marks, world
        self._precision = narrow_dtype(model)  # which it does not have while it trains
        shared = world.size > 1 and world.agrees_on(digest(batches))
        self.batches = batches[world.rank :: world.size] if shared else batches
        self._first_marks, self._first = self.measure(), copy.deepcopy(model.state_dict())
        self.first_loss = self._first_marks[0]
        self.best: dict[str, Tensor] | None = None  # None while it is the first

    @torch.no_grad()
    def measure(self, by_batch: bool = False) -> list[float]:
        """In eval mode; `by_batch`, with each batch's own statistics in BatchNorm."""
        found, device = [(1, (math.inf,))], self._world.device
        with evaluating(self._model), randomness_kept(None, device), ExitStack() as how:
            how.enter_context(torch.autocast(device.type, self._precision, bool(self._precision)))
            if by_batch:
                how.enter_context(batch_statistics(self._model))
                how.enter_context(suppress(ValueError))  # one value has no variance
            each = [self._marks(batch) for batch in self.batches]
            columns = map(numbers, zip(*each, strict=False))
            found = list(
                zip(map(samples_in, self.batches), zip(*columns, strict=True), strict=True)
            )
        if not (found := list(chain(*self._world.gather(found)))):
            raise ValueError("there are no batches to judge the student on")
        total = max(1, sum(size for size, _ in found))
        weighted = ([size * mark / total for mark in marks] for size, marks in found)
        return list(map(sum, zip(*weighted, strict=False)))

    def is_no_worse(self, marks: list[float]) -> bool:
        return all(now <= first for now, first in zip(marks, self._first_marks, strict=True))

    def judge(self, history: History) -> None:
        losses = history.held_out_losses = history.held_out_losses or [self.first_loss]
        losses.append((marks := self.measure())[0])
        history.kept_epoch = history.kept_epoch or 0
        if losses[-1] < losses[history.kept_epoch] and self.is_no_worse(marks):
            history.kept_epoch, self.best = len(losses) - 1, copy_of(self._model.state_dict())

    def restore(self) -> None:
        self._model.load_state_dict(self.best or self._first)
