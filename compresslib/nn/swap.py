"""Exchanging a model's layers, in both directions."""

import copy
import operator
from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..ops._window import is_channels_last
from .activations import takes_signs
from .attention import SplitAttention
from .behaviour import adds_behaviour, has_hooks
from .binary import BinaryConv2d, BinaryLayer, BinaryLinear
from .codebook import CodebookConv2d, CodebookLayer, CodebookLinear
from .convolutions import (
    CodebookConv1d,
    CodebookConv3d,
    CodebookConvTranspose1d,
    CodebookConvTranspose2d,
    CodebookConvTranspose3d,
)
from .embedding import CodebookEmbedding
from .gpt2 import CodebookTransposedLinear
from .layer import CompressedLayer, attributes_of, on_meta
from .notes import set_note

LAYER_TYPES: tuple[type[CompressedLayer], ...] = (
    CodebookLinear,
    CodebookTransposedLinear,
    CodebookEmbedding,
    CodebookConv1d,
    CodebookConv2d,
    CodebookConv3d,
    CodebookConvTranspose1d,
    CodebookConvTranspose2d,
    CodebookConvTranspose3d,
    BinaryLinear,
    BinaryConv2d,
)


def compressed_type(
    layer: nn.Module, representation: str | None = None
) -> type[CompressedLayer] | None:
    """A compressed layer that can stand in for this one, which may be compressed already."""
    original = layer.dense_type if isinstance(layer, CompressedLayer) else type(layer)
    kinds = (kind for kind in LAYER_TYPES if representation in (None, kind.representation))
    return next((kind for kind in kinds if kind.base_of(original)), None)


def has_own_behaviour(layer: nn.Module) -> bool:
    """Of a dense layer that has a compressed type: whether a swap would lose some."""
    kind: Any = compressed_type(layer)
    return adds_behaviour(layer, kind.base_of(type(layer)))


def splitting_obstacle(attention: Any) -> str:
    """Why torch's attention must keep its packed projections; empty if it need not."""
    if adds_behaviour(attention, nn.MultiheadAttention):
        return f"{type(attention).__name__} has its own behaviour"
    if any(map(has_hooks, attention.modules())):
        return "has hooks"
    out = attention.out_proj
    plain = isinstance(out, nn.Linear) and not has_own_behaviour(out)
    if not plain or any("_proj_" in name for name in vars(attention)):  # and so no parameter
        return "has projections that are not plain"
    return ""


def leave_nested_path(model: nn.Module) -> None:
    """An encoder nests a padded batch for torch's fused layers, and no others can take that."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(
            takes_signs(part) or isinstance(part, SplitAttention) for part in module.modules()
        ):
            module.use_nested_tensor = False


def _labels(layer: Any) -> dict[str, Any]:
    """Plain attributes that a model hung on its layer, and may read in its forward."""
    compressed = isinstance(layer, CompressedLayer)
    kind: Any = compressed_type(layer, layer.representation if compressed else None)
    options = kind.options_of(layer)
    plain = kind(**options, device="meta") if compressed else on_meta(kind.dense_type, **options)
    own = {*vars(plain), "channels_last"} if compressed else vars(plain)
    return {name: value for name, value in attributes_of(layer).items() if name not in own}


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
    """Swap modules or tensors in place, also in containers and bound methods. Returns the root."""
    by_id = {id(old): new for old, new in replacements.items()}
    visited: set[int] = set()

    def swapped(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in by_id:
            return MethodType(value.__func__, by_id[id(value.__self__)])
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


def with_dense_layers(model: nn.Module) -> nn.Module:
    """As `decompress`, but each layer keeps its name, since attention stays split."""
    replacements: dict[Any, Any] = {}
    weights: dict[Any, Any] = {}  # by the tensors, which tied layers share
    for layer in model.modules():
        if isinstance(layer, CompressedLayer):
            dense = replacements[layer] = layer.to_dense()
            vars(dense).update(_labels(layer))
            vars(dense).update({k: copy.copy(v) for k, v in vars(layer).items() if "_hook" in k})
            if layer.bias is not None:  # other modules may hold it too
                dense.bias = replacements.setdefault(layer.bias, dense.bias)
            if isinstance(layer, BinaryLayer):
                layer.sign_inputs(dense)
            elif isinstance(layer, CodebookLayer):
                tensors = layer.codes, layer.codebook, layer.scales
                dense.weight = weights.setdefault(tensors, dense.weight)
    plain_model = copy_with(model, replacements)
    for module in plain_model.modules():
        set_note(module, None)
    leave_nested_path(plain_model)
    return plain_model


def decompress(model: nn.Module) -> nn.Module:
    """A copy of `model` with ordinary torch layers that give the same outputs."""
    plain = with_dense_layers(model)
    split = (module for module in plain.modules() if isinstance(module, SplitAttention))
    # Torch's own would skip the hooks of its projections, such as those that take signs.
    joined = {m: m.joined() for m in split if not any(map(has_hooks, m.children()))}
    return replace(plain, joined)
