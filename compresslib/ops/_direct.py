"""The short way to an op, for calls in which Python's checks would take longer than the kernel."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor, dtype, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from ._backends import CUDA_LOADED, DIRECT_FUNCTIONS
from ._registry import NATIVE_DTYPES

# A direct function gives None if one of these is true. It asks them faster than Python can.
if watch := DIRECT_FUNCTIONS.get("watch"):
    watch(
        _are_functorch_transforms_active,
        _is_any_autocast_enabled,
        _is_torch_function_mode_enabled,
        _len_torch_dispatch_stack,
        _profiler_enabled,
    )


def is_transformed() -> bool:
    """By torch.func or for forward derivatives, neither of which the kernels know."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def plainly_starts_with_zero(values: Tensor) -> bool:
    """In plain inference on the CPU. False wherever a gradient or a graph could be made of them."""
    if is_dynamo_compiling() or forward_ad._current_level >= 0:
        return False
    direct = DIRECT_FUNCTIONS.get("require_leading_zero")
    return direct is not None and direct(values) is not None


def shortcut(
    op: Any, input_dtypes: Container[dtype] = NATIVE_DTYPES
) -> Callable[..., Tensor | None]:
    """A function of the op's arguments that gives its output in plain inference, and else None.

    The op checks its operands far faster than Python can. If it objects, the caller's long way
    round puts them in order or names what is wrong.
    """
    name = op.name().partition("::")[2]

    def attempt(*arguments: Any) -> Tensor | None:
        output: Tensor | None
        # Past the dispatcher too, unless it has something to do or someone to tell.
        if (
            not is_dynamo_compiling()
            and forward_ad._current_level < 0
            and (direct := DIRECT_FUNCTIONS.get(name))
            and (output := direct(*arguments)) is not None
        ):
            return output
        if is_compiling() or _is_any_autocast_enabled() or is_transformed():
            return None
        input = arguments[0]
        if (
            not (input.is_cpu or (input.is_cuda and CUDA_LOADED))
            or input.dtype not in input_dtypes
            or (is_grad_enabled() and _any_requires_grad(*arguments))
        ):
            return None
        try:
            output = op(*arguments)
        except (RuntimeError, IndexError, ValueError):
            return None
        return output

    return attempt
