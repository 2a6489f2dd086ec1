"""The state of every source of random numbers that a run can see."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .loaders import samplers_of

type State = dict[str, Any]


def _generators(batches: Any) -> list[torch.Generator]:
    own = (getattr(part, "generator", None) for part in samplers_of(batches))
    return [torch.default_generator, *(each for each in own if isinstance(each, torch.Generator))]


def seeds_of(batches: Any) -> list[int]:
    return [generator.initial_seed() for generator in _generators(batches)[1:]]


def epoch_counters(batches: Any) -> list[Any]:
    """Samplers such as DistributedSampler, which repeat one order until told of a new epoch."""
    parts = *samplers_of(batches), getattr(batches, "dataset", None)
    return [p for p in parts if hasattr(p, "set_epoch") and type(getattr(p, "epoch", None)) is int]


def random_state(batches: Any, device: torch.device | None = None) -> State:
    version, words, spare = random.getstate()
    numpy: Any = np.random.get_state()
    state = {
        "python": (version, torch.from_numpy(np.array(words)), spare),
        "numpy": (numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]),
        "torch": [each.get_state() for each in _generators(batches)],
        "epochs": [counter.epoch for counter in epoch_counters(batches)],
    }
    if device and device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: State, batches: Any, device: torch.device | None = None) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy(), *rest))
    for generator, value in zip(_generators(batches), state["torch"], strict=False):
        generator.set_state(value)
    for counter, epoch in zip(epoch_counters(batches), state["epochs"], strict=False):
        counter.set_epoch(epoch)
    if device and "device" in state:
        torch.get_device_module(device).set_rng_state(state["device"], device)


@contextmanager
def randomness_kept(batches: Any, device: torch.device | None = None) -> Iterator[None]:
    state = random_state(batches, device)
    try:
        yield
    finally:
        set_random_state(state, batches, device)
