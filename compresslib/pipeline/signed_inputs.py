"""Finds the layers whose input has both signs. After a ReLU, every sign would be +1."""

import operator
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd

from ..nn.swap import copy_with

_SOURCES = (nn.Linear, _ConvNd, nn.Embedding, _NormBase, nn.LayerNorm, nn.GroupNorm)
_SOURCE_CALLS = {F.batch_norm, F.layer_norm, F.group_norm}
# Steps that leave a signed tensor signed. A maximum does not: most of its results are positive.
_NEUTRAL_MODULES = (
    nn.Identity,
    nn.Flatten,
    nn.Unflatten,
    _DropoutNd,
    nn.Tanh,
    nn.AvgPool2d,
    nn.AdaptiveAvgPool2d,
)
_NEUTRAL_CALLS = {
    *("view", "reshape", "flatten", "permute", "transpose", "contiguous", "tanh", "mean"),
    *(torch.flatten, torch.tanh, F.dropout, F.avg_pool2d, F.adaptive_avg_pool2d),
}
_JOINS = {operator.add, torch.add, torch.cat}


def _is_neutral(node: fx.Node, module: nn.Module | None) -> bool:
    if isinstance(module, nn.Hardtanh):  # ReLU6 is one too
        return bool(module.min_val < 0 < module.max_val)
    if node.target is F.hardtanh:
        return len(node.args) == 1 and bool(node.kwargs.get("min_val", -1) == -1)
    if module is None:
        return node.op in ("call_method", "call_function") and node.target in _NEUTRAL_CALLS
    return isinstance(module, _NEUTRAL_MODULES)


def signed_inputs(model: nn.Module, alone: bool) -> set[str]:
    """The names of the modules for which the model's code shows it, at every call.

    Nothing is known of the model's own input, which counts as signed only for a layer `alone`.
    """
    if not list(model.children()):
        return {""}
    model = copy_with(model, {parameter: parameter for parameter in model.parameters()})
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = fx.Tracer().trace(model)
    except Exception:  # tracing fails in many ways, and then nothing is shown
        return set()
    modules = {n: model.get_submodule(str(n.target)) for n in graph.nodes if n.op == "call_module"}

    def overwrites(node: fx.Node) -> bool:
        name = str(getattr(node.target, "__name__", node.target))
        in_place = getattr(modules.get(node), "inplace", node.kwargs.get("inplace"))
        return bool(in_place or name.endswith("_")) and not _is_neutral(node, modules.get(node))

    @cache
    def signed(node: object) -> bool:
        if not isinstance(node, fx.Node) or any(map(overwrites, node.users)):
            return False
        if node.op == "placeholder":
            return alone
        if isinstance(modules.get(node), _SOURCES) or node.target in _SOURCE_CALLS:
            return True
        if node.target in _JOINS:
            terms: Any = node.args[0] if node.target is torch.cat and node.args else node.args
            # A constant is no node, and may well lift every value above zero.
            return isinstance(terms, Sequence) and bool(terms) and all(map(signed, terms))
        return _is_neutral(node, modules.get(node)) and first_is_signed(node)

    def first_is_signed(node: fx.Node) -> bool:
        return signed(next(iter(node.all_input_nodes), None))

    calls = [(str(node.target), first_is_signed(node)) for node in modules]
    return {name for name, _ in calls} - {name for name, shown in calls if not shown}
