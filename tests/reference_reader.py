"""A slow reader that follows docs/file-format.md, and shares no code with compresslib."""

import hashlib
import json
import math
import zlib

import torch


def split(data):
    """The header's bytes, the version, and the three tensors' bytes by name."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    version = int(header.pop("__metadata__")["compresslib"])
    parts = {name: data[start:][slice(*part["data_offsets"])] for name, part in header.items()}
    return data[:start], version, parts


def unpacked(data, count, bits):
    number = int.from_bytes(data, "little")
    return [number >> place * bits & (1 << bits) - 1 for place in range(count)]


def huffman_decoded(data, count, bits, group):
    inflater = zlib.decompressobj(-15)
    lengths = inflater.decompress(data)
    words, word, previous = {}, 0, 0
    for length, symbol in sorted((n, symbol) for symbol, n in enumerate(lengths) if n):
        word <<= length - previous
        words[f"{word:0{length}b}"], word, previous = symbol, word + 1, length
    indices, pending = [], ""
    for bit in "".join(f"{byte:08b}" for byte in inflater.unused_data[24:]):
        if (pending := pending + bit) in words:
            indices += unpacked(words[pending].to_bytes(2, "little"), group, bits)
            pending = ""
    return indices[:count]


def read(data):
    """The manifest and the tensors by name, with indices for `codes` and `bits`."""
    header, version, parts = split(data)
    covered = (header if version > 2 else b"") + parts["manifest"] + parts["payload"]
    assert hashlib.sha256(covered).digest() == parts["checksum"]
    manifest, payload, tensors = (
        json.loads(zlib.decompress(parts["manifest"])),
        parts["payload"],
        {},
    )
    for entry in manifest["tensors"]:
        count, stored = math.prod(entry["shape"]), entry["stored"]
        if entry.get("group"):
            size = entry["coded_bytes"]
            values = torch.tensor(huffman_decoded(payload[:size], count, stored, entry["group"]))
        elif isinstance(stored, int):
            size = math.ceil(count * stored / 8)
            values = torch.tensor(unpacked(payload[:size], count, stored))
        else:
            dtype = getattr(torch, stored)
            size = (1 if entry.get("uniform") else count) * dtype.itemsize
            values = torch.empty(size // dtype.itemsize, dtype=dtype)
            values.view(torch.uint8).copy_(torch.tensor(list(payload[:size]), dtype=torch.uint8))
            values = values.expand(count).to(getattr(torch, entry["dtype"]))
        tensors |= dict.fromkeys(entry["names"], values.reshape(entry["shape"]))
        payload = payload[size:]
    assert not payload
    return manifest, tensors


def weight(manifest, tensors, layer):
    """A compressed layer's weight, with its values in torch's order."""
    spec, prefix = manifest["layers"][layer], layer and f"{layer}."
    own = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    if spec.get("representation", "codebook") == "codebook":
        rows = own["codebook"][own["codes"]].flatten(1)
        rows = rows[:, : spec["weights"] // len(rows)] * own["scales"][:, None]
        if spec["kind"].startswith("ConvTranspose"):
            groups, taps = spec["options"]["groups"], math.prod(spec["options"]["kernel_size"])
            return rows.view(groups, len(rows) // groups, -1, taps).transpose(1, 2)
        return rows.T if spec["kind"] == "Conv1D" else rows
    if spec["frozen"]:
        return (1 - 2 * own["bits"]) * own["scales"][:, None]
    latent = own["latent"].flatten(1)
    return torch.where(latent < 0, -1, 1) * (own["gains"] * latent.abs().mean(1))[:, None]
