"""The one training loop. What is learned is up to the loss that it is given."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..nn.binary import BinaryLayer
from ..storage.state import load_state
from .batches import device_of, modes_kept, numbers, samples_in
from .feed import Feed
from .gradients import GradientPool
from .keeper import Keeper
from .optimizers import has_scheduler, stepper
from .progress import RESUMING, Callback, reporting
from .randomness import randomness_kept
from .settings import History, Settings, cosine
from .statistics import (
    SavedStatistics,
    norm_buffers,
    pool_norms,
    running_statistics,
    set_mode,
    settle_norms,
)
from .workdir import Workdir

type Loss = Callable[[Any], Tensor]  # of a batch

# Reading a loss makes the host wait for an accelerator, so it reads this many at a time.
_UNREAD_LOSSES = 50
# Copying BatchNorm's statistics after every batch would show in a small model's step.
_SAVING_INTERVAL = 20
# Between checkpoints: at least these seconds, and this many times as long as one takes.
_CHECKPOINT_SECONDS, _CHECKPOINT_SPACING = 5, 50


class Loop:
    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        optimizer: Optimizer,
        settings: Settings,
        workdir: Workdir,
        keeper: Keeper | None = None,
    ) -> None:
        self._model, self._loss, self._optimizer = model, loss, optimizer
        self._settings, self._workdir, self._keeper = settings, workdir, keeper
        groups, self._update = optimizer.param_groups, stepper(optimizer)
        held = [parameter for group in groups for parameter in group["params"]]
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if set(trained).isdisjoint(held):
            raise ValueError("the optimizer holds none of this model's trainable parameters")
        self._parameters = list(dict.fromkeys(trained + held))
        self._rates = [float(group["lr"]) for group in groups]
        # The default must not override a torch scheduler.
        scheduled = settings.schedule is cosine and has_scheduler(optimizer)
        self._schedule = None if scheduled else settings.schedule
        device = device_of(model).type
        self._precision: Any = nullcontext()
        if settings.autocast:
            self._precision = torch.autocast(device, settings.autocast)
        self._scaler = torch.amp.GradScaler(device) if settings.autocast == torch.float16 else None
        self._world, self._pool = workdir.world, None
        if self._world.size > 1:
            self._pool = GradientPool(self._world, held, settings.accumulate)
        self._most_unread = 1 if device == "cpu" or settings.log else _UNREAD_LOSSES
        self._unread: list[Any] = []
        self._history, self._statistics = History(), SavedStatistics(model)
        self._next_saving, self._next_checkpoint = 0, math.inf
        self._steps = self._seen = 0  # in the whole run, and batches in this epoch
        self._progress: Callback | None = None

    def run(self, feed: Feed) -> History:
        settings, history = self._settings, self._history
        with reporting(settings.progress, self._world.leads) as self._progress:
            try:
                with modes_kept(self._model), torch.enable_grad():
                    self._drop_gradients()
                    self._resume(feed)
                    while not self._is_over():
                        self._epoch(feed)
                        if self._is_over() and settings.settles(self._model):
                            settle_norms(self._model, feed, self._loss_of)
                            feed.end_pass()
                        pool_norms(self._model, self._world)
                        if self._keeper:
                            self._keeper.review(history)
                        if settings.after_epoch:
                            settings.after_epoch(history)
                        self._checkpoint(feed)
            finally:
                if self._schedule:
                    self._set_rates(1)
                self._drop_gradients()
            if self._progress:
                self._progress("Done", 1.0)
        return history

    def _is_over(self) -> bool:
        out_of_steps = self._steps == self._settings.steps and not self._seen
        return out_of_steps or len(self._history.epoch_losses) == self._settings.epochs

    def _epoch(self, feed: Feed) -> None:
        settings, history = self._settings, self._history
        self._check_binary_layers()
        set_mode(self._model, settings.train_mode or False)
        while self._steps != settings.steps:
            unread = len(self._unread)
            for batch in islice(feed, settings.accumulate):
                loss = self._loss_of(batch)
                self._unread.append(loss.detach())
                share = loss if settings.accumulate == 1 else loss / settings.accumulate
                (self._scaler.scale(share) if self._scaler else share).backward()
            due = time.monotonic() >= self._next_checkpoint
            if self._pool:
                self._unread, due = self._pool.add_up(self._unread, due)
            if not (count := len(self._unread) - unread):
                break
            self._step(count, feed)
            if due:
                self._checkpoint(feed)
        if not self._seen:
            epoch = len(history.epoch_losses) + 1
            raise ValueError(f"there are no batches to train on in epoch {epoch}")
        self._read_losses()
        history.epoch_losses.append(fmean(history.losses[-self._seen :]))
        feed.end_pass(self._seen if self._steps != settings.steps else None)
        self._seen = 0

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
            try:
                return self._loss(batch)
            except ValueError:
                if not self._steps or samples_in(batch) > 1:
                    raise
            with running_statistics(self._model):  # BatchNorm has refused a last batch of one
                return self._loss(batch)

    def _done(self, feed: Feed) -> float:
        part = min(self._seen / feed.length, 1) if feed.length else 0
        done = (len(self._history.epoch_losses) + part) / self._settings.epochs
        return max(done, self._steps / (self._settings.steps or math.inf))

    def _step(self, count: int, feed: Feed) -> None:
        """Apply the gradients of `count` batches."""
        settings, epoch = self._settings, len(self._history.epoch_losses) + 1
        if self._pool or len(self._unread) >= self._most_unread:
            self._read_losses()
        if count != settings.accumulate:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad *= settings.accumulate / count
        done = self._done(feed)
        if self._schedule:
            self._set_rates(self._schedule(done) * min(1, (self._steps + 1) / settings.warm_up))
        if self._progress:
            self._progress(f"Epoch {epoch} of {settings.epochs}", done)
        if self._scaler:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            self._update()
        self._drop_gradients()
        self._steps, self._seen = self._steps + 1, self._seen + count
        if settings.log:
            loss, lr = fmean(self._history.losses[-count:]), self._optimizer.param_groups[0]["lr"]
            settings.log({"step": self._steps, "epoch": epoch, "loss": loss, "lr": float(lr)})

    def _drop_gradients(self) -> None:
        # Not `zero_grad`, which is slower and misses parameters that the optimizer leaves out.
        for parameter in self._parameters:
            parameter.grad = None

    def _read_losses(self) -> None:
        for loss in numbers(self._unread):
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

    def _checkpoint(self, feed: Feed) -> None:
        if not self._workdir.kept:
            return
        start = time.monotonic()
        self._read_losses()
        losses = torch.tensor(self._history.losses, dtype=torch.float64)
        fixed = set(self._model.parameters()).difference(self._parameters)
        tensors = self._model.state_dict(keep_vars=True).items()
        state = {
            "model": {k: t for k, t in tensors if not (isinstance(t, Tensor) and t in fixed)},
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler and self._scaler.state_dict(),
            "best": self._keeper and self._keeper.best,
            "history": vars(self._history) | {"losses": losses},
            "place": (self._steps, self._seen),
            "feed": feed.state(),
            "norms": self._world.gather(norm_buffers(self._model)),
        }
        self._workdir.write("checkpoint", state)
        now = time.monotonic()
        self._next_checkpoint = now + max(_CHECKPOINT_SECONDS, _CHECKPOINT_SPACING * (now - start))

    def _claim_first_loss(self, feed: Feed) -> None:
        """It shows a change in the user's functions or in the model's code."""
        set_mode(self._model, self._settings.train_mode or False)
        before = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        with randomness_kept(None, self._world.device):
            losses = [float(self._loss_of(batch).detach()) for batch in feed.first]
        with torch.no_grad():
            for buffer, value in before:
                buffer.copy_(value)
        self._workdir.claim("loss", {"the first loss": sum(self._world.gather(sum(losses, 0.0)))})

    def _resume(self, feed: Feed) -> None:
        if not self._workdir.kept:
            return
        self._claim_first_loss(feed)
        if (state := self._workdir.read("checkpoint")) is None:
            self._checkpoint(feed)
            return
        load_state(self._model, state["model"], strict=False)
        self._optimizer.load_state_dict(state["optimizer"])
        if self._scaler:
            self._scaler.load_state_dict(state["scaler"])
        if self._keeper:
            self._keeper.best = state["best"]
        vars(self._history).update(state["history"], losses=state["history"]["losses"].tolist())
        self._steps, self._seen = state["place"]
        feed.load(state["feed"])
        own_norms = state["norms"][self._world.rank]
        for live, saved in zip(norm_buffers(self._model), own_norms, strict=True):
            live.copy_(saved)
        self._next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS
        if self._progress:
            self._progress(RESUMING, self._done(feed))
