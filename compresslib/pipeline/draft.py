"""The compressed model before it has values. It tells the size of the final file."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..nn.notes import annotate
from ..nn.swap import copy_with, twin_of
from ..quantize.allocation import Option
from ..quantize.methods import PQ, Dense, Method, Shared
from ..storage.architectures import fingerprint, identify
from ..storage.container import file_bytes
from ..storage.describe import describe
from ..storage.manifest import Manifest
from .layers import Layer
from .options import planned_code_bytes
from .survey import is_batch_norm

# Room for the figures that the notes gain later.
_SPARE_BYTES, _SPARE_BYTES_PER_LAYER = 32, 17


def halvable_norms(model: nn.Module) -> dict[nn.Module, torch.dtype]:
    """The BatchNorms that float16 changes by under 1%. They can be a tenth of a small file."""

    def survives(norm: Any) -> bool:
        if norm.weight is None or norm.weight.element_size() <= 2:
            return False
        variance = norm.running_var + getattr(norm, "eps", 1e-5)
        scale = norm.weight.abs().mean()
        units = {
            "running_var": variance,
            "running_mean": variance.sqrt(),
            "weight": scale,
            "bias": scale,
        }
        return all(
            ((getattr(norm, name).half() - getattr(norm, name)).abs() <= 0.01 * unit).all()
            for name, unit in units.items()
        )

    return {m: torch.float16 for m in model.modules() if is_batch_norm(m) and survives(m)}


def narrowed_by(methods: Mapping[nn.Module, Method]) -> dict[nn.Module, torch.dtype]:
    return {m: how.dtype for m, how in methods.items() if isinstance(how, Dense) and how.dtype}


def facts_of(model: nn.Module, given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    return {**identify(model), **(given or {}), "dense": fingerprint(model)}


def _floating(module: nn.Module) -> Iterable[str]:
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return (name for name, tensor in tensors if tensor.is_floating_point())


def _add_codebook_twins(twins: dict[Any, Any], layer: Layer, method: PQ, exact: bool) -> None:
    weight, settings = layer.module.weight, {"block": method.block, "centroids": method.centroids}
    for module in layer.members:
        twin = twins[module] = twin_of(module, "codebook", settings, weight.device, weight.dtype)
        twin.share_weight(twins[layer.module])
        for tensor in twin.state_dict().values():
            tensor.zero_()
        twin.codebook.requires_grad = twin.scales.requires_grad = weight.requires_grad
        if twin.bias is not None:  # other modules may hold it too
            bias = twins.setdefault(module.bias, twin.bias)
            twin.bias = bias.requires_grad_(module.bias.requires_grad)
        if isinstance(method, Shared):
            annotate(twin).method = str(method)
        if exact:
            del annotate(twin).precision["codebook"]


def draft(
    model: nn.Module,
    choices: Mapping[Layer, Option],
    ready: Mapping[nn.Module, nn.Module],
    narrowed: Mapping[nn.Module, torch.dtype],
    facts: dict[str, Any],
) -> nn.Module:
    """A copy of `model` with zeroed codebook layers, and with the `ready` layers swapped in.

    The `narrowed` modules are rounded when it is frozen.
    """
    twins: dict[Any, Any] = dict(ready)
    for layer, option in choices.items():
        if isinstance(option.method, PQ):
            _add_codebook_twins(twins, layer, option.method, option.exact)
    result = copy_with(model, twins)

    for name, module in model.named_modules():
        if module in narrowed:
            annotate(result.get_submodule(name)).precision = dict.fromkeys(
                _floating(module), narrowed[module]
            )
    for layer, option in choices.items():
        note = annotate(result.get_submodule(layer.name))
        note.reason, note.error = option.reason, short(option.error) if option.error else None
        if (
            isinstance(option.method, Dense)
            and option.method.dtype
            and layer.module not in narrowed
        ):
            note.precision = {"weight": option.method.dtype}
    annotate(result).model = dict(facts)
    return result


def short(error: float) -> float:
    """Three digits, since each one takes room in the file."""
    return float(f"{error:.3g}")


def planned_manifest(drafted: nn.Module, choices: dict[Layer, Option]) -> Manifest:
    planned = {layer.name: size for layer, size in planned_code_bytes(choices).items()}
    return describe(drafted, planned)[0]


def bytes_needed(manifest: Manifest) -> int:
    return file_bytes(manifest) + _SPARE_BYTES + _SPARE_BYTES_PER_LAYER * len(manifest.layers)
