"""The safetensors file around a manifest and its payload. docs/file-format.md has the layout."""

import hashlib
import os
import shutil
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise
from torch import Tensor

from .manifest import Manifest

VERSION = 2
# A single key, because safetensors writes several in an order that changes from run to run.
_VERSION_KEY = "compresslib"
# The header's numbers are padded to this length, so that a file's size is known before it exists.
_HEADER_BYTES = 288


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _checksum(manifest: Tensor, payload: Tensor) -> Tensor:
    digest = hashlib.sha256(manifest.numpy().data)
    digest.update(payload.numpy().data)
    return _as_tensor(digest.digest())


def file_bytes(manifest: Manifest) -> int:
    payload = sum(entry.stored_bytes for entry in manifest.tensors)
    return 8 + _HEADER_BYTES + hashlib.sha256().digest_size + len(manifest.encode()) + payload


def write(path: Path, manifest: Manifest, payload: Tensor) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the previous one whole."""
    head = _as_tensor(manifest.encode())
    tensors = {"checksum": _checksum(head, payload), "manifest": head, "payload": payload}
    data = memoryview(serialise(tensors, {_VERSION_KEY: str(manifest.version)}))
    body = 8 + int.from_bytes(data[:8], "little")

    path = path.resolve()  # through a link, not over it
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"cannot save over {path}: it is not a regular file")
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(_HEADER_BYTES.to_bytes(8, "little"))
            file.write(bytes(data[8:body]).rstrip().ljust(_HEADER_BYTES))
            file.write(data[body:])
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[Manifest, list[Tensor]]:
    """The manifest, and the bytes of each of its tensors."""
    path.open("rb").close()  # Python's errors say more about a missing file than safetensors' do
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
            checksum, head, payload = map(file.get_tensor, ("checksum", "manifest", "payload"))
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None
    plain = all(part.dtype == torch.uint8 and part.dim() == 1 for part in (checksum, head, payload))
    if not (plain and torch.equal(checksum, _checksum(head, payload))):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    try:
        manifest = Manifest.decode(head.numpy().tobytes())
        sizes = [entry.stored_bytes for entry in manifest.tensors]
        if min(sizes, default=0) < 0 or sum(sizes) != len(payload):
            raise ValueError(f"its shapes need {sum(sizes)} bytes, and it holds {len(payload)}")
    except (ValueError, TypeError, KeyError, AttributeError, zlib.error) as error:
        raise ValueError(f"{path} has a malformed manifest: {error}") from None
    if version != str(manifest.version):  # the checksum does not cover it
        raise ValueError(
            f"{path} is damaged: it claims version {version!r} but holds version {manifest.version}"
        )
    return manifest, list(payload.split(sizes)) if sizes else []
