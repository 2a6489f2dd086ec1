"""Stops a constructor that makes far more than the file holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Rationed(TorchFunctionMode):
    def __init__(self, subject: str, ration: int, cost: Callable[[Tensor], int]) -> None:
        super().__init__()
        self._subject, self._left, self._cost = subject, ration, cost

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn):
            self._left -= self._cost(result)
            if self._left < 0:
                raise ValueError(f"it has far more {self._subject} than the file")
        return result


def rationed_tensors(held: int) -> TorchFunctionMode:
    """They take time even on the meta device."""
    return _Rationed("tensors", 8 * held + 1000, lambda _: 1)


def rationed_values(held: int) -> TorchFunctionMode:
    return _Rationed("weights", 2 * held + (64 << 20), torch.numel)
