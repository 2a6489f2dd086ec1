"""Sets some batches aside, and keeps the weights that do best on them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler

from .batches import copy_of, evaluating, is_splittable, rows_of, samples_in
from .identity import digest
from .loaders import Without, index_source, indices_in, length_of, with_indices
from .randomness import randomness_kept
from .settings import History
from .statistics import batch_statistics
from .world import World

# One part in ten is held out, up to about this much.
_PARTS, _MOST_SAMPLES, _MOST_BATCHES = 10, 1000, 32
Split = tuple[Iterable[Any], list[Any]]  # to train on, and held out


def _count(batches: int, samples_each: int) -> int:
    return max(1, min(batches // _PARTS, _MOST_BATCHES, -(-_MOST_SAMPLES // max(1, samples_each))))


def _spread(count: int, length: int) -> list[int]:
    """Evenly, since data may be sorted by class."""
    return [(2 * place + 1) * length // (2 * count) for place in range(count)]


def _from_list(batches: Sequence[Any], splittable: bool) -> Split:
    if len(batches) < _PARTS and splittable and all(map(is_splittable, batches)):
        cuts = [(batch, size := samples_in(batch), size - size // _PARTS) for batch in batches]
        if held := [rows_of(batch, cut, size) for batch, size, cut in cuts if cut < size]:
            return [rows_of(batch, 0, cut) for batch, _, cut in cuts], held
    if len(batches) < 2:  # too little to spare any
        return batches, list(batches)
    places = _spread(_count(len(batches), samples_in(batches[0])), len(batches))
    rest = [batch for place, batch in enumerate(batches) if place not in places]
    return rest, [batches[place] for place in places]


def _from_loader(loader: Any, world: World) -> Split:
    """By index, so that neither shuffling nor augmentation brings a held-out sample back."""
    source = index_source(loader)
    order = list(source)
    count = _count(len(order), len(indices_in(order[0]))) if len(order) > 1 else 0
    held = [order[place] for place in _spread(count, len(order))]
    if type(source) is BatchSampler:
        flat, size = list(chain.from_iterable(order)), source.batch_size
        samples = min(len(flat) // _PARTS or len(flat) > 1, max(1, count) * size)
        held = list(BatchSampler([flat[i] for i in _spread(samples, len(flat))], size, False))
        count = samples // size
    left_out = set(chain(*world.gather([index for item in held for index in indices_in(item)])))
    rest = with_indices(loader, Without(source, left_out, len(order) - count))
    return rest, list(map(copy_of, with_indices(loader, held or order)))


@dataclass
class _After:
    batches: Iterable[Any]
    start: int

    def __iter__(self) -> Iterator[Any]:
        return islice(self.batches, self.start, None)

    def __len__(self) -> int:
        return len(self.batches) - self.start  # type: ignore[arg-type]


def hold_out(batches: Iterable[Any], splittable: bool, world: World) -> Split:
    """`splittable` says that a batch's first dimension is known to count its samples."""
    length = length_of(batches)
    if isinstance(batches, list | tuple):
        return _from_list(batches, splittable)
    if index_source(batches) is not None and length is not None:
        return _from_loader(batches, world)
    opened = iter(batches)
    head = list(map(copy_of, islice(opened, _PARTS * 2 if length is None else 1)))
    if opened is batches and length is None and len(head) < _PARTS * 2:
        return _from_list(head, splittable)
    if (length := length or len(head)) < 2:
        return _from_list(head, splittable)
    count = _count(length, samples_in(head[0]))
    head += map(copy_of, islice(opened, max(0, count - len(head))))
    rest = chain(head[count:], opened) if opened is batches else _After(batches, count)
    return rest, head[:count]


class Keeper:
    """Judges a model on held-out batches, and holds on to its best weights."""

    def __init__(
        self, model: nn.Module, loss: Callable[[Any], Tensor], batches: list[Any], world: World
    ) -> None:
        self._model, self._loss, self._world = model, loss, world
        shared = world.size > 1 and world.agrees_on(digest(batches))
        self.batches = batches[world.rank :: world.size] if shared else batches
        self.first_loss = self.measure()
        self.best: dict[str, Tensor] | None = None  # None while it is the first

    @torch.no_grad()
    def measure(self, by_batch: bool = False) -> float:
        """In eval mode; `by_batch`, with each batch's own statistics in BatchNorm."""
        losses = [(1, math.inf)]
        with evaluating(self._model), randomness_kept(None, self._world.device), ExitStack() as how:
            if by_batch:
                how.enter_context(batch_statistics(self._model))
                how.enter_context(suppress(ValueError))  # one value has no variance
            losses = [(samples_in(batch), float(self._loss(batch))) for batch in self.batches]
        if not (losses := list(chain(*self._world.gather(losses)))):
            raise ValueError("there are no batches to judge the student on")
        return sum(size * loss for size, loss in losses) / max(1, sum(size for size, _ in losses))

    def judge(self, history: History) -> None:
        losses = history.held_out_losses = history.held_out_losses or [self.first_loss]
        losses.append(self.measure())
        history.kept_epoch = history.kept_epoch or 0
        if losses[-1] < losses[history.kept_epoch]:
            history.kept_epoch, self.best = len(losses) - 1, copy_of(self._model.state_dict())
