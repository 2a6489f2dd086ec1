"""Declares ops to torch, and checks what every op asks of its tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _backends  # noqa: F401  (loads the kernels)

NATIVE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

library = torch.library.Library("compresslib", "DEF")


def define(schema: str, reference: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Declare an op. Its reference runs on every device that has no native kernel."""
    name = library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, reference, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compresslib::{name}", fake, lib=library)
    return getattr(torch.ops.compresslib, name).default


def check_floating(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a floating-point tensor, not {found}")


def check_same_device(**tensors: Tensor | None) -> None:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"tensors must share a device, but {places}")
