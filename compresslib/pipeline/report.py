"""Where a model's bytes and errors are."""

from collections import defaultdict
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.text import Text
from torch import nn

from ..nn.notes import Note
from ..quantize.methods import Dense
from ..storage.container import file_bytes
from ..storage.describe import describe
from ..storage.manifest import Entry, LayerSpec, Manifest, dtype_named
from .sizes import format_size
from .tables import Printable, table


@dataclass
class LayerReport:
    name: str
    method: str
    weights: int
    file_bytes: int
    memory_bytes: int
    error: float | None  # relative error of its output, or with no samples of its weights
    samples: int
    note: str
    uncoded_bytes: int  # what `file_bytes` would be without Huffman coding


@dataclass(repr=False)
class Report(Printable):
    layers: list[LayerReport]
    file_bytes: int
    memory_bytes: int
    float32_bytes: int
    ratio: float
    samples: int  # used for calibration
    samples_offered: int
    uncoded_bytes: int

    def __rich__(self) -> RenderableType:
        rows = [
            (
                layer.name or "(model)",
                layer.method,
                f"{8 * layer.file_bytes / max(1, layer.weights):.2f}",
                format_size(layer.file_bytes),
                format_size(layer.memory_bytes),
                "" if layer.error is None else f"{layer.error:.1%}",
                str(layer.samples or ""),
                layer.note,
            )
            for layer in self.layers
        ]
        file_rest = self.file_bytes - sum(layer.file_bytes for layer in self.layers)
        memory_rest = self.memory_bytes - sum(layer.memory_bytes for layer in self.layers)
        rows.append(
            ("(the rest)", "", "", format_size(file_rest), format_size(memory_rest), "", "", "")
        )
        calibration = f"Calibrated on {self.samples} samples" if self.samples else "Not calibrated"
        if self.samples < self.samples_offered:
            calibration += f", a seeded subset of {self.samples_offered} that fits in memory"
        saved = self.uncoded_bytes - self.file_bytes
        coding = f" Huffman coding saves {format_size(saved)}." if saved else ""
        summary = (
            f"File {format_size(self.file_bytes)} ({self.file_bytes} bytes), {self.ratio:.1f}x "
            f"smaller than float32; {format_size(self.memory_bytes)} in memory.{coding}"
            f"\n{calibration}."
        )
        headers = "Layer", "Method", "Bits", "File", "Memory", "Error", "Samples", "Note"
        return Group(table(headers, rows, left=(0, 1, 7)), Text(summary))


def _cause(spec: LayerSpec | None, note: Note) -> str:
    if spec is None or note.reason:
        return note.reason
    if spec.settings.get("frozen") is False:
        return "holds latent weights until it is frozen"
    if spec.settings.get("centre"):
        return "centres its inputs, which might otherwise all be +1"
    if note.scarce:
        return "saw fewer rows than it has inputs: relies partly on its weights"
    if note.silent_inputs:
        return f"{note.silent_inputs} inputs never varied: clustered on their weights"
    if note.samples == 0:
        return "too little calibration data reached it: clustered on its weights"
    return ""


def _remark(spec: LayerSpec | None, note: Note, weight: Entry) -> str:
    cause = _cause(spec, note)
    others = [name.rpartition(".")[0] for name in weight.names[1:]]
    sharing = f"shared with {', '.join(others)}" if others and "shares" not in cause else ""
    return "; ".join(filter(None, [cause, sharing]))


def _float32_bytes(entry: Entry) -> int:
    dtype = dtype_named(entry.dtype)
    return entry.count * (4 if dtype.is_floating_point else dtype.itemsize)


def report_of(manifest: Manifest, size: int | None = None) -> Report:
    """`size` is that of an existing file, which an earlier release may have written."""
    owned: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in manifest.tensors:
        module, _, name = entry.names[0].rpartition(".")
        owned[module][name] = entry
    facts = manifest.facts

    layers = []
    float32_bytes = sum(map(_float32_bytes, manifest.tensors))
    for name, entries in owned.items():
        spec, note = manifest.layers.get(name), manifest.notes.get(name, Note())
        matrices = [entry for entry in entries.values() if len(entry.shape) > 1]
        if spec and not matrices:  # its weight is another layer's, and is counted there
            continue
        if spec:
            method, weights = note.method or str(spec.method), spec.weights
            coded = sum(_float32_bytes(entry) for key, entry in entries.items() if key != "bias")
            float32_bytes += 4 * weights - coded
        elif matrices:
            narrow = matrices[0].stored != matrices[0].dtype
            method = str(Dense(dtype_named(str(matrices[0].stored)) if narrow else None))
            weights = sum(entry.count for entry in matrices)
        else:
            continue
        stored = sum(entry.stored_bytes for entry in entries.values())
        memory = sum(entry.memory_bytes for entry in entries.values())
        layers.append(
            LayerReport(
                name,
                method,
                weights,
                stored,
                memory,
                note.error,
                note.samples or 0,
                _remark(spec, note, matrices[0]),
                sum(entry.uncoded_bytes for entry in entries.values()),
            )
        )

    size = size or file_bytes(manifest)
    memory = sum(entry.memory_bytes for entry in manifest.tensors)
    return Report(
        layers,
        size,
        memory,
        float32_bytes,
        float32_bytes / size,
        facts.get("samples", 0),
        facts.get("offered", 0),
        size + sum(entry.uncoded_bytes - entry.stored_bytes for entry in manifest.tensors),
    )


def report(model: nn.Module) -> Report:
    """Each layer's method, bytes and error. `file_bytes` is exactly what `save` writes."""
    return report_of(describe(model)[0])
