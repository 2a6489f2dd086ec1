"""Saving a model, and loading it into a skeleton."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.activations import takes_signs
from ..nn.layer import CompressedLayer
from ..nn.notes import set_note
from ..nn.swap import allocate, leave_nested_path, replace
from . import architectures, bits, container, huffman
from .describe import describe
from .fitting import fitted_twins, named_as_in, slots_of, split_attention
from .manifest import Entry, Manifest, dtype_named
from .state import State, load_state


def _check_codes(indices: Tensor, layer: Any, name: str) -> None:
    levels = layer.coding.levels
    if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < levels:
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
        indices = huffman.decode(data, entry.count, int(entry.stored), entry.group)
        return indices.view(entry.shape).to(bits.index_dtype(int(entry.stored)))
    if isinstance(entry.stored, int):
        return bits.unpack(data, entry.count, entry.stored).view(entry.shape)
    if entry.stored == "bool" and (data > 1).any():
        raise ValueError("a bool is neither 0 nor 1")
    values = torch.empty(entry.count, dtype=dtype_named(entry.stored))
    values.view(torch.uint8).copy_(data.repeat(entry.count) if entry.uniform else data)
    tensor = values.view(entry.shape).to(dtype_named(entry.dtype))
    return tensor.contiguous(memory_format=torch.channels_last) if entry.channels_last else tensor


def _cpu_by_default() -> AbstractContextManager[Any]:
    """Undoes a caller's `with torch.device("meta")`. Any such mode slows every call of torch."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write `model` losslessly. If that fails, a file that was already at `path` is left whole."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device, and has no values to save")
    for name, module in model.named_modules():
        if takes_signs(module):
            raise ValueError(
                f"{name!r} takes the signs of its input by a hook, which a file cannot hold; "
                "save the binary model that it was decompressed from"
            )
    with _cpu_by_default():
        manifest, sources = describe(model)
        manifest.check()
        parts = map(_encode, manifest.tensors, sources)
        payload = torch.cat([torch.empty(0, dtype=torch.uint8), *parts])
        container.write(Path(path), manifest, payload)


def _device_of(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


@contextmanager
def _blaming(path: Path, fault: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} {fault}: {error}") from None


def _named_model(manifest: Manifest, path: Path) -> nn.Module:
    if "architecture" not in manifest.facts:
        raise ValueError(f"{path} does not name an architecture; pass the model to load into")
    # The classifier is built at the size that the file asks for, so it must hold one that large.
    classes = manifest.facts["architecture"].get("classes")
    if classes and not any(entry.count and classes in entry.shape for entry in manifest.tensors):
        raise ValueError(f"{path} claims {classes} classes, and holds no tensor of that size")
    blocks = {name: spec.settings.get("block", 1) for name, spec in manifest.layers.items()}
    values = sum(e.count * blocks.get(e.names[0].rpartition(".")[0], 1) for e in manifest.tensors)
    try:
        return architectures.build(manifest.facts, len(manifest.tensors), values)
    except ValueError as error:
        raise ValueError(
            f"cannot build the model that {path} names: {error}; pass the model to load into"
        ) from None


def _state(manifest: Manifest, parts: list[Tensor], slots: dict[str, Any]) -> State:
    state: State = {}
    for entry, data in zip(manifest.tensors, parts, strict=True):
        name = entry.names[0]
        try:
            tensor, slot = _decode(entry, data), slots[name]
        except (ValueError, NotImplementedError) as error:
            raise ValueError(f"cannot decode {name!r}: {error}") from None
        if isinstance(slot, CompressedLayer) and slot.coding:
            _check_codes(tensor, slot, name)
            slot.set_indices(tensor)
            tensor = getattr(slot, slot.coding.name)
        elif isinstance(slot, Tensor):
            tensor = tensor.to(_device_of(slot))
            if isinstance(slot, nn.Parameter):  # one object for all of its names keeps it tied
                tensor = nn.Parameter(tensor, slot.requires_grad)
        state |= dict.fromkeys(entry.names, tensor)
    return state


@contextmanager
def _swapped(model: nn.Module, twins: Mapping[nn.Module, nn.Module]) -> Iterator[nn.Module]:
    """The model with its twins. An error, as from a hook of its own, puts back all that it had."""
    slots: list[Any] = [own for m in model.modules() for own in (m._parameters, m._buffers)]
    contents = [dict(own) for own in slots]
    try:
        yield replace(model, twins)
    except BaseException:
        replace(model, {twin: layer for layer, twin in twins.items()})
        for own, content in zip(slots, contents, strict=True):
            own.update(content)
        raise


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Fill `model` from the file, swapping in its compressed layers, and return it.

    `model` may be on the meta device, and may be left out if the file names its architecture.
    It is unchanged after an error. Tensors take the file's dtypes and the model's devices, and
    modules that were saved in eval mode are put in it.
    """
    with _cpu_by_default():
        return _load(Path(path), model)


def _load(path: Path, model: nn.Module | None) -> nn.Module:
    manifest, parts = container.read(path)
    model = _named_model(manifest, path) if model is None else model
    with _blaming(path, "does not fit this model"):
        splits = split_attention(manifest, model)
    with _swapped(model, splits) as model:
        model = filled(model, manifest, parts, path)
    leave_nested_path(model)
    return model


def filled(model: nn.Module, manifest: Manifest, parts: list[Tensor], path: Path) -> nn.Module:
    """As `load`, with the contents of the file at `path`, and with attention already split."""
    with _blaming(path, "does not fit this model"):
        manifest = named_as_in(model, manifest)
        twins = fitted_twins(manifest, model)
    for layer, twin in twins.items():
        allocate(twin, _device_of(next(layer.parameters())))
    with _blaming(path, "is malformed"):
        state = _state(manifest, parts, slots_of(model, twins))

    with _swapped(model, twins) as model:
        before = model.state_dict(keep_vars=True)
        load_state(model, state, assign=True)
        after = model.state_dict(keep_vars=True)
    replace(model, {tensor: after[name] for name, tensor in before.items()})  # the model's aliases
    training: dict[str, bool] = {}
    for name, module in model.named_modules():
        set_note(module, manifest.notes.get(name))
        training[name] = manifest.training.get(name, training.get(name.rpartition(".")[0], True))
        module.training &= training[name]
    return model
