"""Looks inside a DataLoader, and makes copies of one that read only some of its samples."""

import copy
from collections.abc import Iterable, Iterator, Set, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

_DEEPEST = 8


def length_of(batches: Any) -> int | None:
    if isinstance(batches, Sized):
        with suppress(TypeError):  # a DataLoader has the method even if its data set does not
            return len(batches)
    return None


def index_source(batches: Any) -> Any:
    """What gives a loader the indices of each batch; None for anything but such a loader."""
    if not isinstance(batches, DataLoader) or isinstance(batches.dataset, IterableDataset):
        return None
    return batches.sampler if batches.batch_sampler is None else batches.batch_sampler


def samplers_of(batches: Any) -> list[Any]:
    """The loader itself, and the samplers that it nests."""
    chain, inner = [batches], index_source(batches)
    while inner is not None and len(chain) < _DEEPEST:
        chain.append(inner)
        inner = getattr(inner, "sampler", None)
    return chain


def with_indices(loader: Any, source: Iterable[Any]) -> Any:
    twin = copy.copy(loader)
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(twin).update({slot: source, "_iterator": None})  # a loader forbids assigning these
    return twin


def indices_in(item: Any) -> list[Any]:
    """Those of one batch, as values that can be looked up."""
    if type(item) is int:
        return [item]
    item = item.tolist() if hasattr(item, "tolist") else item
    found = item if isinstance(item, list) else [item]
    return [index.item() if isinstance(index, Tensor) else index for index in found]


@dataclass
class Strided:
    """Every `step`th item of an iterable."""

    sampler: Iterable[Any]
    start: int
    step: int

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self.start, None, self.step)


@dataclass
class Without:
    """The batches of indices of `sampler`, less some indices."""

    sampler: Any
    left_out: Set[Any]
    length: int  # in batches

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        source, out = self.sampler, self.left_out
        if type(source) is not BatchSampler:
            for item in source:
                if (given := indices_in(item)) and out.isdisjoint(given):
                    yield item
                elif kept := [index for index in given if index not in out]:
                    yield kept
            return
        indices = (index for batch in source for index in indices_in(batch) if index not in out)
        for place, batch in enumerate(BatchSampler(indices, source.batch_size, False)):
            if not (source.drop_last and place and len(batch) < source.batch_size):
                yield batch
