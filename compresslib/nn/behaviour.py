"""What a layer does beyond its torch class, and would lose if it were swapped."""

import copy
from typing import Any

from torch import fx, nn

_HARMLESS = {"__init__", "__repr__", "reset_parameters", "_reset_parameters", "extra_repr"}


def _steps(layer: nn.Module, kind: type, training: bool) -> Any:
    """The operations of `kind`'s forward on this layer, and the attributes that it leaves."""
    twin = copy.copy(layer)
    twin.__class__, twin.training = kind, training
    nodes = list(fx.Tracer().trace(twin).nodes)
    operations = [
        (node.op, node.op == "placeholder" or node.target, fx.map_arg(node.args, nodes.index))
        for node in nodes
    ]
    return operations, [node.kwargs for node in nodes], vars(twin).keys()


def _repeats_forward(layer: nn.Module, base: type) -> bool:
    """Tracing fails on a branch that depends on the input, so an equal trace is an equal result."""
    try:
        return all(
            _steps(layer, type(layer), mode) == _steps(layer, base, mode) for mode in (False, True)
        )
    except Exception:
        return False


def adds_behaviour(layer: nn.Module, base: type, labelled: bool = False) -> bool:
    """Whether the layer's class adds methods or attributes to `base`.

    A `forward` that does just what that of `base` does is no addition, unless the layer is
    `labelled` with attributes of its own, which could switch it.
    """
    added = {
        name
        for kind in type(layer).__mro__
        if kind not in base.__mro__
        for name, value in vars(kind).items()
        if callable(value) or not name.startswith("__")
    } - _HARMLESS
    if added == {"forward"} and not labelled and _repeats_forward(layer, base):
        added = set()
    return bool(added) or "forward" in vars(layer)


def has_hooks(layer: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(layer).items() if name.endswith("_hooks"))
