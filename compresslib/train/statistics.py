"""Looks after BatchNorm's running statistics."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from .batches import evaluating, modes_kept, samples_in
from .world import World

_MOST_BATCHES = 100


def _tracking(model: nn.Module) -> list[_BatchNorm]:
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]


def has_norms(model: nn.Module) -> bool:
    return bool(_tracking(model))


def set_mode(model: nn.Module, training: bool) -> None:
    """Before a backward pass, which cuDNN's recurrent layers do not have in eval mode."""
    model.train(training)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.train()


@contextmanager
def batch_statistics(model: nn.Module) -> Iterator[None]:
    """BatchNorm uses each batch's own statistics, and leaves its running ones alone."""
    with ExitStack() as restore:
        for norm in _tracking(model):
            restore.callback(vars(norm).update, training=norm.training, track_running_stats=True)
            norm.training, norm.track_running_stats = True, False
        yield


@contextmanager
def running_statistics(model: nn.Module) -> Iterator[None]:
    with modes_kept(model):
        for norm in _tracking(model):
            norm.eval()
        yield


def norm_buffers(model: nn.Module) -> list[Tensor]:
    return [b for norm in _tracking(model) for b in norm.buffers() if not is_lazy(b)]


class SavedStatistics:
    """A copy to go back to. A NaN spoils them in the forward pass, before any loss shows it."""

    def __init__(self, model: nn.Module) -> None:
        self._live = [buffer for buffer in norm_buffers(model) if buffer.is_floating_point()]
        self._saved = [buffer.clone() for buffer in self._live]

    def save(self) -> None:
        if self._live:
            torch._foreach_copy_(self._saved, self._live)

    def restore(self) -> None:
        if self._live:
            torch._foreach_copy_(self._live, self._saved)


@torch.no_grad()
def settle_norms(model: nn.Module, batches: Iterable[Any], run: Callable[[Any], Any]) -> None:
    """Measure them again with all else in eval mode. Dropout and drawn signs distort them.

    The model must be in train mode, which shows the norms that it keeps fixed.
    """
    norms, seen = [norm for norm in _tracking(model) if norm.training], 0
    with evaluating(model), ExitStack() as restore:
        for norm in norms:
            restore.callback(setattr, norm, "momentum", norm.momentum)
        for batch in islice(batches, _MOST_BATCHES if norms else 0):
            seen += (samples := samples_in(batch))
            for norm in norms:
                norm.training, norm.momentum = True, samples / max(seen, 1)
            run(batch)


@torch.no_grad()
def pool_norms(model: nn.Module, world: World) -> None:
    """Give every process the mean of their statistics, and the leader's other buffers."""
    if world.size == 1:
        return
    for norm in (norm for norm in _tracking(model) if norm.training):
        statistics: Any = [norm.running_mean, norm.running_var]
        # Weighted, since a process whose shard is short has learned less.
        weight = torch.as_tensor(norm.num_batches_tracked).double() + 1e-9
        sums = [values.double() * weight for values in statistics]
        world.add_up([weight, *sums])
        for values, total in zip(statistics, sums, strict=True):
            values.copy_(total / weight)
    world.follow_leader(model.buffers())
