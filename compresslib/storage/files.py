"""Saving a model, and loading it into a skeleton."""

import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.activations import takes_signs
from ..nn.layer import CompressedLayer, Conv2dShell
from ..nn.notes import set_note
from ..nn.swap import adds_behaviour, compressed_type, replace, twin_of
from ..quantize.methods import code_bits
from . import architectures, bits, container, huffman
from .describe import describe, plain_options
from .manifest import Entry, Manifest, dtype_named, qualified


def _check_codes(indices: Tensor, layer: Any, name: str) -> None:
    levels = layer.coding.levels
    if indices.numel() and (indices.min() < 0 or indices.max() >= levels):
        raise ValueError(f"{name!r} holds a code beyond its codebook of {levels}")


def _encode(entry: Entry, source: Tensor | CompressedLayer) -> Tensor:
    if isinstance(source, CompressedLayer):
        indices = source.indices()
        _check_codes(indices, source, entry.names[0])
        if entry.group:
            return huffman.encode(indices, int(entry.stored), entry.group)
        return bits.pack(indices, int(entry.stored))
    source = source[:1] if entry.uniform else source
    values = torch.empty(source.numel(), dtype=dtype_named(str(entry.stored)))
    values.view(source.shape).copy_(source.detach())
    return values.view(torch.uint8)


def _decode(entry: Entry, data: Tensor) -> Tensor:
    if entry.group:
        return huffman.decode(data, entry.count, int(entry.stored), entry.group).view(entry.shape)
    if isinstance(entry.stored, int):
        return bits.unpack(data, entry.count, entry.stored).view(entry.shape)
    values = torch.empty(entry.count, dtype=dtype_named(entry.stored))
    values.view(torch.uint8).copy_(data.repeat(entry.count) if entry.uniform else data)
    tensor = values.view(entry.shape).to(dtype_named(entry.dtype))
    return tensor.contiguous(memory_format=torch.channels_last) if entry.channels_last else tensor


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write `model` losslessly. If that fails, a file that was already at `path` is left whole."""
    for name, module in model.named_modules():
        if takes_signs(module):
            raise ValueError(
                f"{name!r} takes the signs of its input by a hook, which a file cannot hold; "
                "save the binary model that it was decompressed from"
            )
    manifest, sources = describe(model)
    parts = [
        _encode(entry, source) for entry, source in zip(manifest.tensors, sources, strict=True)
    ]
    container.write(Path(path), manifest, torch.cat([torch.empty(0, dtype=torch.uint8), *parts]))


def _device_of(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def _twins(manifest: Manifest, model: nn.Module) -> dict[nn.Module, CompressedLayer]:
    """An empty compressed layer for each that the file holds, by the layer that it will replace."""
    modules, twins = dict(model.named_modules()), {}
    channels_last = {e.names[0].rpartition(".")[0] for e in manifest.tensors if e.channels_last}
    for name, spec in manifest.layers.items():
        layer = modules.get(name)
        kind = None if layer is None else compressed_type(layer, spec.representation)
        if layer is None or kind is None or kind.dense_type.__name__ != spec.kind:
            found = "nothing" if layer is None else f"a {type(layer).__name__}"
            raise ValueError(f"the file has a {spec.kind} at {name!r}, and the model has {found}")
        if not isinstance(layer, CompressedLayer) and adds_behaviour(layer, kind.dense_type):
            raise ValueError(f"{name!r} is a {type(layer).__name__}, whose behaviour would be lost")
        if (options := plain_options(kind.options_of(layer))) != spec.options:
            raise ValueError(f"{name!r} has {spec.options} in the file, and {options} in the model")
        twin = twins[layer] = twin_of(layer, spec.representation, spec.settings, "meta", None)
        if isinstance(twin, Conv2dShell):
            twin.channels_last = name in channels_last
    return twins


def _slots(model: nn.Module, twins: dict[nn.Module, CompressedLayer]) -> dict[str, Any]:
    """What the model's state will hold after the swap: tensors, and for codes their layer."""
    slots: dict[str, Any] = dict(model.state_dict(keep_vars=True))
    for name, module in model.named_modules(remove_duplicate=False):
        if twin := twins.get(module):
            for key in module.state_dict():
                del slots[qualified(name, key)]
            slots |= twin.state_dict(prefix=qualified(name, ""), keep_vars=True)
            if twin.coding:
                slots[qualified(name, twin.coding.name)] = twin
    return slots


