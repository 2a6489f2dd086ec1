"""What it takes for a layer to see the signs of its input, wherever it is put."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops


def centred(input: Tensor, dims: tuple[int, ...]) -> Tensor:
    return input - input.mean(dims, keepdim=True)


class SignInput:
    """A forward pre-hook for a dense layer. Unlike a closure, it can be pickled."""

    def __init__(self, centred_dims: tuple[int, ...], magnitude: float) -> None:
        self.centred_dims, self.magnitude = centred_dims, magnitude

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        input = args[0] if args else kwargs["input"]
        input = centred(input, self.centred_dims) if self.centred_dims else input
        return (ops.binary_sign(input) * self.magnitude,), {}


class Unfusable(Tensor):
    """A weight that keeps torch's transformers off their fused path.

    That path reads weights in place of calling their layers, and so would skip the signs of the
    input. It is not taken if a weight overrides this method.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
