"""Clips latent weights after the step of any torch optimizer, so that no training loop has to."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

# Layers, not their parameters: a mark on a parameter is lost whenever torch replaces that.
_layers: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.Lock()


def clip_after_steps(layer: Any) -> None:
    """Call `layer.clip()` whenever an optimizer has updated `layer.latent`."""
    with _lock:
        _install_hook()
        _layers.add(layer)


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Not as a decorator, which would import the compiler along with this module.
    (torch.compiler.disable(_clip) if torch.compiler.is_compiling() else _clip)(optimizer)


def _clip(optimizer: Optimizer) -> None:
    with _lock:
        layers = [layer for layer in _layers if not layer.frozen]
    if layers:
        updated = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        for layer in layers:
            if id(layer.latent) in updated:
                layer.clip()
