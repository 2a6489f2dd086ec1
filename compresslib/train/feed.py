"""Hands out one process's batches, pass after pass, and can find its place again."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self

from .identity import digest
from .loaders import Strided, index_source, length_of, with_indices
from .randomness import State, epoch_counters, random_state, randomness_kept, set_random_state
from .workdir import Workdir


@dataclass
class _Pass:
    start: State | None  # kept only where there is a workdir
    pulls: int = 0  # calls of `next`, the one that found the end included


class Feed:
    """Iterating gives the rest of the current pass; `end_pass` makes way for the next.

    Processes that were given the same batches take turns at them. Otherwise each reads all of its
    own. They must start from the same random state.
    """

    def __init__(self, batches: Iterable[Any], workdir: Workdir, repeats: bool = True) -> None:
        self.repeats = repeats  # whether a pass can be had again
        self._batches = self._own = batches
        self._world, self._kept = workdir.world, workdir.kept
        self.length = length_of(batches)  # of a pass, over all processes
        self._passes: list[_Pass] = []
        self._to_replay: list[_Pass] = []
        self._in_pass, self._shared = True, False

        start = random_state(batches) if self._kept or self._world.size > 1 else None
        self._open_first_pass()
        self._passes.append(_Pass(start))
        if start:
            whole = isinstance(batches, list | tuple)
            signs = self._world.gather((self.length, digest(batches if whole else self.first)))
            workdir.claim("batches", {"the data's fingerprint": digest(signs)})
            self._divide(signs, start)

    def _open_first_pass(self) -> None:
        """It reads one batch at once, since that is when a loader draws its order."""
        opened = iter(self._own)
        self.first = list(islice(opened, 1))  # empty, or that batch
        self._open: Iterator[Any] = chain(self.first, opened)

    def _divide(self, signs: list[tuple[int | None, str]], start: State) -> None:
        world, lengths = self._world, [length for length, _ in signs]
        self._shared = world.size > 1 and len(set(signs)) == 1
        if not self._shared:
            self.length = None if None in lengths else sum(filter(None, lengths))
        elif (source := index_source(self._batches)) is None:
            self._own = Strided(self._batches, world.rank, world.size)
            self._open = iter(Strided(self._open, world.rank, world.size))
        else:  # so that no process decodes another's samples
            self._own = with_indices(self._batches, Strided(source, world.rank, world.size))
            set_random_state(start, self._batches)
            self._open_first_pass()

    def __iter__(self) -> Self:
        if self._to_replay:
            self._replay()
        if not self._in_pass:
            for counter in epoch_counters(self._batches):
                counter.set_epoch(counter.epoch + 1)
            if self._shared:  # dropout on uneven shards has taken them out of step
                set_random_state(self._world.leaders(random_state(self._batches)), self._batches)
            self._passes.append(_Pass(random_state(self._batches) if self._kept else None))
            self._open, self._in_pass = iter(self._own), True
        return self

    def __next__(self) -> Any:
        self._passes[-1].pulls += 1
        return next(self._open)

    def end_pass(self, length: int | None = None) -> None:
        """`length` is how many batches a whole pass proved to have."""
        self._in_pass, self.length = False, length or self.length

    def state(self) -> list[Any]:
        """Of all processes."""
        passes = [(each.start, each.pulls) for each in self._to_replay or self._passes]
        now = random_state(self._batches, self._world.device)
        return self._world.gather((passes, self._in_pass, self.length, now))

    def load(self, state: list[Any]) -> None:
        """Go forward to a state. The batches before it are read only if more are asked for."""
        passes, self._in_pass, self.length, now = state[self._world.rank]
        self._to_replay = [_Pass(*each) for each in passes]
        set_random_state(now, self._batches, self._world.device)

    def _replay(self) -> None:
        """Reads it all again, since any iterable may hold random state that is out of sight."""
        loader: Any = self._own
        source = index_source(loader)
        # Workers that are made for each pass take their state with them.
        forgetful = source is not None and loader.num_workers and not loader.persistent_workers
        with randomness_kept(self._batches):
            for place, target in enumerate(self._to_replay):
                if place < len(self._passes) - 1:
                    continue
                if place == len(self._passes):
                    assert target.start is not None
                    set_random_state(target.start, self._batches)
                    past = place < len(self._to_replay) - self._in_pass
                    self._open = iter(source if forgetful and past else loader)
                    self._passes.append(_Pass(target.start))
                deque(islice(self._open, target.pulls - self._passes[-1].pulls), 0)
                self._passes[-1].pulls = target.pulls
        self._to_replay = []
