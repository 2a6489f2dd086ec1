"""Readies any student for training: dense, codebook or binary."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from ..nn.codebook import CodebookLayer


def check_apart(student: nn.Module, teacher: nn.Module) -> None:
    theirs = {t.data_ptr() for t in teacher.state_dict().values() if isinstance(t, Tensor)} - {0}
    changing: list[Any] = [(name, p) for name, p in student.named_parameters() if p.requires_grad]
    for name, module in student.named_modules():
        changing += module.named_buffers(name) if isinstance(module, _NormBase) else ()
    for name, tensor in changing:
        if tensor.data_ptr() in theirs:
            raise ValueError(
                f"the student shares {name!r} with its teacher, which training would change; "
                "use copy.deepcopy"
            )


def narrow_dtype(student: nn.Module) -> torch.dtype | None:
    return next((p.dtype for p in student.parameters() if _is_narrow(p)), None)


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


@contextmanager
def trainable(student: nn.Module) -> Iterator[None]:
    """Holds it in float32, since 16 bits lose small steps, and decides what will train."""

    def convert(dtypes: dict[Tensor, torch.dtype]) -> None:
        for tensor, dtype in dtypes.items():
            tensor.data = tensor.data.to(dtype)

    with ExitStack() as restore:
        narrow = {t: t.dtype for t in (*student.parameters(), *student.buffers()) if _is_narrow(t)}
        restore.callback(convert, narrow)
        convert(dict.fromkeys(narrow, torch.float32))
        parameters = [p for p in student.parameters() if p.is_floating_point()]
        for parameter in parameters:
            restore.callback(parameter.requires_grad_, parameter.requires_grad)
        # A compressed copy of a teacher that needs no gradients has inherited that.
        if not any(parameter.requires_grad for parameter in parameters):
            for parameter in parameters:
                parameter.requires_grad_()
        for layer in student.modules():
            # Scales that are all equal take no room in a file, so they stay that way.
            if isinstance(layer, CodebookLayer) and len(layer.scales.unique()) == 1:
                layer.scales.requires_grad_(False)
        yield
