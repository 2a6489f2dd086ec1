"""What a layer does beyond its torch class, and would lose if it were swapped."""

import copy
import re
from contextlib import suppress
from types import CodeType
from typing import Any

from torch import fx, nn

_HARMLESS = {"__init__", "__repr__", "reset_parameters", "_reset_parameters", "extra_repr"}
# All that a `forward` may mention if a trace is to tell what it does. A trace is blind to a branch
# on `isinstance`, on autocast or on a flag, and would really change a buffer.
_PLAIN_NAMES = re.compile(
    r"super|forward|torch|nn|F|functional|jit|is_scripting|to|dtype|weight|bias"
    r"|linear|_conv_forward|conv[123]d|stride|padding|dilation|groups"
)


def _is_plain(forward: Any) -> bool:
    code = forward.__code__
    return (
        all(map(_PLAIN_NAMES.fullmatch, code.co_names))
        and set(code.co_freevars) <= {"__class__"}
        and not any(isinstance(constant, CodeType) for constant in code.co_consts)
    )


def _steps(layer: nn.Module, kind: type) -> Any:
    """The operations of `kind`'s forward on this layer."""
    twin = copy.copy(layer)
    twin.__class__ = kind
    nodes = list(fx.Tracer().trace(twin).nodes)
    return [
        (n.op, n.op == "placeholder" or n.target, fx.map_arg(n.args, nodes.index), n.kwargs)
        for n in nodes
    ]


def adds_behaviour(layer: nn.Module, base: type) -> bool:
    """Whether the layer's class adds methods or attributes to `base`.

    A `forward` that does just what that of `base` does is no addition.
    """
    classes = [vars(kind) for kind in type(layer).__mro__ if kind not in base.__mro__]
    added = {
        name
        for own in classes
        for name, value in own.items()
        if callable(value) or not name.startswith("__")
    } - _HARMLESS
    if added == {"forward"}:
        with suppress(Exception):  # as from tracing a branch that depends on the input
            plain = all(_is_plain(own["forward"]) for own in classes if "forward" in own)
            if plain and _steps(layer, type(layer)) == _steps(layer, base):
                added = set()
    return bool(added) or "forward" in vars(layer)


def has_hooks(layer: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(layer).items() if name.endswith("_hooks"))
