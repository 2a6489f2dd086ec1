"""The recipe's distillation of codewords: one layer's after it is clustered, and all at the end."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..nn.codebook import CodebookLayer
from ..nn.distillation import DistillationLoss
from ..nn.swap import copy_with
from ..train.feed import Feed
from ..train.judge import Judge
from ..train.keeper import Keeper
from ..train.loop import Loop
from ..train.progress import RESUMING
from ..train.settings import Settings
from ..train.student import narrow_dtype, trainable
from ..train.teaching import Teaching
from .planner import Planner
from .recipes import recipe_named
from .request import Request

_MOST_LAYER_STEPS = 2500
_LAYER_LR, _SAMPLES_A_STEP = 0.05, 128  # with far fewer samples, that rate diverges
_MOMENTUM, _WEIGHT_DECAY = 0.9, 1e-4
_GLOBAL_STEP_COST = 1.5  # in steps of one layer, whose backward pass ends at that layer


def _thirds(done: float) -> float:
    return 0.1 ** int(3 * done)


def averaging(layer: CodebookLayer) -> Callable[[Tensor], Tensor]:
    """Turns a codeword's gradient into the mean over its blocks, in the weight's own units."""
    indices = layer.indices().long()
    uses = layer.scales.detach().float().square()[:, None].expand(indices.shape)
    totals = ops.cluster_sums(uses.reshape(-1, 1), indices.flatten(), len(layer.codebook))[0]
    return lambda gradient: torch.where(totals > 0, gradient / totals, 0)


class Tuning:
    """`share` is the part of the job's progress that all of it makes."""

    def __init__(self, request: Request, planner: Planner, layers: int, share: float) -> None:
        recipe, batches, workdir = recipe_named(request.recipe), request.batches, planner.workdir
        assert recipe and planner.data and batches is not None
        self._dense, self._workdir, self._progress = planner.data.dense, workdir, planner.progress
        self._recipe, self._feed = recipe, Feed(batches, workdir)
        self._teaching = Teaching(
            self._dense, self._dense, DistillationLoss(alpha=1), request.forward
        )
        self._teaching.expect_again(batches)
        samples = planner.data.count(self._feed.first)
        self._layer_lr = recipe.layer_lr or _LAYER_LR * min(1, samples / _SAMPLES_A_STEP)
        a_pass = (self._feed.length or _MOST_LAYER_STEPS) / workdir.world.size
        each = min(a_pass, _MOST_LAYER_STEPS) if recipe.layer_steps is None else recipe.layer_steps
        last = min(a_pass * recipe.global_epochs, recipe.global_steps or float("inf"))
        unit = share / max(1, each * layers + last * _GLOBAL_STEP_COST)
        self._layer_share, self._global_share = each * unit, last * _GLOBAL_STEP_COST * unit

    def tune_layer(self, student: nn.Module, twins: dict[str, Any], record: str) -> None:
        """`student` is dense and in eval mode, and holds the decoded weights of earlier layers.

        `twins` has the codebook layer by its name, and any that are tied to it.
        """
        if (steps := self._recipe.layer_steps) == 0:
            return
        same: dict[Any, Any] = {t: t for t in (*student.parameters(), *student.buffers())}
        swapped = {student.get_submodule(name): twin for name, twin in twins.items()}
        trainee = copy_with(student, same | swapped)
        settings = Settings(
            epochs=steps or 1, steps=steps or _MOST_LAYER_STEPS, schedule=None, train_mode=False
        )
        stage = f"Tuning {next(iter(twins))}", self._layer_share
        self._run(trainee, list(twins.values()), self._layer_lr, settings, record, *stage)

    def tune_all(self, result: nn.Module) -> None:
        """In train mode, so that BatchNorm's statistics follow."""
        recipe = self._recipe
        layers = [module for module in result.modules() if isinstance(module, CodebookLayer)]
        if not (layers and recipe.global_epochs) or recipe.global_steps == 0:
            return
        trainee = copy_with(result, {t: t for t in (*result.buffers(), *layers)})
        if any(p.dim() == 4 and not p.is_contiguous() for p in self._dense.parameters()):
            for module in trainee.modules():  # calibration found that channels-last works
                if type(module) is nn.Conv2d:
                    module.to(memory_format=torch.channels_last)
        settings = Settings(
            epochs=recipe.global_epochs, steps=recipe.global_steps, schedule=_thirds
        )
        stage = "Tuning all layers", self._global_share
        self._run(trainee, layers, recipe.global_lr, settings, "tuning", *stage)

    def _run(
        self,
        trainee: nn.Module,
        layers: list[CodebookLayer],
        lr: float,
        settings: Settings,
        record: str,
        stage: str,
        share: float,
    ) -> None:
        layers = list({layer.codebook: layer for layer in layers}.values())  # one of each tie
        codebooks, progress = [layer.codebook for layer in layers], self._progress
        start = progress.done

        def announce(step: str, done: float) -> None:
            progress.advance(
                step if step == RESUMING else stage, start + share * done - progress.done
            )

        settings.autocast, settings.progress = narrow_dtype(trainee), announce
        self._teaching.teach(trainee)

        def loss(batch: Any) -> Tensor:
            found = self._teaching(batch)  # on a branch without these layers, it has no gradient
            return found if found.requires_grad else found + 0 * codebooks[0].sum()

        judge = Judge(trainee, self._teaching.marks, self._feed.first, self._workdir.world)
        keeper = Keeper(trainee, judge)
        with trainable(trainee), ExitStack() as hooks:
            trainee.requires_grad_(False)
            for layer in layers:
                layer.codebook.requires_grad_()
                hooks.enter_context(layer.codebook.register_hook(averaging(layer)))
            optimizer = torch.optim.SGD(codebooks, lr, _MOMENTUM, weight_decay=_WEIGHT_DECAY)
            Loop(trainee, loss, optimizer, settings, self._workdir.inside(record)).run(self._feed)
        if not keeper.is_no_worse(judge.measure()):  # later layers cannot undo a divergence
            keeper.restore()
