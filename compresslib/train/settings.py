"""What every kind of training is given, and what it gives back."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from ..nn.binary import BinaryLayer
from .batches import each_batch, replayable
from .optimizers import has_scheduler
from .progress import Callback
from .workdir import Folder

type Log = Callable[[dict[str, float]], None]


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # of each batch
    epoch_losses: list[float] = field(default_factory=list)  # their mean over each epoch
    # Of `distill`: before training and after each epoch, and the epoch whose student was kept.
    held_out_losses: list[float] = field(default_factory=list)
    kept_epoch: int | None = None


def cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


@dataclass(kw_only=True)
class Settings:
    """The options that every kind of training has. `fit` describes them."""

    epochs: int = 1
    steps: int | None = None
    lr: float | None = None
    weight_decay: float = 0.0
    optimizer: Optimizer | None = None
    schedule: Callable[[float], float] | None = cosine
    accumulate: int = 1
    autocast: torch.dtype | None = None
    warm_up: int = 1  # steps
    train_mode: bool | None = True
    settle_norms: bool | None = False
    progress: Callback | bool | None = None
    log: Log | None = None
    after_epoch: Callable[[History], None] | None = None
    workdir: Folder | None = None
    distributed: bool = True

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    def __post_init__(self) -> None:
        for name in "epochs", "accumulate", *["steps"] * (self.steps is not None):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        if self.optimizer is not None and (self.lr is not None or self.weight_decay):
            raise ValueError("an optimizer has its own lr and weight_decay; pass neither with it")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"weight_decay must be 0 or more, not {self.weight_decay!r}")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise ValueError(f"lr must be a positive number, not {self.lr!r}")
        if not isinstance(self.optimizer, Optimizer | None):
            raise TypeError(f"optimizer must be a torch optimizer, not {self.optimizer!r}")
        if self.autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast must be None, bfloat16 or float16, not {self.autocast!r}")
        for name in "schedule", "log", "after_epoch":
            if not (callable(value := getattr(self, name)) or value is None):
                raise TypeError(f"{name} must be a function or None, not {value!r}")
        if self.workdir is not None and self.optimizer and has_scheduler(self.optimizer):
            raise ValueError(
                "a workdir cannot keep the state of a torch scheduler; pass schedule= in its place"
            )

    def readable(self, batches: Iterable[Any], model: nn.Module) -> Iterable[Any]:
        """The batches, in a form that can be read as often as these settings need."""
        batches = each_batch(batches)
        return replayable(batches) if self.epochs > 1 or self.settles(model) else batches

    def settles(self, model: nn.Module) -> bool:
        layers = (module for module in model.modules() if isinstance(module, BinaryLayer))
        draws_signs = any(layer.stochastic for layer in layers if not layer.frozen)
        return draws_signs if self.settle_norms is None else self.settle_norms

    def facts(self) -> dict[str, Any]:
        """Those on which the result depends."""
        neutral = "progress", "log", "after_epoch", "workdir", "distributed"
        facts = {name: value for name, value in vars(self).items() if name not in neutral}
        if self.schedule:
            facts["schedule"] = [f"{self.schedule(tenth / 10):.4g}" for tenth in range(10)]
        return facts
