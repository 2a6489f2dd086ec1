"""Makes the manifest of a model."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.attention import SplitAttention
from ..nn.codebook import CodebookLayer
from ..nn.layer import CompressedLayer, Conv2dShell
from ..nn.notes import note_of
from ..quantize.methods import code_bits
from .architectures import up_to_date
from .huffman import Packing, smallest_packing
from .manifest import Entry, LayerSpec, Manifest, dtype_name, uncompiled


def plain_options(options: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments as JSON gives them back."""
    plain: dict[str, Any] = json.loads(json.dumps(options, default=int))
    return plain


def _is_uniform(scales: Tensor) -> bool:
    # Zeros are left out: they have signs, and are what a layer holds before it is filled.
    return (
        len(scales) > 1 and not scales.is_meta and bool(scales[0] and (scales == scales[0]).all())
    )


def _describe_codes(entry: Entry, layer: Any, planned_bytes: int | None) -> None:
    bits = code_bits(layer.coding.levels)
    entry.shape, entry.stored = list(layer.coding.shape), bits
    entry.channels_last = isinstance(layer, Conv2dShell) and layer.channels_last
    # Training changes the signs of a binary layer, and should not change the size of its file.
    if not isinstance(layer, CodebookLayer) or layer.codes.is_meta:
        return
    if planned_bytes is None:
        packing = smallest_packing(layer.indices(), bits)
    else:
        packing = Packing(1, planned_bytes)
    if packing.bytes < entry.uncoded_bytes:
        entry.group, entry.coded_bytes = packing


def describe(
    model: nn.Module, planned: Mapping[str, int] | None = None
) -> tuple[Manifest, list[Tensor | CompressedLayer]]:
    """The model's manifest, and for each entry its tensor, or the layer whose codes it is.

    For a model that has no codes yet, `planned` has their bytes by the name of each codebook layer.
    """
    manifest = Manifest()
    owners: dict[int, CompressedLayer] = {}
    sizes = {model.get_submodule(name): size for name, size in (planned or {}).items()}
    precision: dict[int, torch.dtype] = {}
    uniform: set[int] = set()
    for name, module in model.named_modules():
        if not name or module.training != model.get_submodule(name.rpartition(".")[0]).training:
            manifest.training[name] = module.training
        if note := note_of(module):
            if planned is None:
                facts = up_to_date(note.model, getattr(module, "_orig_mod", module))
                note = replace(note, model=facts)
            manifest.notes[name] = note
            precision |= {id(getattr(module, key)): d for key, d in note.precision.items()}
        if isinstance(module, SplitAttention):
            manifest.attention.append(name)
        if isinstance(module, CompressedLayer):
            manifest.layers[name] = LayerSpec(
                module.dense_type.__name__,
                plain_options(module.options_of(module)),
                module.representation,
                module.settings,
                module.rows * module.columns,
            )
            if module.coding:
                owners.setdefault(id(getattr(module, module.coding.name)), module)
            if isinstance(module, CodebookLayer) and module.columns and _is_uniform(module.scales):
                uniform.add(id(module.scales))

    entries: dict[int, Entry] = {}
    sources: list[Tensor | CompressedLayer] = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"cannot store {name!r}: a file holds ordinary dense tensors alone")
        if id(tensor) in entries:
            entries[id(tensor)].names.append(name)
            continue
        dtype = dtype_name(tensor.dtype)
        entry = Entry([name], list(tensor.shape), dtype, dtype)
        if (layer := owners.get(id(tensor))) and layer.coding:
            entry.resident_bytes = tensor.nbytes
            _describe_codes(entry, layer, sizes.get(layer))
        else:
            narrow = precision.get(id(tensor))
            if narrow and not tensor.is_meta and torch.equal(tensor.to(narrow).to(tensor), tensor):
                entry.stored = dtype_name(narrow)
            entry.uniform = id(tensor) in uniform
            in_place = tensor.is_contiguous(memory_format=torch.channels_last)
            entry.channels_last = in_place and not tensor.is_contiguous()
        entries[id(tensor)] = entry
        sources.append(layer or tensor)
    manifest.tensors = list(entries.values())
    return manifest.renamed(uncompiled), sources
