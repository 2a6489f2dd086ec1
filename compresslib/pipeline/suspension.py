"""Forward passes that pause before a layer, so that calibration never starts a model over."""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .isolation import neutral_modes


def _private_parents(module: nn.Module) -> nn.Module:
    """Copies the modules that have children, so that passes cannot mix what they keep on `self`."""
    if not module._modules:
        return module
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = value.copy() if type(value) in (list, dict) else value
    vars(twin)["_modules"] = {
        name: None if child is None else _private_parents(child)
        for name, child in module._modules.items()
    }
    return twin


def _under_frames(call: Callable[[], object], count: int = 64) -> None:
    """Each of torch's C++ errors, even one that is caught, reads the last 64 native frames.

    Those below a greenlet's first are gone once it has paused, and reading them is a crash.
    """
    operator.call(partial(_under_frames, call, count - 1) if count else call)


# Each greenlet has its own context.
_running: ContextVar["Pass | None"] = ContextVar("running", default=None)


class Pass:
    """One batch on its way through a model whose layers call `before_layer` and `after_layer`."""

    def __init__(
        self, model: nn.Module, call: Callable[[nn.Module], Any], stops: Callable[[nn.Module], bool]
    ) -> None:
        # Imported here so that the kernels can be checked on a machine that has little but torch.
        from greenlet import greenlet

        def run() -> None:
            _running.set(self)
            _under_frames(partial(call, _private_parents(model)))

        self._greenlet, self._stops = greenlet(run), stops
        self.layer: nn.Module | None = None  # where it waits; None once it has ended
        self.inputs = torch.empty(0)
        self._on_output: Callable[[Tensor], None] | None = None

    def advance(self, on_output: Callable[[Tensor], None] | None = None) -> None:
        """Run the layer that it waits at, and go on to the next stop."""
        self.layer, self.inputs, self._on_output = None, torch.empty(0), on_output
        self._greenlet.switch()

    def close(self) -> None:
        self.layer, self.inputs = None, torch.empty(0)
        if self._greenlet:
            self._greenlet.throw()

    @staticmethod
    def before_layer(layer: nn.Module, inputs: Tensor) -> None:
        current = _running.get()
        if current and current._stops(layer):
            current.layer, current.inputs = layer, inputs
            # Torch's modes belong to the thread, and `forward` may be inside a `with` block.
            with neutral_modes(inputs.device):
                assert current._greenlet.parent is not None
                current._greenlet.parent.switch()

    @staticmethod
    def after_layer(layer: nn.Module, inputs: Tensor, output: Tensor) -> None:
        current = _running.get()
        if current and current._on_output:
            on_output, current._on_output = current._on_output, None
            on_output(output)
