"""Measures a model on some batches."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .batches import evaluating, numbers, samples_in
from .identity import digest
from .randomness import randomness_kept
from .statistics import batch_statistics
from .student import narrow_dtype
from .world import World


class Judge:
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

    @cached_property
    def first_marks(self) -> list[float]:
        """Those of the model as it is when they are first asked for."""
        return self.measure()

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
