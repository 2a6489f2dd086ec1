"""Brings BatchNorm's running statistics in line with the network that eval mode runs."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .batches import evaluating

_MOST_BATCHES = 100


@torch.no_grad()
def settle_norms(model: nn.Module, batches: Iterable[Any], run: Callable[[Any], Any]) -> None:
    """Measure them again with all else in eval mode. Dropout and drawn signs distort them."""
    norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
    with evaluating(model), ExitStack() as restore:
        for norm in norms:
            restore.callback(setattr, norm, "momentum", norm.momentum)
        for count, batch in enumerate(islice(batches, _MOST_BATCHES if norms else 0), 1):
            for norm in norms:
                norm.training, norm.momentum = True, 1 / count
            run(batch)
