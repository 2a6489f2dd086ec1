"""What it takes for a layer to see the signs of its input, wherever it is put."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops

_TELLING_VALUES = 256  # fewer may all be positive by chance


def centred(input: Tensor, dims: tuple[int, ...]) -> Tensor:
    return input - input.mean(dims, keepdim=True)


def lacks_negatives(input: Tensor) -> bool | None:
    """Whether signs would erase an input that varies. None where that cannot be told."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return None
    if type(input) is not Tensor or input.is_meta or input.numel() < _TELLING_VALUES:
        return None
    if input.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    least, most = input.detach().aminmax()
    return bool(0 <= least < most)


class SignInput:
    """A forward pre-hook for a dense layer. Unlike a closure, it can be pickled."""

    def __init__(self, centred_dims: tuple[int, ...], magnitude: float) -> None:
        self.centred_dims, self.magnitude = centred_dims, magnitude

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        input = args[0] if args else kwargs["input"]
        input = centred(input, self.centred_dims) if self.centred_dims else input
        return (ops.binary_sign(input) * self.magnitude,), {}


class _Unfusable(Tensor):
    """A weight that keeps torch's transformers off their fused path.

    That path reads weights in place of calling their layers, and so would skip the signs of the
    input. It is not taken if a weight overrides this method.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def unfusable(weight: Tensor) -> Tensor:
    # An export's fake tensors cannot change class, and its own function mode has the same effect.
    faked = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
    return weight if faked else weight.as_subclass(_Unfusable)


def takes_signs(layer: nn.Module) -> bool:
    """Whether a dense layer has the hook."""
    return any(isinstance(hook, SignInput) for hook in layer._forward_pre_hooks.values())
