"""The processes that share a job through `torch.distributed`. One alone is a world too."""

import atexit
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from .batches import map_tensors
from .progress import say

_PATIENCE_SECONDS = 20
_WAITING = (
    "Waiting for the other processes of torch.distributed to make the same call. "
    "If this one should work alone, pass distributed=False."
)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def is_leader() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


class World:
    """Every process must make the same calls, in the same order."""

    def __init__(self, device: torch.device, distributed: bool = True, group: Any = None) -> None:
        self.device, self.rank, self.size, self._group = device, 0, 1, group
        if not (distributed and dist.is_available()):
            return
        if not dist.is_initialized() and dist.is_torchelastic_launched():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            (reminder := threading.Timer(_PATIENCE_SECONDS, say, [_WAITING])).start()
            try:
                self.gather(None)
            finally:
                reminder.cancel()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def _on_own_device(self) -> Any:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def gather(self, value: Any) -> list[Any]:
        """Each process's value. Tensors that travel arrive on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            with self._on_own_device():
                dist.all_gather_object(values, map_tensors(Tensor.cpu, value), self._group)
        return values

    def leaders(self, value: Any) -> Any:
        """The leader's value. Tensors that travel arrive on the CPU."""
        box = [value]
        if self.size > 1:
            box = [map_tensors(Tensor.cpu, value) if self.leads else None]
            with self._on_own_device():
                dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def agrees_on(self, value: Any) -> bool:
        return all(other == value for other in self.gather(value))

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """In place."""
        self._exchange(tensors, lambda flat: dist.all_reduce(flat, group=self._group))

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """In place."""
        self._exchange(
            tensors,
            lambda flat: dist.broadcast(flat.view(torch.uint8), group=self._group, group_src=0),
        )

    @torch.no_grad()
    def _exchange(self, tensors: Iterable[Tensor], collective: Any) -> None:
        for tensor in tensors if self.size > 1 else ():
            flat = tensor.to(self.device).contiguous().view(-1)
            if len(flat):
                collective(flat)
                if flat.data_ptr() != tensor.data_ptr():
                    tensor.copy_(flat.view(tensor.shape))
