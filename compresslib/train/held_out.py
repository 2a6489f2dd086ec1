"""Sets some batches aside, to judge a model on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from torch.utils.data import BatchSampler

from .batches import copy_of, is_splittable, rows_of, samples_in
from .identity import digest
from .loaders import Without, index_source, indices_in, length_of, with_indices
from .randomness import randomness_kept
from .world import World

# One part in ten is held out, up to about this much.
_PARTS, _MOST_SAMPLES, _MOST_BATCHES = 10, 1000, 32
type Split = tuple[Iterable[Any], list[Any]]  # to train on, and held out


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


def _choose_indices(source: Any) -> list[Any]:
    """Items like those that a loader's sampler gives."""
    order = list(source)
    count = _count(len(order), len(indices_in(order[0]))) if len(order) > 1 else 0
    if type(source) is not BatchSampler:
        return [order[place] for place in _spread(count, len(order))]
    # Among the distinct ones: a weighted sampler would give up nearly all of a rare class.
    distinct, size = sorted(set(chain(*map(indices_in, order)))), source.batch_size
    samples = min(len(distinct) // _PARTS or len(distinct) > 1, max(1, count) * size)
    return list(BatchSampler([distinct[i] for i in _spread(samples, len(distinct))], size, False))


def _data_set_sign(loader: Any) -> Any:
    with suppress(TypeError, LookupError), randomness_kept(loader):
        return len(loader.dataset), digest(loader.dataset[0])


def _from_loader(loader: Any, held: list[Any], left_out: set[Any]) -> Split:
    """By index, so that neither shuffling nor augmentation brings a held-out sample back."""
    source = index_source(loader)
    with randomness_kept(loader):
        length = sum(1 for _ in Without(source, left_out, 0))
    rest = with_indices(loader, Without(source, left_out, length))
    return rest, list(map(copy_of, with_indices(loader, held or source)))


class _After:
    """All but the first batches. The first pass goes on from where those were read."""

    def __init__(self, batches: Any, start: int, rest: Iterator[Any]) -> None:
        self._batches, self._start, self._rest = batches, start, [rest]
        # Where their random state is looked for.
        self.generator, self.dataset = (
            getattr(batches, "generator", None),
            getattr(batches, "dataset", batches),
        )

    def __iter__(self) -> Iterator[Any]:
        return self._rest.pop() if self._rest else islice(self._batches, self._start, None)

    def __len__(self) -> int:
        return len(self._batches) - self._start


def _from_stream(batches: Iterable[Any], splittable: bool) -> Split:
    length, opened = length_of(batches), iter(batches)
    head = list(map(copy_of, islice(opened, _PARTS * 2 if length is None else 1)))
    if opened is batches and length is None and len(head) < _PARTS * 2:
        return _from_list(head, splittable)
    if (length := length or len(head)) < 2:
        return _from_list(head, splittable)
    count = _count(length, samples_in(head[0]))
    head += map(copy_of, islice(opened, max(0, count - len(head))))
    return _After(batches, count, chain(head[count:], opened)), head[:count]


def hold_out(batches: Iterable[Any], splittable: bool, world: World) -> Split:
    """`splittable` says that a batch's first dimension is known to count its samples."""
    indexed = index_source(batches) is not None and length_of(batches) is not None
    held = _choose_indices(index_source(batches)) if indexed else []
    # Processes that read one data set must not train on what another holds out.
    sign = _data_set_sign(batches) if indexed and world.size > 1 else None
    choices = world.gather((sign, list(chain(*map(indices_in, held)))))
    if indexed:
        left_out = {index for theirs, indices in choices if theirs == sign for index in indices}
        return _from_loader(batches, held, left_out)
    if isinstance(batches, list | tuple):
        return _from_list(batches, splittable)
    return _from_stream(batches, splittable)
