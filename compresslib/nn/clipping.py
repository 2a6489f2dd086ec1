"""Clips latent weights after the step of any torch optimizer, so that no training loop has to."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

# Layers, not their parameters: a mark on a parameter is lost whenever torch replaces that.
_layers: weakref.WeakSet[Any] = weakref.WeakSet()


def clip_after_steps(layer: Any) -> None:
    """Call `layer.clip()` whenever an optimizer has updated `layer.latent`."""
    _install_hook()
    _layers.add(layer)


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Compiling loads torch._dynamo, which takes seconds, and so does `disable`.
    (torch.compiler.disable(_clip) if torch.compiler.is_compiling() else _clip)(optimizer)


def _clip(optimizer: Optimizer) -> None:
    if layers := [layer for layer in _layers if not layer.frozen]:
        updated = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        for layer in layers:
            if id(layer.latent) in updated:
                layer.clip()
