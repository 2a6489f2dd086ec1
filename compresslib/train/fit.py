"""Training on labels."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from .batches import (
    Forward,
    call,
    classes_last,
    device_of,
    inputs_of,
    labels_of,
    main_outputs,
    moved,
    own_loss,
    takes,
)
from .feed import Feed
from .job import started, unwrapped
from .loop import History, Loop
from .optimizers import adam
from .progress import Callback
from .settings import Log, Settings, cosine
from .workdir import Folder

type Criterion = Callable[[Any, Any], Tensor]


def _are_probabilities(labels: Tensor) -> bool:
    """Cross-entropy would take a regression's targets too, and learn nonsense."""
    return bool((labels >= 0).all() & ((labels.sum(-1) - 1).abs() < 0.02).all())


def _cross_entropy(output: Any, labels: Tensor, trusted: bool) -> Tensor:
    found = [output] if isinstance(output, Tensor) else main_outputs(output)
    if not found or found[0].dim() < 2 or (logits := classes_last(found[0])).shape[-1] < 2:
        raise ValueError("the model's output has no classes, so pass loss=, such as F.mse_loss")
    if labels.is_floating_point():
        labels = classes_last(labels)
        fits = labels.shape == logits.shape and (trusted or _are_probabilities(labels))
    else:
        fits = labels.shape == logits.shape[:-1]
    if not fits:
        raise ValueError(
            f"labels of shape {tuple(labels.shape)} are neither classes nor probabilities for an "
            f"output of shape {tuple(found[0].shape)}; for other targets pass loss="
        )
    labels = moved(labels, logits.device)
    if logits.dim() > 2:
        logits, labels = logits.flatten(0, -2), labels.flatten(0, logits.dim() - 2)
    return F.cross_entropy(logits, labels if labels.is_floating_point() else labels.long())


class _Supervised:
    """The loss of a batch."""

    def __init__(self, model: nn.Module, loss: Criterion | None, forward: Forward | None) -> None:
        self._model, self._loss, self._forward = model, loss, forward
        self._device, self._has_run = device_of(model), False

    @cached_property
    def _passes_labels(self) -> bool:
        return takes(self._model, "labels")

    def __call__(self, batch: Any) -> Tensor:
        if self._forward:
            output = self._forward(self._model, batch)
        else:
            inputs = inputs_of(batch)
            if isinstance(batch, Mapping) and not self._passes_labels:
                inputs.pop("labels", None)
            output = call(self._model, inputs, self._device)
        # Only the model knows how its labels line up: a language model shifts them.
        may_have_own = self._loss is None and (self._forward or isinstance(batch, Mapping))
        if may_have_own and (own := own_loss(output)) is not None:
            return own
        if (labels := labels_of(batch)) is None:
            raise ValueError(
                "fit needs labels, and must know which they are: give (input, label) pairs, dicts "
                "with 'labels', or a forward that returns the loss"
            )
        if self._loss:
            return self._loss(output, moved(labels, self._device))
        # Reading an accelerator's labels makes the host wait, so the first stand for all.
        trusted, self._has_run = self._has_run and not labels.is_cpu, True
        return _cross_entropy(output, labels, trusted)


def fit(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    epochs: int = 1,
    steps: int | None = None,
    lr: float | None = None,
    weight_decay: float = 0.0,
    loss: Criterion | None = None,
    forward: Forward | None = None,
    optimizer: Optimizer | None = None,
    schedule: Callable[[float], float] | None = cosine,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    settle_norms: bool | None = None,
    progress: Callback | bool | None = None,
    log: Log | None = None,
    after_epoch: Callable[[History], None] | None = None,
    workdir: Folder | None = None,
    distributed: bool = True,
) -> History:
    """Train any model in place. It ends in the modes that it came in, and is not frozen.

    Args:
        batches: (input, label) pairs, or dicts of keyword arguments with "labels". A generator is
            kept in memory if it has to be read more than once.
        steps: End after this many steps, if the epochs last that long.
        lr: The rate of the default optimizer, AdamW; 0.001 if not given.
        weight_decay: That optimizer's, for parameters of two or more dimensions.
        loss: `loss(output, labels)`. By default the model's own, or else cross-entropy.
        forward: `forward(model, batch)` returns the output or the loss, for any other batch.
        optimizer: Any torch optimizer whose step needs no closure, in place of AdamW.
        schedule: The factor on the rates, from the fraction of the run that is done.
        accumulate: How many batches' gradients are averaged for each step.
        autocast: `torch.bfloat16`, or `torch.float16`, which brings loss scaling with it.
        settle_norms: End by measuring BatchNorm's statistics with all else in eval mode. By
            default that is done for stochastic binary layers.
        progress: Called with the current step and the fraction of the job that is done. True
            shows a bar with the time remaining.
        log: Called after each step with a dict of its "step", "epoch", "loss" and "lr".
        after_epoch: Called with the history so far.
        workdir: A folder for checkpoints. The same call, made again, goes on from the last one.
        distributed: Share the work with the other processes of `torch.distributed`, if any.
    """
    settings = Settings.among(locals())
    model, group = unwrapped(model) if distributed else (model, None)
    batches, facts = settings.readable(batches, model), {"loss": loss, "forward": forward}
    with started("fit", model, batches, settings, facts, group) as folder:
        optimizer = optimizer or adam(model, lr, weight_decay)
        loop = Loop(model, _Supervised(model, loss, forward), optimizer, settings, folder)
        return loop.run(Feed(batches, folder))