def _check_fit(manifest: Manifest, model: nn.Module, slots: dict[str, Any]) -> None:
    entries = {name: entry for entry in manifest.tensors for name in entry.names}
    for names, place in (entries.keys() - slots, "file"), (slots.keys() - entries, "model"):
        if names:
            raise ValueError(
                f"{len(names)} tensors are only in the {place}, such as {min(names)!r}"
            )
    first_names: dict[int, str] = {}
    for name, slot in slots.items():
        entry = entries[name]
        if entries[other := first_names.setdefault(id(slot), name)] is not entry:
            raise ValueError(f"{other!r} and {name!r} are tied in the model, but not in the file")
        coded = isinstance(slot, CompressedLayer)
        shape = list(slot.coding.shape if coded else slot.shape)
        if entry.shape != shape:
            raise ValueError(f"{name!r} is {entry.shape} in the file, and {shape} in the model")
        if coded:
            fitting = entry.stored == code_bits(slot.coding.levels)
        else:
            floating = dtype_named(entry.dtype).is_floating_point
            fitting = isinstance(entry.stored, str) and floating == slot.is_floating_point()
        if not fitting:
            raise ValueError(f"{name!r} is stored as {entry.stored}, which does not suit the model")
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in slots and name not in model.state_dict():
            raise ValueError(
                f"no file holds the buffer {name!r}, so it cannot be on the meta device"
            )


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Fill `model` from the file, swapping in its compressed layers, and return it.

    `model` may be on the meta device, and may be left out if the file names its architecture.
    It is unchanged after an error. Tensors take the file's dtypes and the model's devices, and
    modules that were saved in eval mode are put in it.
    """
    manifest, parts = container.read(Path(path))
    if model is None:
        if "architecture" not in manifest.facts:
            raise ValueError(f"{path} does not name an architecture; pass the model to load into")
        model = architectures.build(manifest.facts)
    try:
        twins = _twins(manifest, model)
        slots = _slots(model, twins)
        _check_fit(manifest, model, slots)
    except ValueError as error:
        raise ValueError(f"{path} does not fit this model: {error}") from None

    for layer, twin in twins.items():
        twin.to_empty(device=_device_of(next(layer.parameters())))
    slots = _slots(model, twins)
    state: Any = OrderedDict()
    for entry, data in zip(manifest.tensors, parts, strict=True):
        tensor, slot = _decode(entry, data), slots[entry.names[0]]
        if isinstance(slot, CompressedLayer) and slot.coding:
            _check_codes(tensor, slot, entry.names[0])
            slot.set_indices(tensor)
            tensor = getattr(slot, slot.coding.name)
        elif isinstance(slot, Tensor):
            tensor = tensor.to(_device_of(slot))
            if isinstance(slot, nn.Parameter):  # one object for all of its names keeps it tied
                tensor = nn.Parameter(tensor, slot.requires_grad)
        state |= dict.fromkeys(entry.names, tensor)

    model = replace(model, twins)
    state._metadata = model.state_dict()._metadata  # type: ignore[attr-defined]
    before = model.state_dict(keep_vars=True)
    model.load_state_dict(state, assign=True)
    after = model.state_dict(keep_vars=True)
    replace(model, {tensor: after[name] for name, tensor in before.items()})  # the model's aliases
    training: dict[str, bool] = {}
    for name, module in model.named_modules():
        set_note(module, manifest.notes.get(name))
        training[name] = manifest.training.get(name, training.get(name.rpartition(".")[0], True))
        module.training &= training[name]
    return model
