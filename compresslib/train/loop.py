"""The one training loop. What is learned is up to the loss that it is given."""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..nn.binary import BinaryLayer
from .batches import device_of, each_batch, map_tensors, modes_kept
from .statistics import SavedStatistics, settle_norms

Callback = Callable[[str, float], None]
Loss = Callable[[Any], Tensor]  # of a batch

# Reading a loss makes the host wait for an accelerator, so it reads this many at a time.
_UNREAD_LOSSES = 50
# Copying BatchNorm's statistics after every batch would show in a small model's step.
_SAVING_INTERVAL = 20


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # of each batch
    epoch_losses: list[float] = field(default_factory=list)  # their mean over each epoch


def cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


@dataclass(kw_only=True)
class Settings:
    """The options that every kind of training has. `fit` describes them."""

    epochs: int
    lr: float | None
    weight_decay: float
    optimizer: Optimizer | None
    schedule: Callable[[float], float] | None
    accumulate: int
    autocast: torch.dtype | None
    settle_norms: bool | None
    progress: Callback | None
    after_epoch: Callable[[History], None] | None

    def __post_init__(self) -> None:
        for name in "epochs", "accumulate":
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


def _adam(model: nn.Module, lr: float, weight_decay: float) -> Optimizer:
    # As few groups as there are decays, since each takes a call of its own.
    alike: dict[float, list[Tensor]] = {}
    for parameter in (p for p in model.parameters() if p.requires_grad):
        alike.setdefault(weight_decay * (parameter.dim() > 1), []).append(parameter)
    groups = [{"params": params, "weight_decay": decay} for decay, params in alike.items()]
    fused = all((p.is_cpu or p.is_cuda) and p.is_floating_point() for p in model.parameters())
    return torch.optim.AdamW(groups, lr, fused=fused)


def _draws_signs(model: nn.Module) -> bool:
    layers = (module for module in model.modules() if isinstance(module, BinaryLayer))
    return any(layer.stochastic and not layer.frozen for layer in layers)


def _replayable(batches: Iterable[Any]) -> Iterable[Any]:
    if isinstance(batches, Iterator):  # copied, since a loader may reuse its buffers
        return [map_tensors(lambda tensor: tensor.detach().clone(), batch) for batch in batches]
    return batches


def _length(batches: Iterable[Any]) -> int | None:
    if isinstance(batches, Sized):
        with suppress(TypeError):  # a DataLoader has the method even if its data set does not
            return len(batches)
    return None


class Loop:
    def __init__(self, model: nn.Module, loss: Loss, settings: Settings, default_lr: float) -> None:
        trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
        if not trained:
            raise ValueError("the model has no parameter that requires a gradient")
        self._model, self._loss, self._settings = model, loss, settings
        lr = settings.lr or default_lr
        self._optimizer = settings.optimizer or _adam(model, lr, settings.weight_decay)
        groups = self._optimizer.param_groups
        if not any(parameter in trained for group in groups for parameter in group["params"]):
            raise ValueError("the optimizer holds none of this model's trainable parameters")
        self._parameters = trained.union(*(group["params"] for group in groups))
        self._rates = [float(group["lr"]) for group in groups]
        # A torch scheduler leaves this key, and the default must not override that scheduler.
        scheduled = settings.schedule is cosine and "initial_lr" in groups[0]
        self._schedule = None if scheduled else settings.schedule
        device = device_of(model).type
        self._precision: Any = nullcontext()
        if settings.autocast:
            self._precision = torch.autocast(device, settings.autocast)
        self._scaler = torch.amp.GradScaler(device) if settings.autocast == torch.float16 else None
        self._most_unread = 1 if device == "cpu" else _UNREAD_LOSSES
        self._unread: list[Tensor] = []
        self._history, self._statistics = History(), SavedStatistics(model)
        self._next_saving = 0

    def run(self, batches: Iterable[Any]) -> History:
        settings, history, batches = self._settings, self._history, each_batch(batches)
        if (settle := settings.settle_norms) is None:
            settle = _draws_signs(self._model)
        if settings.epochs > 1 or settle:
            batches = _replayable(batches)
        length = _length(batches)
        try:
            with modes_kept(self._model), torch.enable_grad():
                self._drop_gradients()
                for epoch in range(settings.epochs):
                    length = self._epoch(epoch, batches, length)
                    if settle and epoch == settings.epochs - 1:
                        settle_norms(self._model, batches, self._loss_of)
                    if settings.after_epoch:
                        settings.after_epoch(history)
        finally:
            if self._schedule:
                self._set_rates(1)
            self._drop_gradients()
        if settings.progress:
            settings.progress("Done", 1.0)
        return history

    def _epoch(self, epoch: int, batches: Iterable[Any], length: int | None) -> int:
        """Returns how many batches there were."""
        settings, history, seen = self._settings, self._history, 0
        self._check_binary_layers()
        self._model.train()
        for batch in batches:
            if seen % settings.accumulate == 0:
                self._announce(epoch, min(seen / length, 1) if length else 0)
            loss = self._loss_of(batch)
            self._unread.append(loss.detach())
            share = loss if settings.accumulate == 1 else loss / settings.accumulate
            (self._scaler.scale(share) if self._scaler else share).backward()
            seen += 1
            if seen % settings.accumulate == 0:
                self._step()
        if left := seen % settings.accumulate:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad *= settings.accumulate / left
            self._step()
        if not seen:
            raise ValueError(f"there are no batches to train on in epoch {epoch + 1}")
        self._read_losses()
        history.epoch_losses.append(fmean(history.losses[-seen:]))
        return seen

    def _check_binary_layers(self) -> None:
        """They replace their parameters when they change form, and the optimizer keeps the old."""
        held = {p for group in self._optimizer.param_groups for p in group["params"]}
        if held <= set(self._model.parameters()):
            return
        for name, layer in self._model.named_modules():
            if isinstance(layer, BinaryLayer) and any(
                p.requires_grad and p not in held for p in layer.parameters()
            ):
                raise ValueError(
                    f"the optimizer lacks the weights of {name!r}; make it after `freeze`, "
                    "`unfreeze` or loading, and for a checkpoint freeze a copy"
                )

    def _loss_of(self, batch: Any) -> Tensor:
        with self._precision:
            return self._loss(batch)

    def _announce(self, epoch: int, part: float) -> None:
        settings = self._settings
        done = (epoch + part) / settings.epochs
        if self._schedule:
            self._set_rates(self._schedule(done))
        if settings.progress:
            settings.progress(f"Epoch {epoch + 1} of {settings.epochs}", done)

    def _step(self) -> None:
        if len(self._unread) >= self._most_unread:
            self._read_losses()
        if self._scaler:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            self._optimizer.step()
        self._drop_gradients()

    def _drop_gradients(self) -> None:
        # Not `zero_grad`, which is slower and misses parameters that the optimizer leaves out.
        for parameter in self._parameters:
            parameter.grad = None

    def _read_losses(self) -> None:
        for loss in map(float, self._unread):
            if not math.isfinite(loss):
                self._statistics.restore()
                raise FloatingPointError(
                    f"the loss is {loss} at batch {len(self._history.losses)} of the run; "
                    "check that batch, or lower the learning rate"
                )
            self._history.losses.append(loss)
        self._unread.clear()
        if len(self._history.losses) >= self._next_saving:
            self._statistics.save()
            self._next_saving = len(self._history.losses) + _SAVING_INTERVAL

    def _set_rates(self, factor: float) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor
