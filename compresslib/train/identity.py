"""Short texts that tell one model, batch or setting from another."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..nn.binary import BinaryLayer
from .batches import leaves_of

_PLAIN = (str, bytes, int, float, bool, type(None))


def digest(value: Any) -> str:
    """Of the tensors, arrays and plain values in a model or a batch."""
    found = hashlib.sha256()
    is_model = isinstance(value, nn.Module)
    for leaf in leaves_of(list(value.state_dict().items()) if is_model else value):
        if isinstance(leaf, Tensor):
            for part in leaf.unbind() if leaf.is_nested else [leaf]:
                values = part.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
                found.update(f"{values.dtype}{values.shape}".encode())
                found.update(values.view(-1).view(torch.uint8).numpy().data)
        elif hasattr(leaf, "tobytes"):
            found.update(leaf.tobytes())
        else:
            found.update(repr(leaf if isinstance(leaf, _PLAIN) else type(leaf)).encode())
    return found.hexdigest()[:16]


def outline(model: nn.Module) -> str:
    """Of the kinds and options of its modules. A binary layer's change as it trains."""
    options = (
        (type(module).__name__, "" if isinstance(module, BinaryLayer) else module.extra_repr())
        for module in model.modules()
    )
    return digest([option for option in options if " at 0x" not in option[1]])


def describe(setting: Any) -> str:
    """The same in every process that has the same setting, so it holds no address."""
    if isinstance(setting, Optimizer):
        groups = [group | {"params": len(group["params"])} for group in setting.param_groups]
        return f"{type(setting).__name__}{describe(groups)}"
    if isinstance(setting, Mapping):
        return describe(list(setting.items()))
    if isinstance(setting, list | tuple):
        return f"({', '.join(map(describe, setting))})"
    if isinstance(setting, nn.Module):
        return repr(setting)
    if callable(setting) and not isinstance(setting, type):
        return "a function"  # which is known by the first loss or output that it gives
    text = repr(setting)
    return type(setting).__name__ if " at 0x" in text else text
