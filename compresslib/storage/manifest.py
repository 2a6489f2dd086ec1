"""The description of a model that heads its file: every tensor, compressed layer and note."""

import json
import math
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from ..nn.notes import Note
from ..quantize.methods import PQ, Binary
from . import schema
from .architectures import check_facts
from .bits import packed_bytes
from .huffman import WIDEST_SYMBOL

VERSION = 4
_MOST_BYTES = 64 << 20  # of JSON
_MOST_DIMENSIONS, _MOST_ELEMENTS = 64, 1 << 48
_HALVES = torch.float16, torch.bfloat16
_SETTINGS = {
    "codebook": dict.fromkeys(("block", "centroids"), int),
    "binary": dict.fromkeys(("activations", "stochastic", "centre", "frozen"), bool),
}


def qualified(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def uncompiled(module: str) -> str:
    """A module's name without the steps that `torch.compile`'s wrappers add."""
    return ".".join(part for part in module.split(".") if part != "_orig_mod")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith(("qint", "quint")):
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
    group: int = 0  # codes in each Huffman symbol; 0 where they are bit-packed
    coded_bytes: int = 0  # of the Huffman table and stream
    uniform: bool = False  # one value stands for all

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def memory_bytes(self) -> int:
        return self.resident_bytes or self.count * dtype_named(self.dtype).itemsize

    @property
    def uncoded_bytes(self) -> int:
        """What it would take without Huffman coding."""
        if isinstance(self.stored, int):
            return packed_bytes(self.count, self.stored)
        return (1 if self.uniform else self.count) * dtype_named(self.stored).itemsize

    @property
    def stored_bytes(self) -> int:
        return self.coded_bytes if self.group else self.uncoded_bytes

    def check(self) -> None:
        if not self.names:
            raise ValueError("a tensor has no name")
        name, dtype = self.names[0], dtype_named(self.dtype)
        sizes = self.shape[: _MOST_DIMENSIONS + 1]
        if len(sizes) > _MOST_DIMENSIONS or math.prod(filter(None, sizes)) > _MOST_ELEMENTS:
            raise ValueError(f"{name!r} claims the shape {sizes}, which is beyond the limits")
        if isinstance(self.stored, int):
            valid = len(self.shape) == 2 and 0 < self.stored * max(1, self.group) <= WIDEST_SYMBOL
        else:
            narrowed = dtype_named(self.stored) in _HALVES
            valid = self.stored == self.dtype or (narrowed and dtype.is_floating_point)
            valid &= not self.group and (len(self.shape) == 4 or not self.channels_last)
        if not valid or bool(self.group) != bool(self.coded_bytes):
            raise ValueError(f"no tensor is stored as {self}")
        # Each symbol takes a bit or more.
        if self.group and self.count > 8 * self.coded_bytes * self.group:
            raise ValueError(f"{name!r} claims the shape {sizes} in only {self.coded_bytes} bytes")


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
        fields = asdict(self)
        return fields.pop("settings") | fields

    @classmethod
    def decode(
        cls,
        kind: Any,
        options: Any,
        weights: Any,
        representation: Any = "codebook",
        **settings: Any,
    ) -> "LayerSpec":
        if {name: type(value) for name, value in settings.items()} != _SETTINGS.get(representation):
            raise ValueError(f"no {representation!r} layer has the settings {settings}")
        fields = {"kind": kind, "options": options, "weights": weights, "settings": settings}
        spec = schema.build(cls, fields | {"representation": representation})
        _ = spec.method  # which checks the ranges
        return spec


def _note(precision: dict[str, str], **fields: Any) -> Note:
    dtypes = {name: dtype_named(dtype) for name, dtype in precision.items()}
    if not all(dtype in _HALVES for dtype in dtypes.values()):
        raise ValueError(f"tensors are not rounded to {precision}")
    return schema.build(Note, fields | {"precision": dtypes})


def _inflated(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    text = inflater.decompress(data, _MOST_BYTES)
    if not inflater.eof or inflater.unused_data:
        raise ValueError(f"it is not one zlib stream of under {_MOST_BYTES >> 20} MiB")
    return text


@dataclass
class Manifest:
    tensors: list[Entry] = field(default_factory=list)
    layers: dict[str, LayerSpec] = field(default_factory=dict)
    notes: dict[str, Note] = field(default_factory=dict)
    # Whether a module is in training mode, for the root and those that differ from their parents.
    training: dict[str, bool] = field(default_factory=dict)
    attention: list[str] = field(default_factory=list)  # the modules whose projections are split

    @property
    def facts(self) -> dict[str, Any]:
        """What the root's note says about the model as a whole."""
        return self.notes.get("", Note()).model

    def renamed(self, rename: Callable[[str], str]) -> "Manifest":
        """With other names for its modules. A wrapper and its module may get the same."""

        def of_tensor(name: str) -> str:
            module, _, own = name.rpartition(".")
            return name if (new := rename(module)) == module else qualified(new, own)

        notes: dict[str, Note] = {}
        for name, note in self.notes.items():
            outer = notes.get(rename(name), note)
            notes[rename(name)] = replace(note, model=outer.model or note.model)
        return Manifest(
            [replace(entry, names=list(map(of_tensor, entry.names))) for entry in self.tensors],
            {rename(name): spec for name, spec in self.layers.items()},
            notes,
            {rename(name): mode for name, mode in self.training.items()},
            list(map(rename, self.attention)),
        )

    def encode(self) -> bytes:
        content = asdict(self)
        content["layers"] = {name: spec.encode() for name, spec in self.layers.items()}
        for note in content["notes"].values():
            note["precision"] = {name: dtype_name(d) for name, d in note["precision"].items()}
        text = json.dumps(content, separators=(",", ":")).encode()
        if len(text) >= _MOST_BYTES:
            raise ValueError(f"the model's description is beyond {_MOST_BYTES >> 20} MiB")
        return zlib.compress(text, 9)

    @classmethod
    def decode(cls, data: bytes, version: int = VERSION) -> "Manifest":
        """Raises ValueError unless every value has the right type and is within the limits."""
        try:
            content = json.loads(_inflated(data).decode())
            manifest = cls(
                [schema.build(Entry, entry) for entry in content["tensors"]],
                {name: LayerSpec.decode(**spec) for name, spec in content["layers"].items()},
                {name: _note(**note) for name, note in content["notes"].items()},
                content["training"],
                content["attention"] if version > 3 else [],
            )
        except (TypeError, KeyError, AttributeError, RecursionError, zlib.error) as error:
            raise ValueError(f"{type(error).__name__}: {error}") from None
        manifest.check(version)
        return manifest

    def check(self, version: int = VERSION) -> None:
        schema.check(self.training, dict[str, bool], "training")
        schema.check(self.attention, list[str], "attention")
        check_facts(self.facts)
        for entry in self.tensors:
            entry.check()
            module, _, name = entry.names[0].rpartition(".")
            # The codes beside them take room, and so put a limit on how many there can be.
            beside_codes = module in self.layers and self.layers[module].weights
            if entry.uniform and not (name == "scales" and beside_codes):
                raise ValueError(f"{entry.names[0]!r} cannot be stored as one value")
        names = [name for entry in self.tensors for name in entry.names]
        if len(set(names)) < len(names):
            raise ValueError("two tensors have the same name")
        # Before version 3 the checksum left out the header, so the content vouches for it.
        binary = any(spec.representation == "binary" for spec in self.layers.values())
        newer = any(entry.group or entry.uniform for entry in self.tensors)
        if version < 3 and (version != 1 + binary or newer):
            raise ValueError(f"it is not of version '{version}', as the header claims")
