"""The safetensors file around a manifest and its payload. docs/file-format.md has the layout."""

import hashlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise
from torch import Tensor

from .atomic import replacing
from .manifest import VERSION, Manifest

# A single key, because safetensors writes several in an order that changes from run to run.
_VERSION_KEY = "compresslib"
_TENSORS = "checksum", "manifest", "payload"
# The header's numbers are padded to this length, so that a file's size is known before it exists.
_HEADER_BYTES = 288
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_START = 8 + _HEADER_BYTES


def _checksum(header: bytes, manifest: Tensor, payload: Tensor) -> bytes:
    digest = hashlib.sha256(header)
    for part in manifest, payload:
        digest.update(part.numpy().data)
    return digest.digest()


def file_bytes(manifest: Manifest) -> int:
    payload = sum(entry.stored_bytes for entry in manifest.tensors)
    return _START + _CHECKSUM_BYTES + len(manifest.encode()) + payload


def write(path: Path, manifest: Manifest, payload: Tensor) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the previous one whole."""
    head = torch.frombuffer(bytearray(manifest.encode()), dtype=torch.uint8)
    tensors = dict(zip(_TENSORS, (head.new_zeros(_CHECKSUM_BYTES), head, payload), strict=True))
    data = memoryview(serialise(tensors, {_VERSION_KEY: str(VERSION)}))
    body = 8 + int.from_bytes(data[:8], "little")
    header = _HEADER_BYTES.to_bytes(8, "little") + bytes(data[8:body]).rstrip().ljust(_HEADER_BYTES)
    with replacing(path) as file:
        # safetensors puts tensors of one dtype in order of name, so the checksum is first.
        file.writelines([header, _checksum(header, head, payload), data[body + _CHECKSUM_BYTES :]])


def _verified(path: Path) -> tuple[int, Tensor, Tensor]:
    """The version, and the bytes of the manifest and of the payload."""
    # Python's errors say more about a missing file than safetensors' do.
    with path.open("rb") as raw:
        header = raw.read(_START)
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY)
            if version is None:
                raise ValueError(f"{path} is a safetensors file, but compresslib did not write it")
            if version not in map(str, range(1, VERSION + 1)):
                raise ValueError(
                    f"{path} has format version {version!r}, and this release reads versions up "
                    f"to {VERSION}; upgrade compresslib"
                )
            slices = map(file.get_slice, _TENSORS)
            if sorted(file.keys()) != list(_TENSORS) or any(
                part.get_dtype() != "U8" or len(part.get_shape()) != 1 for part in slices
            ):
                raise ValueError(f"{path} is damaged: its tensors are not {', '.join(_TENSORS)}")
            checksum, head, payload = map(file.get_tensor, _TENSORS)
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file: {error}"
        ) from None
    if checksum.numpy().tobytes() != _checksum(header if int(version) > 2 else b"", head, payload):
        raise ValueError(f"{path} is damaged: its checksum does not match version {version!r}")
    return int(version), head, payload


def read(path: Path) -> tuple[Manifest, list[Tensor]]:
    """The manifest, and the bytes of each of its tensors."""
    version, head, payload = _verified(path)
    try:
        manifest = Manifest.decode(head.numpy().tobytes(), version)
        sizes = [entry.stored_bytes for entry in manifest.tensors]
        if sum(sizes) != len(payload):
            raise ValueError(f"its shapes need {sum(sizes)} bytes, and it holds {len(payload)}")
    except ValueError as error:
        raise ValueError(f"{path} has a malformed manifest: {error}") from None
    return manifest, list(payload.split(sizes)) if sizes else []
