"""Turns a compressed file into an ordinary state dict, with no model code."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save as serialise
from torch import nn

from ..nn.attention import PROJECTIONS, packed_projections
from ..nn.swap import LAYER_TYPES, decompress
from . import container
from .atomic import replacing
from .files import filled
from .manifest import LayerSpec, Manifest, dtype_named, qualified


class _Node(nn.Module):
    """Holds modules and tensors under any names, even those of a Module's own attributes."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_buffers", ()) and isinstance(value, torch.Tensor):
            self._buffers[name] = value
        else:
            object.__setattr__(self, name, value)


def _layer(spec: LayerSpec) -> nn.Module:
    for kind in LAYER_TYPES:
        names = {*kind.option_names, *["bias"] * kind.optional_bias}
        named = (kind.dense_type.__name__, kind.representation) == (spec.kind, spec.representation)
        if named and spec.options.keys() == names:
            try:
                return kind(**spec.options, device="meta")
            except (TypeError, RuntimeError, ArithmeticError, LookupError):
                break
    raise ValueError(f"there is no {spec.kind} with the options {spec.options}")


def stand_in(manifest: Manifest) -> nn.Module:
    """A skeleton with the file's names and shapes. It cannot be run."""
    if "" in manifest.layers:
        return _layer(manifest.layers[""])
    root, layers = _Node(), {name: _layer(spec) for name, spec in manifest.layers.items()}

    def place(name: str, slots: str, value: Any) -> None:
        *parents, last = name.split(".")
        node: Any = root
        for parent in parents:
            node = node._modules.setdefault(parent, _Node())
        getattr(node, slots)[last] = value

    # A layer under several names is known by its weight. A bias may be tied to any other module.
    for entry in manifest.tensors:
        module, _, own = entry.names[0].rpartition(".")
        if module in layers and (isinstance(entry.stored, int) or own == "latent"):
            for name in entry.names:
                if name.rpartition(".")[2] == own:
                    layers.setdefault(name.rpartition(".")[0], layers[module])
    for module, layer in layers.items():
        place(module, "_modules", layer)
    for entry in manifest.tensors:
        tensor = torch.empty(entry.shape, dtype=dtype_named(entry.dtype), device="meta")
        for name in entry.names:
            if name.rpartition(".")[0] not in layers:
                place(name, "_buffers", tensor)
    return root


def _pack_attention(state: dict[str, torch.Tensor], manifest: Manifest) -> None:
    firsts = {qualified(name, PROJECTIONS[0]) for name in manifest.attention}
    # A module under several names is known by its tensors.
    aliases = {
        name.rpartition(".")[0].removesuffix(PROJECTIONS[0])
        for entry in manifest.tensors
        if entry.names[0].rpartition(".")[0] in firsts
        for name in entry.names
    }
    own = [f"{layer}.{kind}" for layer in PROJECTIONS for kind in ("weight", "bias")]
    for prefix in aliases:
        parts = {key: state.pop(prefix + key) for key in own if prefix + key in state}
        try:
            state |= {prefix + key: tensor for key, tensor in packed_projections(parts).items()}
        except (KeyError, RuntimeError):
            raise ValueError(f"the attention at {prefix!r} lacks a projection that fits") from None


def export_dense(source: Path, path: Path) -> None:
    """Write safetensors that the dense model's `load_state_dict` takes. Ties become copies."""
    manifest, parts = container.read(source)
    for name, spec in manifest.layers.items():
        if spec.settings.get("activations"):
            raise ValueError(
                f"{name!r} takes the signs of its input, as no state dict can; export to ONNX"
            )
    with replacing(path) as file:
        state = decompress(filled(stand_in(manifest), manifest, parts, source)).state_dict()
        _pack_attention(state, manifest)
        copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in state.items()}
        del state
        file.write(serialise(copies, {"format": "pt"}))
