"""Declares ops to torch, and checks what every op asks of its tensors."""

from collections.abc import Callable
from functools import partial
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


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """What autocast would cast a product's input to, if anything."""
    kind = "cuda" if input.is_cuda else input.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and input.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return None


def follow_autocast(op: Any) -> None:
    """Cast the op's floating tensors under autocast. An exported graph calls it with no casts."""

    def cast(device: str, *arguments: Any) -> Any:
        dtype = torch.get_autocast_dtype(device)
        # Not the context manager, which costs more than a small kernel.
        with torch._C._DisableAutocast():
            return op(
                *(
                    a.to(dtype) if isinstance(a, Tensor) and a.dtype in NATIVE_DTYPES else a
                    for a in arguments
                )
            )

    for device in "cpu", "cuda":
        library.impl(op, partial(cast, device), f"Autocast{device.upper()}")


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
