"""Calibration data, made ready for one model: a subset that fits, in batches that fit."""

import random
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..nn.swap import copy_with
from .batches import (
    Forward,
    default_forward,
    gather,
    main_outputs,
    map_tensors,
    samples_in,
    size_of,
    split,
)
from .survey import Survey

DEFAULT_MEMORY = 3 << 30
INPUT_SHARE = 1 / 3  # of the memory holds the data; paused passes get the rest
_PASS_SHARE = 1 / 8  # of the memory is the most that one batch may allocate
_SURVEYED_BATCHES = 4


class Calibration:
    """Holds the data and `dense`, a private copy of the model that runs it."""

    def __init__(
        self,
        model: nn.Module,
        layers: list[str],
        batches: Iterable[Any],
        forward: Forward | None,
        memory: int,
        seed: int,
    ) -> None:
        self.seed = seed
        self._forward = forward or default_forward
        whole, self.offered = gather(batches, forward is not None, int(memory * INPUT_SHARE), seed)
        self.pass_memory = max(memory - sum(map(size_of, whole)), memory // 2)

        shared = {
            p: nn.Parameter(p.detach(), False) for p in model.parameters() if not p.is_inference()
        }
        self.dense = copy_with(model, shared).eval().requires_grad_(False)
        self.batches = self._split(whole, layers, memory * _PASS_SHARE)
        random.Random(seed).shuffle(self.batches)
        self._prefer_channels_last()

        self.survey = Survey()
        for batch in max(self.batches, key=size_of), *self.batches[: _SURVEYED_BATCHES - 1]:
            output = self.survey.watch(self.dense, layers, self._forward, batch)
            if any(tensor.isnan().any() for tensor in main_outputs(output)):
                raise ValueError("the model's output on the calibration data holds a NaN")

    def _split(self, batches: list[Any], layers: list[str], most_bytes: float) -> list[Any]:
        probe = Survey()
        try:
            probe.watch(self.dense, layers, self._forward, split(batches[0], 2)[0])
        except Exception:
            return batches  # the first dimension is not the batch's; a real fault will recur
        return [
            part
            for batch in batches
            for part in split(
                batch,
                max(
                    1,
                    int(samples_in(batch) * most_bytes / max(1, probe.allocated * size_of(batch))),
                ),
            )
        ]

    def _prefer_channels_last(self) -> None:
        """Convolutions run much faster so, but a model that calls `view` on them cannot."""
        convolutions = [m for m in self.dense.modules() if type(m) is nn.Conv2d]
        if convolutions:
            with suppress(Exception):
                faster = copy_with(
                    self.dense,
                    {p: p for p in self.dense.parameters()}
                    | {
                        m.weight: nn.Parameter(
                            m.weight.to(memory_format=torch.channels_last), False
                        )
                        for m in convolutions
                    },
                )
                self._forward(faster, map_tensors(torch.clone, max(self.batches, key=samples_in)))
                self.dense = faster

    def run(self, model: nn.Module, batch: Any) -> Any:
        if self.survey.changes_inputs:
            batch = map_tensors(torch.clone, batch)
        return self._forward(model, batch)

    def take(self, samples: int, from_end: bool = False) -> list[Any]:
        """The fewest batches from one end that hold `samples`, or all of them."""
        taken = []
        for batch in reversed(self.batches) if from_end else self.batches:
            if samples <= 0:
                break
            taken.append(batch)
            samples -= samples_in(batch)
        return taken
