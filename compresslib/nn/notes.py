"""What compression leaves on a module: how to round it, and what to report about it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .layer import CompressedLayer

_ATTRIBUTE = "_compresslib_note"


@dataclass
class Note:
    # The module's own tensors that `freeze` rounds, and the dtypes that they are stored in.
    precision: dict[str, torch.dtype] = field(default_factory=dict)
    method: str = ""  # its name, where the layer's tensors do not tell it
    reason: str = ""  # why a layer stayed dense or got another method than was asked for
    error: float | None = None  # relative error of the layer's output
    samples: int | None = None  # calibration samples behind that figure; None if none were given
    silent_inputs: int = 0  # weight columns whose input never varied in those samples
    scarce: bool = False  # those samples gave it fewer rows than it has inputs
    # On the root alone: the sample counts of calibration, and where the model came from.
    model: dict[str, Any] = field(default_factory=dict)


def note_of(module: nn.Module) -> Note | None:
    return vars(module).get(_ATTRIBUTE)


def set_note(module: nn.Module, note: Note | None) -> None:
    vars(module).pop(_ATTRIBUTE, None)
    if note is not None:
        vars(module)[_ATTRIBUTE] = note


def annotate(module: nn.Module) -> Note:
    """The module's note, which is made if it has none."""
    note: Note = vars(module).setdefault(_ATTRIBUTE, Note())
    return note


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values that `dtype` holds. Those beyond its range stay as they are."""
    values = tensor.to(dtype).to(tensor.dtype)
    return torch.where(values.isfinite(), values, tensor)


@torch.no_grad()
def freeze[ModuleT: nn.Module](model: ModuleT) -> ModuleT:
    """End training, in place: pack binary layers and round the rest to storage precision.

    Returns the model. Call it before `save`, which is lossless and would otherwise keep every bit.
    """
    for module in model.modules():
        if isinstance(module, CompressedLayer):
            module.end_training()
        if note := note_of(module):
            for name, dtype in note.precision.items():
                tensor = getattr(module, name)
                tensor.copy_(_rounded(tensor, dtype))
    return model
