"""Checks that a file fits a skeleton, without changing that or taking memory."""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn.attention import SplitAttention
from ..nn.behaviour import adds_behaviour
from ..nn.layer import CompressedLayer, Conv2dShell
from ..nn.swap import compressed_type, has_own_behaviour, twin_of
from ..quantize.methods import code_bits
from .describe import plain_options
from .manifest import Manifest, dtype_named, qualified, uncompiled

type Twins = dict[nn.Module, CompressedLayer]
_CALL_HOOKS = "_forward_", "_backward_", "_is_full_backward_hook"


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def named_as_in(model: nn.Module, manifest: Manifest) -> Manifest:
    """Either may be compiled where the other is not. Earlier releases saved the wrappers' names."""
    names = {uncompiled(name): name for name, _ in model.named_modules(remove_duplicate=False)}
    renamed = manifest.renamed(lambda name: names.get(uncompiled(name), name))
    renamed.check()  # two names may have become one
    return renamed


def _check_unwrapped(name: str) -> None:
    if name.rpartition(".")[2] == "_orig_mod":  # whose wrapper would go on calling the old one
        raise ValueError(f"the layer {name!r} is compiled by itself; compile it after loading")


def split_attention(manifest: Manifest, model: nn.Module) -> dict[nn.Module, nn.Module]:
    """What takes the place of each attention module that the file holds in parts."""
    modules = {uncompiled(name): (name, module) for name, module in model.named_modules()}
    splits: dict[nn.Module, nn.Module] = {}
    for name in manifest.attention:
        own_name, module = modules.get(name, (name, None))
        if isinstance(module, SplitAttention):
            continue
        plain = nn.MultiheadAttention
        if not isinstance(module, plain) or adds_behaviour(module, plain):
            raise ValueError(
                f"the file has a plain MultiheadAttention at {name!r}, unlike the model"
            )
        _check_unwrapped(own_name)
        splits[module] = SplitAttention.of(module)
    return splits


def _twins(manifest: Manifest, model: nn.Module) -> Twins:
    """An empty compressed layer for each that the file holds, by the layer that it will replace."""
    modules, twins = dict(model.named_modules()), {}
    channels_last = {e.names[0].rpartition(".")[0] for e in manifest.tensors if e.channels_last}
    for name, spec in manifest.layers.items():
        layer = modules.get(name)
        kind = None if layer is None else compressed_type(layer, spec.representation)
        if layer is None or kind is None or kind.dense_type.__name__ != spec.kind:
            found = "nothing" if layer is None else f"a {type(layer).__name__}"
            raise ValueError(f"the file has a {spec.kind} at {name!r}, and the model has {found}")
        _check_unwrapped(name)
        if not isinstance(layer, CompressedLayer) and has_own_behaviour(layer):
            raise ValueError(f"{name!r} is a {type(layer).__name__}, whose behaviour would be lost")
        if (options := plain_options(kind.options_of(layer))) != spec.options:
            raise ValueError(f"{name!r} has {spec.options} in the file, and {options} in the model")
        twin = twins[layer] = twin_of(layer, spec.representation, spec.settings, "meta", None)
        if isinstance(layer, CompressedLayer) or "weight" in layer._parameters:
            # Without such a parameter a hook makes the weight, as pruning's does. The dicts are
            # shared, so that their handles still work.
            vars(twin).update({k: v for k, v in vars(layer).items() if k.startswith(_CALL_HOOKS)})
        if spec.weights != twin.rows * twin.columns:
            raise ValueError(f"{name!r} cannot have {spec.weights} weights")
        if isinstance(twin, Conv2dShell):
            twin.channels_last = name in channels_last
    return twins


def slots_of(model: nn.Module, twins: Twins) -> dict[str, Any]:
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


def _check_tensors(manifest: Manifest, model: nn.Module, slots: dict[str, Any]) -> None:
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
        if not coded and (not isinstance(slot, Tensor) or nn.parameter.is_lazy(slot)):
            raise ValueError(f"{name!r} is lazy or not a tensor in the model")
        shape = list(slot.coding.shape if coded else slot.shape)
        if entry.shape != shape:
            raise ValueError(f"{name!r} is {entry.shape} in the file, and {shape} in the model")
        if coded:
            fitting = entry.stored == code_bits(slot.coding.levels)
            fitting &= getattr(slots[entry.names[0]], "coding", None) == slot.coding
        else:
            fitting = isinstance(entry.stored, str)
            fitting &= _kind(dtype_named(entry.dtype)) == _kind(slot.dtype)
        if not fitting:
            raise ValueError(f"{name!r} is stored as {entry.stored}, which does not suit the model")
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in slots and name not in model.state_dict():
            raise ValueError(
                f"no file holds the buffer {name!r}, so it cannot be on the meta device"
            )


def _check_notes(manifest: Manifest, model: nn.Module, twins: Twins) -> None:
    for name, module in model.named_modules():
        for key in manifest.notes[name].precision if name in manifest.notes else ():
            owner = twins.get(module, module)
            if owner._parameters.get(key, owner._buffers.get(key)) is None:
                raise ValueError(f"the file rounds {qualified(name, key)!r}, which the model lacks")


def fitted_twins(manifest: Manifest, model: nn.Module) -> Twins:
    """The file's compressed layers on the meta device, by the layers that they will replace."""
    twins = _twins(manifest, model)
    _check_tensors(manifest, model, slots_of(model, twins))
    _check_notes(manifest, model, twins)
    return twins
