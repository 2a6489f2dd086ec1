"""Training on a teacher's outputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..nn.binary import unfreeze
from ..nn.distillation import DistillationLoss
from ..nn.notes import freeze
from .batches import Forward, copy_of, each_batch, evaluating, plain_attention
from .detectors import TaughtForward, is_detector
from .feed import Feed
from .held_out import hold_out as split
from .identity import digest
from .job import is_sharded, started, unwrapped
from .judge import Judge
from .keeper import Keeper
from .loaders import length_of
from .loop import Loop
from .nudging import is_near_its_teacher, nudging_adam, renew_norms
from .optimizers import adam
from .progress import Callback
from .settings import History, Log, Settings, cosine
from .student import check_apart, narrow_dtype, trainable
from .teaching import Teaching
from .workdir import Folder, Workdir


def _loss_from(loss: Any, temperature: Any, alpha: Any, features: Any) -> DistillationLoss:
    given = {"temperature": temperature, "alpha": alpha, "features": features}
    given = {name: value for name, value in given.items() if value is not None}
    if loss is None:
        return DistillationLoss(**dict(given, alpha=given.get("alpha", 1.0)))
    if not isinstance(loss, DistillationLoss) or loss.reduction == "none":
        raise TypeError(f"loss must be a DistillationLoss that gives one number, not {loss!r}")
    if given:
        raise ValueError(f"loss has its own {' and '.join(given)}; pass one or the other")
    return loss


def _train(
    student: nn.Module,
    teaching: Teaching,
    feed: Feed,
    keeper: Keeper | None,
    settings: Settings,
    workdir: Workdir,
) -> History:
    nudged, world = is_near_its_teacher(student), workdir.world
    if settings.train_mode is None:
        settings.train_mode = not nudged
        if nudged:
            judge = keeper.judge if keeper else Judge(student, teaching.marks, feed.first, world)
            renew_norms(student, teaching, feed, judge, world)
    settings.autocast = settings.autocast or narrow_dtype(student)
    if (optimizer := settings.optimizer) is None:
        unfreeze(student)
    with trainable(student):
        if optimizer is None and nudged and settings.lr is None:
            trial = feed.first + (keeper.judge.batches[:1] if keeper else [])
            optimizer = nudging_adam(student, teaching, trial, settings, world)
        optimizer = optimizer or adam(student, settings.lr, settings.weight_decay)
        return Loop(student, teaching, optimizer, settings, workdir, keeper).run(feed)


def _train_guarded(student: nn.Module, keeper: Keeper, train: Callable[[], History]) -> History:
    if not math.isfinite(first_loss := keeper.judge.first_marks[0]):
        raise ValueError(
            f"the loss on the held-out batches is {first_loss} before any training; "
            "check the data and both models"
        )
    try:
        history = train()
    except FloatingPointError:
        keeper.restore()
        freeze(student)
        raise
    keeper.restore()
    freeze(student)
    # Measured again if freezing has rounded the weights.
    if keeper.has_left_best() and not keeper.is_no_worse(keeper.judge.measure()):
        keeper.best, history.kept_epoch = None, 0
        keeper.restore()
        freeze(student)
    return history


def distill(
    student: nn.Module,
    teacher: nn.Module,
    batches: Iterable[Any],
    *,
    epochs: int = 1,
    temperature: float | None = None,
    alpha: float | None = None,
    features: str | Iterable[str] | Mapping[str, str] | None = None,
    loss: DistillationLoss | None = None,
    logits: bool | None = None,
    hold_out: bool | Iterable[Any] = True,
    train_mode: bool | None = None,
    steps: int | None = None,
    lr: float | None = None,
    weight_decay: float = 0.0,
    forward: Forward | None = None,
    optimizer: Optimizer | None = None,
    schedule: Callable[[float], float] | None = cosine,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    settle_norms: bool | None = None,
    progress: Callback | bool | None = True,
    log: Log | None = None,
    after_epoch: Callable[[History], None] | None = None,
    workdir: Folder | None = None,
    distributed: bool = True,
) -> History:
    """Train `student` in place to follow `teacher`. It ends frozen, in the modes that it came in.

    The teacher runs in eval mode and is left as it was. `fit` describes the other arguments.

    Args:
        batches: Tensors, (input, label) pairs or dicts of keyword arguments.
        temperature: 1 by default.
        alpha: The share of the soft term; the rest is cross-entropy with the labels. 1 by default.
        features: Modules whose outputs should match too, as in `nn.DistillationLoss`.
        loss: A `nn.DistillationLoss`, in place of the three above, for its other options.
        logits: Whether the outputs are logits. By default they are if they have that name, or are
            one tensor of two or three dimensions. Other outputs are matched by squared error,
            unless there are `features`.
        hold_out: Set about a tenth of the data aside, and end with the weights that did best on
            it, which may be the first. Or batches to use for that; or False.
        train_mode: Run the student in train mode. By default a codebook model stays in eval
            mode, after its BatchNorm statistics are measured again if that helps.
        lr: By default 0.001, but for a codebook model rates that a line search finds.
        forward: `forward(model, batch)` returns the output of either model.
    """
    settings = Settings.among(locals())
    (bare, group), teacher = unwrapped(student), unwrapped(teacher)[0]
    student, loss = bare if distributed else student, _loss_from(loss, temperature, alpha, features)
    if loss.features.pairs:  # compiled code does not run hooks that came after it
        student, teacher = (getattr(model, "_orig_mod", model) for model in (student, teacher))
    if is_sharded(student):
        raise ValueError("distill needs the student's whole weights in every process")
    check_apart(student, teacher)
    batches = settings.readable(batches, student)
    held = [] if isinstance(hold_out, bool) else list(map(copy_of, each_batch(hold_out)))
    facts = {"loss": loss, "logits": logits, "forward": forward, "hold_out": hold_out is not False}
    if forward is None and not loss.features.pairs and is_detector(teacher):
        forward = TaughtForward(teacher)
    lesson = {"the teacher's fingerprint": workdir is not None and digest(teacher)}

    with (
        loss.watching(student, teacher),
        started("distill", student, batches, settings, facts | lesson, group) as folder,
        evaluating(teacher),
        plain_attention(),
    ):
        streams = isinstance(batches, Iterator) or length_of(batches) is None
        repeats = all(folder.world.gather(epochs > 1 or not streams))
        if hold_out is True:
            batches, held = split(batches, forward is None, folder.world)
        feed = Feed(batches, folder, repeats)
        if not any(folder.world.gather(bool(feed.first))):
            raise ValueError("there are no batches to train on")
        needs_labels = alpha is not None and alpha < 1
        teaching = Teaching(student, teacher, loss, forward, logits, needs_labels, hedges=True)
        teaching.expect_again(batches if epochs > 1 else None)
        if hold_out is False:
            history = _train(student, teaching, feed, None, settings, folder)
            freeze(student)
            return history

        if folder.kept:
            signs = folder.world.gather(digest(held))
            folder.claim("held-out", {"the held-out data's fingerprint": digest(signs)})
        teaching.expect_again(held)
        keeper = Keeper(student, Judge(student, teaching.marks, held, folder.world))
        train = partial(_train, student, teaching, feed, keeper, settings, folder)
        return _train_guarded(student, keeper, train)
