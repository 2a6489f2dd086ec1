"""Holds on to the weights that do best on held-out batches."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..storage.state import State, load_state
from .batches import is_plain
from .judge import Judge
from .settings import History


def _copied_state(model: nn.Module) -> State:
    """Tied tensors are copied once. `deepcopy` would take as long as several small steps."""
    state = model.state_dict(keep_vars=True)
    tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
    copies = {key: tensor.detach().clone() for key, tensor in tensors.items()}
    return {name: copy.deepcopy(value, copies) for name, value in state.items()}


def _equal(value: Any, other: Any) -> bool:
    if not (is_plain(value) and is_plain(other)):
        return False
    return (value.device, value.dtype) == (other.device, other.dtype) and torch.equal(value, other)


class Keeper:
    def __init__(self, model: nn.Module, judge: Judge) -> None:
        self._model, self.judge = model, judge
        self._first_marks, self._first = judge.first_marks, _copied_state(model)
        self.best: State | None = None  # None while it is the first

    def is_no_worse(self, marks: list[float]) -> bool:
        return all(now <= first for now, first in zip(marks, self._first_marks, strict=True))

    def review(self, history: History) -> None:
        losses = history.held_out_losses = history.held_out_losses or self._first_marks[:1]
        losses.append((marks := self.judge.measure())[0])
        history.kept_epoch = history.kept_epoch or 0
        if losses[-1] < losses[history.kept_epoch] and self.is_no_worse(marks):
            history.kept_epoch, self.best = len(losses) - 1, _copied_state(self._model)

    def restore(self) -> None:
        load_state(self._model, self.best or self._first)

    def has_left_best(self) -> bool:
        """Whether the model may differ from the best that training gave, if it gave any."""
        best, state = self.best or {}, self._model.state_dict()
        return not all(_equal(value, state.get(name)) for name, value in best.items())
