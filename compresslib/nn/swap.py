"""Exchanging a model's layers, in both directions."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..quantize.methods import PQ
from .codebook import CodebookConv2d, CodebookLayer, CodebookLinear
from .notes import ModuleT, set_note

LAYER_TYPES: tuple[type[CodebookLayer], ...] = (CodebookLinear, CodebookConv2d)


def codebook_type(layer: nn.Module) -> type[CodebookLayer] | None:
    """The codebook layer that can stand in for this one, which may be one already."""
    return next((kind for kind in LAYER_TYPES if isinstance(layer, (kind, kind.dense_type))), None)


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


def replace(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Swap layers in place under all of their names, and return the root, which may be new."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child]
    return replacements.get(model, model)


def decompress(model: nn.Module) -> nn.Module:
    """A copy of `model` with ordinary torch layers that give the same outputs."""
    replacements = {}
    for layer in model.modules():
        if isinstance(layer, CodebookLayer):
            dense = replacements[layer] = layer.to_dense()
            plain = type(layer)(**layer.options_of(layer), device="meta")
            vars(dense).update(_attributes_beyond_torch(layer, plain))
    plain_model = copy_with(model, replacements)
    for module in plain_model.modules():
        set_note(module, None)
    return plain_model
