"""Matches a user's rules to a model's modules."""

from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..nn.attention import PROJECTIONS, SplitAttention
from ..quantize.methods import Dense, Method
from .layers import Layer, names_by_module

Rules = Mapping[Any, Method]


def check_method(method: object, place: str) -> None:
    if not isinstance(method, Method):
        raise TypeError(f"{place} must be a method such as PQ(4, 256) or Dense(), not {method!r}")


def _strength(key: str | type, module: nn.Module, names: list[str]) -> int:
    if isinstance(key, type):
        return int(isinstance(module, key))
    return 3 if key in names else 2 * any(fnmatchcase(name, key) for name in names)


def match_rules(model: nn.Module, rules: Rules) -> dict[nn.Module, Method]:
    """The method of each module that a rule covers.

    A whole name wins over a glob, and a glob over a type. Among equals, the first wins.
    """
    modules = {
        module: names
        for module, names in names_by_module(model).items()
        if list(module.parameters(recurse=False)) or isinstance(module, SplitAttention)
    }
    best: dict[nn.Module, tuple[int, Method]] = {}
    for key, method in rules.items():
        if not isinstance(key, str | type):
            raise TypeError(f"a rule's key must be a name, a glob or a layer type, not {key!r}")
        check_method(method, f"the rule for {key!r}")
        matches = {m: s for m, names in modules.items() if (s := _strength(key, m, names))}
        if not matches:
            known = [name for names in modules.values() for name in names]
            wider = [
                glob
                for glob in (f"*.{key}", f"{key}.*")
                if any(fnmatchcase(n, glob) for n in known)
            ]
            hints = wider or get_close_matches(str(key), known, 1)
            hint = f"; did you mean {hints[0]!r}?" if hints else ""
            raise ValueError(f"the rule {key!r} matches the whole name or type of no layer{hint}")
        for attention in [m for m in matches if isinstance(m, SplitAttention)]:
            inherited = {getattr(attention, name): matches[attention] for name in PROJECTIONS}
            matches = inherited | matches
        matrices = any(p.dim() > 1 for m in matches for p in m.parameters())
        if not (matrices or isinstance(method, Dense)):
            raise ValueError(f"the rule {key!r} asks for {method}, but matches no weight matrix")
        for module, strength in matches.items():
            if module not in best or strength > best[module][0]:
                best[module] = strength, method
    return {module: method for module, (_, method) in best.items()}


def method_for(layer: Layer, methods: Mapping[nn.Module, Method]) -> Method | None:
    """Tied layers have one weight. It stays dense if any of them is to."""
    asked = {methods[module]: name for module, name in layer.members.items() if module in methods}
    dense = [method for method in asked if isinstance(method, Dense)]
    if len(asked) > 1 and not dense:
        wishes = " and ".join(f"{method} for {name!r}" for method, name in asked.items())
        raise ValueError(f"the rules ask for {wishes}, which share one weight")
    return next(iter(sorted(dense, key=lambda method: method.dtype is not None) or asked), None)
