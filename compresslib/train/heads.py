"""Finds the wide linear head of a language model, and stops the model short of it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.distillation import is_linear
from .batches import input_of, main_outputs

FEWEST_CLASSES = 8192


class _Reached(BaseException):
    """Not an Exception, so that no model catches it."""


def widest_head(model: Any) -> tuple[str, Any] | None:
    """A layer, with its name, whose logits would be worth not holding."""
    if hasattr(model, "_orig_mod") or model._compiled_call_impl:  # which may not run new hooks
        return None
    wide = [(n, m) for n, m in model.named_modules() if is_linear(m)]
    wide = [(name, layer) for name, layer in wide if layer.out_features >= FEWEST_CLASSES]
    return max(reversed(wide), key=lambda named: named[1].out_features, default=None)


def ends_with(head: nn.Module, run: Callable[[], Any]) -> bool:
    """Whether the model's logits are the head's output, untouched."""
    inputs: list[Tensor] = []
    with head.register_forward_pre_hook(
        lambda _, args, kwargs: inputs.append(input_of(args, kwargs)), with_kwargs=True
    ):
        logits = main_outputs(run())
    if len(inputs) != 1 or len(logits) != 1:
        return False
    return torch.equal(head.forward(inputs[0]).to(logits[0]), logits[0])


def input_to(head: nn.Module, run: Callable[[], Any]) -> Tensor:
    inputs: list[Tensor] = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.append(input_of(args, kwargs))
        raise _Reached

    with head.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        run()
    if not inputs:
        raise ValueError(f"the model ended with its head {head} on one batch, but not on another")
    return inputs[0]
