"""Learns from a few tokens how a language model lines up its labels, and how it ends."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .batches import call, copy_of, is_splittable, map_tensors, own_loss, rows_of
from .heads import ends_with, widest_head
from .runner import Runner

_TOKENS = 8


def _excerpts(batch: Any) -> Iterator[Any]:
    """The start of one sample; then, for a model that cannot take that, the whole batch."""
    if is_splittable(batch):
        yield map_tensors(
            lambda t: t[:, :_TOKENS] if t.dim() == 2 and not t.is_floating_point() else t,
            rows_of(batch, 0, 1),
        )
    yield batch


def shifts_labels(runner: Runner, batch: Any) -> bool:
    """Whether each position is scored on the next one's label, so that the first has no loss."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.dim() != 2 or labels.is_floating_point():
        return False
    for probe in _excerpts(batch):
        first_only = torch.full_like(probe["labels"], -100)
        first_only[:, 0] = 0
        with suppress(Exception):
            inputs = copy_of({**probe, "labels": first_only})
            if (own := own_loss(call(runner.model, inputs, runner.device))) is not None:
                return not own > 0
            break
    # It has no loss of its own to go by. Labels that repeat the input make sense only if shifted.
    tokens = batch.get("input_ids")
    alike = isinstance(tokens, Tensor) and tokens.shape == labels.shape
    return alike and bool(((labels == tokens) | (labels < 0)).all())


def final_head(runner: Runner, batch: Any, watched: Collection[str]) -> nn.Module | None:
    """A wide layer that the model can stop short of, with all `watched` modules done."""
    if (found := widest_head(runner.model)) is None:
        return None
    name, head = found
    if any(not other or f"{name}.".startswith(f"{other}.") for other in watched):
        return None
    for probe in _excerpts(batch):
        with suppress(Exception):  # the model then runs whole, and a real fault recurs
            return head if ends_with(head, partial(runner.output, probe)) else None
    return None
