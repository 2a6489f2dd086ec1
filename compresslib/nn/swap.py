"""Exchanging a model's layers, in both directions."""

import copy
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..ops._window import is_channels_last
from .activations import takes_signs
from .binary import BinaryConv2d, BinaryLayer, BinaryLinear
from .codebook import CodebookConv2d, CodebookLinear
from .layer import CompressedLayer
from .notes import set_note

LAYER_TYPES: tuple[type[CompressedLayer], ...] = (
    CodebookLinear,
    CodebookConv2d,
    BinaryLinear,
    BinaryConv2d,
)
_HARMLESS = {"__init__", "__repr__", "reset_parameters", "extra_repr"}


def compressed_type(
    layer: nn.Module, representation: str | None = None
) -> type[CompressedLayer] | None:
    """A compressed layer that can stand in for this one, which may be compressed already."""
    original = layer.dense_type if isinstance(layer, CompressedLayer) else type(layer)
    kinds = (kind for kind in LAYER_TYPES if representation in (None, kind.representation))
    return next((kind for kind in kinds if issubclass(original, kind.dense_type)), None)


def adds_behaviour(layer: nn.Module, parent: type) -> bool:
    """Whether a swap would lose methods or attributes that the layer's class adds to `parent`."""
    return "forward" in vars(layer) or any(
        name not in _HARMLESS
        for kind in type(layer).__mro__
        if kind not in parent.__mro__
        for name, value in vars(kind).items()
        if callable(value) or not name.startswith("__")
    )


def _labels(layer: Any) -> dict[str, Any]:
    """Plain attributes that a model hung on its layer, and may read in its forward."""
    compressed = isinstance(layer, CompressedLayer)
    kind: Any = compressed_type(layer, layer.representation if compressed else None)
    options = kind.options_of(layer)
    plain = kind(**options, device="meta") if compressed else kind.meta_layer(**options)
    own = {*vars(plain), "channels_last"} if compressed else vars(plain)
    return {name: value for name, value in vars(layer).items() if name not in own}


def allocate[ModuleT: nn.Module](module: ModuleT, device: Any) -> ModuleT:
    """As `to_empty`, whose first use on meta tensors spends a second importing torch's compiler."""
    module._apply(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device))
    return module


def twin_of(
    layer: nn.Module, representation: str, settings: Mapping[str, Any], device: Any, dtype: Any
) -> Any:
    """A compressed layer with the options, mode and labels of `layer`, and no values yet."""
    kind = compressed_type(layer, representation)
    assert kind is not None
    twin = kind(**kind.options_of(layer), **settings, device="meta", dtype=dtype)
    if isinstance(layer, nn.Conv2d) and is_channels_last(layer.weight):
        twin.to(memory_format=torch.channels_last)
    allocate(twin, device).train(layer.training)
    twin.requires_grad_(any(parameter.requires_grad for parameter in layer.parameters()))
    vars(twin).update(_labels(layer) | vars(twin))
    return twin


def copy_with[ModuleT: nn.Module](model: ModuleT, replacements: Mapping[Any, Any]) -> ModuleT:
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
        if isinstance(layer, CompressedLayer):
            dense = replacements[layer] = layer.to_dense()
            vars(dense).update(_labels(layer))
            vars(dense).update({k: copy.copy(v) for k, v in vars(layer).items() if "_hook" in k})
            if isinstance(layer, BinaryLayer):
                layer.sign_inputs(dense)
    plain_model = copy_with(model, replacements)
    for module in plain_model.modules():
        set_note(module, None)
        if isinstance(module, nn.TransformerEncoder) and any(map(takes_signs, module.modules())):
            module.use_nested_tensor = False  # whose signs cannot be taken
    return plain_model
