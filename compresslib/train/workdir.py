"""The folder in which a job keeps its progress."""

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ..storage.atomic import replacing
from .identity import digest
from .world import World

type Folder = str | os.PathLike[str]
_VERSION = 1


def _pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for nested plain values, in which tensors are keys of `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": key, "strides": torch.empty_like(value, device="meta").stride()}
    if isinstance(value, Mapping):
        return {"dict": [_pack(list(item), tensors) for item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": _pack(list(value), tensors)}
    return [_pack(item, tensors) for item in value] if isinstance(value, list) else value


def _unpack(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"tensor": key, "strides": strides}:  # a fused optimizer relies on its state's layout
            stored = tensors[key]
            return stored.new_empty_strided(stored.shape, strides).copy_(stored)
        case {"dict": items}:
            return dict(_unpack(items, tensors))
        case {"tuple": items}:
            return tuple(_unpack(items, tensors))
        case list():
            return [_unpack(item, tensors) for item in value]
    return value


def _as_tensor(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    return _as_tensor(digest(sorted(tensors.items())))


def _differ(earlier: Any, now: Any) -> bool:
    if isinstance(now, float):  # a GPU, or another machine, rounds differently
        return not (math.isclose(earlier, now, rel_tol=2e-3, abs_tol=1e-7) or math.isnan(now))
    return bool(earlier != now)


class Workdir:
    """Named records of nested plain values and tensors, in `folder/job`. Each is whole or absent.

    Only the leader touches the disk, so machines need not share one. Without a folder nothing is
    kept.
    """

    def __init__(self, folder: Folder | None, job: str, world: World) -> None:
        self.world, self.kept = world, folder is not None
        self.path = Path(folder or "", job)
        if self.kept:
            self._on_leader(self._prepare)

    def inside(self, name: str) -> "Workdir":
        return Workdir(self.path if self.kept else None, name, self.world)

    def names(self) -> set[str]:
        """Of the records that there are."""
        found = self.path.glob("*.safetensors")
        return self._on_leader(lambda: {file.stem for file in found}) if self.kept else set()

    def _prepare(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for leftover in self.path.glob(".*.partial"):
            leftover.unlink()

    def _on_leader(self, work: Callable[[], Any]) -> Any:
        """Every process gets the result, or the error."""
        if self.world.size == 1:
            return work()
        outcome: tuple[Any, Exception | None] = None, None
        if self.world.leads:
            try:
                outcome = work(), None
            except (OSError, ValueError) as error:
                outcome = None, error
        result, failure = self.world.leaders(outcome)
        if failure:
            raise failure
        return result

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def _read(self, name: str) -> Any:
        if not (self.kept and (file := self._file(name)).exists()):
            return None
        try:
            tensors = load(file.read_bytes())
            whole = torch.equal(tensors.pop("checksum"), _checksum(tensors))
        except (SafetensorError, KeyError):
            whole = False
        if not whole:
            raise ValueError(f"{file} is damaged; delete {self.path} to start again")
        version, packed = json.loads(tensors["tree"].numpy().tobytes())
        if version > _VERSION:
            raise ValueError(f"a later release wrote {file}; upgrade compresslib")
        return _unpack(packed, tensors)

    def _write(self, name: str, value: Any) -> None:
        if self.kept:
            tensors: dict[str, Tensor] = {}
            tree = json.dumps([_VERSION, _pack(value, tensors)])
            tensors["tree"] = _as_tensor(tree)
            with replacing(self._file(name)) as file:
                file.write(save(tensors | {"checksum": _checksum(tensors)}))

    def read(self, name: str) -> Any:
        """The record, with its tensors on the CPU, or None."""
        return self._on_leader(lambda: self._read(name)) if self.kept else None

    def write(self, name: str, value: Any) -> None:
        if self.kept:
            self._on_leader(lambda: self._write(name, value))

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """The record. If there is none, the leader computes it."""

        def recall() -> Any:
            if (value := self._read(name)) is None:
                self._write(name, value := compute())
            return value

        return self._on_leader(recall)

    def claim(self, name: str, facts: Mapping[str, str | float]) -> None:
        """Refuse a folder that recorded other facts under this name."""
        earlier = self.remember(name, lambda: dict(facts))
        if changed := [
            key for key in earlier if key in facts and _differ(earlier[key], facts[key])
        ]:
            key = changed[0]
            raise ValueError(
                f"the workdir {self.path} is from a run with other settings: {key} was "
                f"{earlier[key]} and is now {facts[key]}. Use another folder, or delete this one"
            )
