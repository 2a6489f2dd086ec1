"""Exchanging a model's layers, in both directions."""

import copy
import operator
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..quantize.methods import PQ
from .codebook import CodebookConv2d, CodebookLayer, CodebookLinear
from .notes import ModuleT, set_note

LAYER_TYPES: tuple[type[CodebookLayer], ...] = (CodebookLinear, CodebookConv2d)
_HARMLESS = {"__init__", "__repr__", "reset_parameters", "extra_repr"}


def codebook_type(layer: nn.Module) -> type[CodebookLayer] | None:
    """The codebook layer that can stand in for this one, which may be one already."""
    return next((kind for kind in LAYER_TYPES if isinstance(layer, (kind, kind.dense_type))), None)


def adds_behaviour(layer: nn.Module, parent: type) -> bool:
    """Whether a swap would lose methods or attributes that the layer's class adds to `parent`."""
    return "forward" in vars(layer) or any(
        name not in _HARMLESS
        for kind in type(layer).__mro__
        if kind not in parent.__mro__
        for name, value in vars(kind).items()
        if callable(value) or not name.startswith("__")
    )


def _attributes_beyond_torch(layer: nn.Module, plain: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in vars(plain)}


def codebook_twin(layer: nn.Module, method: PQ, device: Any, dtype: Any) -> CodebookLayer:
    """A codebook layer with the options, mode and labels of `layer`, and no values yet."""
    kind = codebook_type(layer)
    assert kind is not None
    options = kind.options_of(layer)
    twin = kind(
        **options, block=method.block, centroids=method.centroids, device="meta", dtype=dtype
    )
    twin.to_empty(device=device).train(layer.training)
    twin.requires_grad_(any(parameter.requires_grad for parameter in layer.parameters()))
    # Plain attributes that a model hung on its layer, and may read in its forward.
    labels = _attributes_beyond_torch(layer, kind.dense_type(**options, device="meta"))
    vars(twin).update(labels | vars(twin))
    return twin


def copy_with(model: ModuleT, replacements: Mapping[Any, Any]) -> ModuleT:
    """A deep copy in which each key (a module or tensor) is its value, under all of its names."""
    memo = {id(old): new for old, new in replacements.items()}
    # deepcopy refuses tensors that came out of autograd, such as weight_norm's cached weight.
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo.setdefault(id(value), value.detach().clone())
    return copy.deepcopy(model, memo)


def replace(model: nn.Module, replacements: Mapping[Any, Any]) -> nn.Module:
    """Swap modules or tensors in place, also in plain lists, tuples and dicts. Returns the root."""
    by_id = {id(old): new for old, new in replacements.items()}
    visited: set[int] = set()

    def swapped(value: Any) -> Any:
        if type(value) is tuple:
            items = tuple(map(swapped, value))
            return value if all(map(operator.is_, items, value)) else items
        if isinstance(value, list | dict) and id(value) not in visited:
            visited.add(id(value))
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (new := swapped(item)) is not item:
                    value[key] = new
        return by_id.get(id(value), value)

    for module in list(model.modules()):
        swapped(vars(module))
    root: nn.Module = swapped(model)
    return root


def decompress(model: nn.Module) -> nn.Module:
    """A copy of `model` with ordinary torch layers that give the same outputs."""
    replacements = {}
    for layer in model.modules():
        if isinstance(layer, CodebookLayer):
            dense = replacements[layer] = layer.to_dense()
            plain = type(layer)(**layer.options_of(layer), device="meta")
            vars(dense).update(_attributes_beyond_torch(layer, plain))
            vars(dense).update({k: copy.copy(v) for k, v in vars(layer).items() if "_hook" in k})
    plain_model = copy_with(model, replacements)
    for module in plain_model.modules():
        set_note(module, None)
    return plain_model
