"""Readies any student for training: dense, codebook or binary."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..nn.codebook import CodebookLayer


def _to_train(student: nn.Module) -> set[Tensor]:
    """All of them if none needs a gradient: a compressed copy inherits that from its teacher."""
    floating = [p for p in student.parameters() if p.is_floating_point()]
    chosen: set[Tensor] = {p for p in floating if p.requires_grad} or set(floating)
    layers = (layer for layer in student.modules() if isinstance(layer, CodebookLayer))
    # Scales that are all equal take no room in a file, so they stay that way.
    return chosen - {layer.scales for layer in layers if len(layer.scales.unique()) == 1}


def check_apart(student: nn.Module, teacher: nn.Module) -> None:
    theirs = {parameter.data_ptr() for parameter in teacher.parameters()} - {0}
    trained = _to_train(student)
    for name, parameter in student.named_parameters():
        if parameter in trained and parameter.data_ptr() in theirs:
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
        trained = _to_train(student)
        for parameter in student.parameters():
            restore.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(parameter in trained)
        yield
