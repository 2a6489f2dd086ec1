"""The description of a model that heads its file: every tensor, compressed layer and note."""

import json
import math
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.layer import CompressedLayer, Conv2dShell
from ..nn.notes import Note, note_of
from ..quantize.methods import PQ, Binary, code_bits
from .bits import packed_bytes

_MOST_BYTES = 64 << 20  # of JSON
_SETTINGS = {
    "codebook": dict.fromkeys(("block", "centroids"), int),
    "binary": dict.fromkeys(("activations", "stochastic", "centre", "frozen"), bool),
}


def qualified(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


@dataclass
class Entry:
    """One tensor of the payload. For a layer's codes or bits, `shape` is that of its indices."""

    names: list[str]  # several where it is shared
    shape: list[int]
    dtype: str  # in memory
    stored: str | int  # a dtype, or the bits of each code
    channels_last: bool = False
    resident_bytes: int = 0  # of codes in memory, where kernels choose the layout

    @property
    def memory_bytes(self) -> int:
        return self.resident_bytes or math.prod(self.shape) * dtype_named(self.dtype).itemsize

    @property
    def stored_bytes(self) -> int:
        count = math.prod(self.shape)
        if isinstance(self.stored, int):
            return packed_bytes(count, self.stored)
        return count * dtype_named(self.stored).itemsize


@dataclass
class LayerSpec:
    """The constructor call of a compressed layer."""

    kind: str
    options: dict[str, Any]  # torch's own
    representation: str
    settings: dict[str, Any]
    weights: int  # how many it stands for

    @property
    def method(self) -> PQ | Binary:
        if self.representation == "codebook":
            return PQ(**self.settings)
        return Binary(self.settings["activations"], self.settings["stochastic"])

    def encode(self) -> dict[str, Any]:
        fields = {"kind": self.kind, "options": self.options, **self.settings}
        if self.representation != "codebook":  # which is all that version 1 knows
            fields["representation"] = self.representation
        return fields | {"weights": self.weights}

    @classmethod
    def decode(
        cls,
        kind: str,
        options: dict[str, Any],
        weights: int,
        representation: str = "codebook",
        **settings: Any,
    ) -> "LayerSpec":
        if {name: type(value) for name, value in settings.items()} != _SETTINGS.get(representation):
            raise ValueError(f"no {representation!r} layer has the settings {settings}")
        return cls(kind, options, representation, settings, weights)


@dataclass
class Manifest:
    tensors: list[Entry] = field(default_factory=list)
    layers: dict[str, LayerSpec] = field(default_factory=dict)
    notes: dict[str, Note] = field(default_factory=dict)
    # Whether a module is in training mode, for the root and those that differ from their parents.
    training: dict[str, bool] = field(default_factory=dict)

    @property
    def facts(self) -> dict[str, Any]:
        """What the root's note says about the model as a whole."""
        return self.notes.get("", Note()).model

    @property
    def version(self) -> int:
        """The earliest version of the format that can hold it, so that most releases open it."""
        return 2 if any(spec.representation == "binary" for spec in self.layers.values()) else 1

    def encode(self) -> bytes:
        content = asdict(self)
        content["layers"] = {name: spec.encode() for name, spec in self.layers.items()}
        for note in content["notes"].values():
            note["precision"] = {name: _dtype_name(d) for name, d in note["precision"].items()}
        return zlib.compress(json.dumps(content, separators=(",", ":")).encode(), 9)

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        content = json.loads(zlib.decompressobj().decompress(data, _MOST_BYTES))
        for note in content["notes"].values():
            note["precision"] = {name: dtype_named(d) for name, d in note["precision"].items()}
        return cls(
            [Entry(**entry) for entry in content["tensors"]],
            {name: LayerSpec.decode(**spec) for name, spec in content["layers"].items()},
            {name: Note(**note) for name, note in content["notes"].items()},
            dict(content["training"]),
        )


def plain_options(options: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments as JSON gives them back."""
    plain: dict[str, Any] = json.loads(json.dumps(options, default=int))
    return plain


def describe(model: nn.Module) -> tuple[Manifest, list[Tensor | CompressedLayer]]:
    """The model's manifest, and for each entry its tensor, or the layer whose codes it is."""
    manifest = Manifest()
    owners: dict[int, CompressedLayer] = {}
    precision: dict[int, torch.dtype] = {}
    for name, module in model.named_modules():
        if not name or module.training != model.get_submodule(name.rpartition(".")[0]).training:
            manifest.training[name] = module.training
        if note := note_of(module):
            manifest.notes[name] = note
            precision |= {id(getattr(module, key)): d for key, d in note.precision.items()}
        if isinstance(module, CompressedLayer):
            manifest.layers[name] = LayerSpec(
                module.dense_type.__name__,
                plain_options(module.options_of(module)),
                module.representation,
                module.settings,
                module.rows * module.columns,
            )
            if module.coding:
                owners[id(getattr(module, module.coding.name))] = module

    entries: dict[int, Entry] = {}
    sources: list[Tensor | CompressedLayer] = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"cannot store {name!r}: a file holds ordinary dense tensors alone")
        if id(tensor) in entries:
            entries[id(tensor)].names.append(name)
            continue
        dtype = _dtype_name(tensor.dtype)
        entry = Entry([name], list(tensor.shape), dtype, dtype)
        if (layer := owners.get(id(tensor))) and layer.coding:
            entry.shape, entry.stored = list(layer.coding.shape), code_bits(layer.coding.levels)
            entry.resident_bytes = tensor.nbytes
            entry.channels_last = isinstance(layer, Conv2dShell) and layer.channels_last
        else:
            narrow = precision.get(id(tensor))
            if narrow and not tensor.is_meta and torch.equal(tensor.to(narrow).to(tensor), tensor):
                entry.stored = _dtype_name(narrow)
            in_place = tensor.is_contiguous(memory_format=torch.channels_last)
            entry.channels_last = in_place and not tensor.is_contiguous()
        entries[id(tensor)] = entry
        sources.append(layer or tensor)
    manifest.tensors = list(entries.values())
    return manifest, sources
