"""Calibration data, made ready for one model: a subset that fits, in batches that fit."""

import random
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from ..nn.swap import copy_with
from ..train.batches import (
    Forward,
    default_forward,
    is_splittable,
    main_outputs,
    map_tensors,
    rows_of,
    samples_in,
)
from ..train.identity import digest
from ..train.workdir import Workdir
from .batches import gather, size_of, split
from .survey import Survey

DEFAULT_MEMORY = "3GiB"
INPUT_SHARE = 1 / 3  # of the memory holds the data; paused passes get the rest
_PASS_SHARE = 1 / 8  # of the memory is the most that one batch may allocate
_SURVEYED_BATCHES = 4


class Calibration:
    """Holds the data and `dense`, a private copy of the model that runs it.

    Processes that were given the same data each keep a share. Otherwise each keeps its own.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: list[str],
        batches: Iterable[Any],
        forward: Forward | None,
        memory: int,
        seed: int,
        workdir: Workdir,
    ) -> None:
        self.seed, self.memory, self.world = seed, memory, workdir.world
        self._forward, world = forward or default_forward, workdir.world
        whole, offered = gather(batches, forward is not None, int(memory * INPUT_SHARE), seed)
        self.pass_memory = max(memory - sum(map(size_of, whole)), memory // 2)
        signs = world.gather((offered, digest(whole) if workdir.kept or world.size > 1 else ""))
        shared = len(set(signs)) == 1
        self.offered = offered if shared else sum(count for count, _ in signs)
        if not self.offered:
            raise ValueError(
                "the calibration data is empty; pass None to cluster on the weights alone"
            )
        workdir.claim("calibration", {"the data's fingerprint": digest(signs)})

        self.dense = copy_with(model, {}).eval().requires_grad_(False)
        self.batches: list[Any] = []
        self.survey, self._size = Survey(), 0.0
        if whole:
            self._look_at(whole, layers)
        workdir.claim("output", {"the size of the first outputs": sum(world.gather(self._size))})
        if shared:
            self.batches = self.batches[world.rank :: world.size]
        surveys, self.survey = world.gather(self.survey), Survey()
        for survey in surveys:
            self.survey.merge(survey)
        self.samples = self.count(self.batches)

    def count(self, batches: Iterable[Any]) -> int:
        """The samples in all processes' batches."""
        return sum(self.world.gather(sum(map(samples_in, batches))))

    def _look_at(self, whole: list[Any], layers: list[str]) -> None:
        self.batches = self._split(whole, layers, self.memory * _PASS_SHARE)
        random.Random(self.seed).shuffle(self.batches)
        self._prefer_channels_last()
        for batch in max(self.batches, key=size_of), *self.batches[: _SURVEYED_BATCHES - 1]:
            output = self.survey.watch(self.dense, layers, self._forward, batch)
            if any(tensor.isnan().any() for tensor in main_outputs(output)):
                raise ValueError("the model's output on the calibration data holds a NaN")
            self._size += sum(
                float(t.float().nan_to_num(0, 0, 0).norm()) for t in main_outputs(output)
            )

    def _split(self, batches: list[Any], layers: list[str], most_bytes: float) -> list[Any]:
        probe, first = Survey(), batches[0]
        try:
            probe.watch(
                self.dense,
                layers,
                self._forward,
                rows_of(first, 0, 2) if is_splittable(first) else first,
            )
        except Exception:
            return batches  # the first dimension is not the batch's; a real fault will recur
        # Trials need two separate samples in each process.
        half = -(-sum(map(samples_in, batches)) // (2 * self.world.size))
        parts = []
        for batch in batches:
            fitting = samples_in(batch) * most_bytes / max(1, probe.allocated * size_of(batch))
            parts += split(batch, max(1, min(int(fitting), max(half, 2))))
        return parts

    def _prefer_channels_last(self) -> None:
        """Convolutions run much faster so, but a model that calls `view` on them cannot."""
        weights = [m.weight for m in self.dense.modules() if type(m) is nn.Conv2d]
        if not weights:
            return
        replacements: dict[Any, Any] = {p: p for p in self.dense.parameters()}
        for weight in weights:
            replacements[weight] = nn.Parameter(weight.to(memory_format=torch.channels_last), False)
        with suppress(Exception):
            faster = copy_with(self.dense, replacements)
            self._forward(faster, map_tensors(torch.clone, max(self.batches, key=samples_in)))
            self.dense = faster

    def run(self, model: nn.Module, batch: Any) -> Any:
        if self.survey.changes_inputs:
            batch = map_tensors(torch.clone, batch)
        return self._forward(model, batch)

    def two_samples(self, size: int) -> tuple[list[Any], list[Any]]:
        """Two sets of batches of about `size` samples each, apart unless there is one batch."""
        if not (totals := list(accumulate(map(samples_in, self.batches)))):
            return [], []
        size = -(-size // self.world.size)
        middle = max(1, min(bisect_left(totals, min(size, totals[-1] / 2)) + 1, len(totals) - 1))
        end = bisect_left(totals, totals[middle - 1] + size) + 1
        return self.batches[:middle], self.batches[middle:end] or self.batches
