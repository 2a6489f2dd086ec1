"""Hinton's distillation loss, and its variants."""

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.kl import REDUCTIONS, distill_kl
from .features import Features
from .head import chunked_loss, in_working_precision
from .squares import KLAndSquares, differences

_DECOUPLED_WEIGHTS = 1.0, 8.0


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _split_at(logits: Tensor, target: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Two logits, for the target and for all other classes; and the logits without the target."""
    others = logits.scatter(-1, target, -math.inf)
    rest = (others / temperature).logsumexp(-1, keepdim=True) * temperature
    return torch.cat([logits.gather(-1, target), rest], -1), others


def _rows(values: Tensor, positions: tuple[int, ...], places: Tensor | None) -> Tensor:
    """One for each position, or for those at `places`."""
    rows = values.reshape(math.prod(positions), *values.shape[len(positions) :])
    return rows if places is None else rows[places.to(rows.device)]


def _reduced(losses: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    """Of one loss for each position, which is zero outside the mask."""
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    return losses.sum() / (max(1, losses.numel()) if mask is None else mask.sum().clamp(min=1))


class DistillationLoss(nn.Module):
    """alpha T² KL(teacher ‖ student) at temperature T, plus (1 - alpha) cross-entropy.

    Without labels it is T² KL alone. No gradient goes to the teacher.

    Args:
        ignore_index: Positions with this label count in neither term.
        dim: Where the classes lie. By default last, but second in maps such as (N, C, H, W).
        reverse: KL(student ‖ teacher), which seeks the teacher's modes.
        standardize: Give each position's logits mean 0 and variance 1 before the KL.
        decoupled: Weigh the KL of "the target or not" apart from that among the other classes: a
            pair of weights, or True for (1, 8). Without labels the target is the teacher's choice.
        logit_weight: Add this much of the logits' mean squared difference to the soft term.
        features: Names of modules whose outputs should match, or a dict from the student's names
            to the teacher's. Both models must then run inside `watching`.
    """

    def __init__(
        self,
        temperature: float = 1.0,
        alpha: float = 0.9,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        dim: int | None = None,
        reverse: bool = False,
        standardize: bool = False,
        decoupled: bool | tuple[float, float] = False,
        logit_weight: float = 0.0,
        features: str | Iterable[str] | Mapping[str, str] = (),
        feature_weight: float = 1.0,
    ) -> None:
        super().__init__()
        names = [features] if isinstance(features, str) else list(features)
        weights = _DECOUPLED_WEIGHTS if decoupled is True else decoupled or None
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, not {temperature!r}")
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha, the soft term's share, must be from 0 to 1, not {alpha!r}")
        if reduction not in (allowed := ("mean",) if names else REDUCTIONS):
            raise ValueError(f"reduction must be one of {allowed}, not {reduction!r}")
        if weights and not (
            isinstance(weights, tuple | list) and len(weights) == 2 and min(weights) >= 0
        ):
            raise ValueError(f"decoupled must be True or two weights of 0 or more, not {weights!r}")
        for name, weight in ("logit_weight", logit_weight), ("feature_weight", feature_weight):
            if not 0 <= weight < math.inf:
                raise ValueError(f"{name} must be 0 or more, not {weight!r}")
        self.logit_weight = logit_weight
        self.temperature, self.alpha, self.ignore_index = temperature, alpha, ignore_index
        self.reduction, self.dim, self.feature_weight = reduction, dim, feature_weight
        self.reverse, self.standardize, self.decoupled = reverse, standardize, weights
        self.features = Features(
            features if isinstance(features, Mapping) else {name: name for name in names}
        )

    def extra_repr(self) -> str:
        names = "temperature", "alpha", "ignore_index", "reduction"
        settings = {name: getattr(self, name) for name in names}
        options = "dim", "reverse", "standardize", "decoupled", "logit_weight"
        settings |= {name: value for name in options if (value := getattr(self, name))}
        if self.features.pairs:
            settings |= {"features": self.features.pairs, "feature_weight": self.feature_weight}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())

    def watching(self, student: nn.Module, teacher: nn.Module) -> AbstractContextManager[None]:
        """Record the `features` of both models, for the next call of the loss."""
        return self.features.watching(student, teacher)

    def class_dim(self, logits: Tensor) -> int:
        return self.dim if self.dim is not None else 1 if logits.dim() > 3 else -1

    def forward(
        self,
        student: Tensor | None = None,
        teacher: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The loss of two tensors of logits; with neither, that of the features alone.

        `labels` are classes or probabilities. `mask` is true at the positions that count.
        """
        if student is None and teacher is None and self.features.pairs:
            return self.feature_weight * self.features.take_distance(mask)
        return self.plus_features(self.of_logits(student, teacher, labels, mask), mask)

    def through_heads(
        self,
        student: Tensor,
        student_head: nn.Module,
        teacher: Tensor,
        teacher_head: nn.Module,
        labels: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The loss of `student_head(student)` and `teacher_head(teacher)`, for linear heads.

        It holds the logits of a few hundred positions at a time.
        """
        loss = self.of_heads(student, student_head, teacher, teacher_head, labels, mask)
        return self.plus_features(loss, mask)

    def plus_features(self, loss: Tensor, mask: Tensor | None) -> Tensor:
        if not self.features.pairs:
            return loss
        return loss + self.feature_weight * self.features.take_distance(mask).to(loss.device)

    def of_logits(self, student: Any, teacher: Any, labels: Any, mask: Tensor | None) -> Tensor:
        if not (isinstance(student, Tensor) and isinstance(teacher, Tensor)):
            found = f"{type(student).__name__} and {type(teacher).__name__}"
            raise TypeError(f"the student's and the teacher's logits must be tensors, not {found}")
        if student.shape != teacher.shape:
            raise ValueError(
                f"the student's logits have shape {tuple(student.shape)}, but the teacher's have "
                f"shape {tuple(teacher.shape)}"
            )
        if (dim := self.class_dim(student)) != -1:
            if labels is not None and labels.shape == student.shape:
                labels = labels.movedim(dim, -1)
            student, teacher = student.movedim(dim, -1), teacher.movedim(dim, -1)
        mask = self._counted(tuple(student.shape), labels, mask)
        teacher = teacher.detach() if teacher.requires_grad else teacher
        return self._mixed(student, teacher, labels, mask, self.reduction)

    def of_heads(
        self, student: Tensor, ours: Any, teacher: Tensor, theirs: Any, labels: Any, mask: Any
    ) -> Tensor:
        if self.reduction == "none":
            raise ValueError("a loss through heads needs the reduction 'mean' or 'sum'")
        for head in ours, theirs:
            if not is_linear(head):
                raise TypeError(f"a head must compute F.linear(input, weight, bias), unlike {head}")
        shape = *student.shape[:-1], ours.out_features
        if shape != (other := (*teacher.shape[:-1], theirs.out_features)):
            raise ValueError(
                f"the student's logits would have shape {shape}, but the teacher's shape {other}"
            )
        mask = self._counted(shape, labels, mask)
        # Positions that do not count are dropped before they cost a product.
        places = None if mask is None else mask.flatten().nonzero()[:, 0]
        student, teacher = (_rows(t, shape[:-1], places) for t in (student, teacher.detach()))
        labels = None if labels is None else _rows(labels, shape[:-1], places)
        with torch.no_grad():
            teacher, weight, bias = in_working_precision(teacher, theirs.weight, theirs.bias)

        def of_rows(logits: Tensor, rows: slice) -> Tensor:
            with torch.no_grad():
                targets = F.linear(teacher[rows], weight, bias).to(logits.device)
            some = None if labels is None else labels[rows]
            return self._mixed(logits, targets, some, None, "sum")

        total = chunked_loss(of_rows, student, ours.weight, ours.bias)
        return total if self.reduction == "sum" else total / max(1, len(student))

    def _counted(self, shape: tuple[int, ...], labels: Any, mask: Tensor | None) -> Tensor | None:
        """Checks the labels and the mask against logits with their classes last, and joins them."""
        if not shape or shape[-1] < 2:
            raise ValueError(f"logits of shape {shape} have no classes to choose between")
        if mask is not None:
            if mask.shape != shape[:-1] or mask.is_floating_point():
                raise ValueError(
                    f"mask must be boolean or integer with shape {shape[:-1]}, not "
                    f"{mask.dtype} with shape {tuple(mask.shape)}"
                )
            mask = mask.bool()
        if labels is None:
            return mask
        if labels.shape != (shape if labels.is_floating_point() else shape[:-1]):
            raise ValueError(
                f"labels of shape {tuple(labels.shape)} are neither classes nor probabilities "
                f"for {shape[-1]} classes at positions of shape {shape[:-1]}"
            )
        if labels.is_floating_point():
            return mask
        labelled = labels.long() != self.ignore_index
        return labelled if mask is None else mask & labelled

    def _mixed(
        self, student: Tensor, teacher: Tensor, labels: Any, mask: Tensor | None, reduction: str
    ) -> Tensor:
        uses_labels = labels is not None and self.alpha < 1
        if mask is not None and (uses_labels or self.standardize or self.decoupled):
            # The kernel skips padding whatever it holds, but torch's operations spread its NaNs.
            student, teacher = (logits.where(mask[..., None], 0) for logits in (student, teacher))
            if labels is not None:
                labels = labels.where(mask[..., None] if labels.is_floating_point() else mask, 0)
        if not uses_labels:
            return self._soft(student, teacher, labels, mask, reduction)
        hard = self._hard(student, labels, mask, reduction)
        if self.alpha == 0:
            return hard
        return hard.lerp(self._soft(student, teacher, labels, mask, reduction).to(hard), self.alpha)

    def _hard(self, student: Tensor, labels: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
        rows = _widened(student).reshape(-1, student.shape[-1])
        targets = labels.reshape(rows.shape) if labels.is_floating_point() else labels.long()
        losses = F.cross_entropy(
            rows, targets if labels.is_floating_point() else targets.flatten(), reduction="none"
        ).view(student.shape[:-1])
        return _reduced(losses if mask is None else losses * mask, mask, reduction)

    def _soft(
        self, student: Tensor, teacher: Tensor, labels: Any, mask: Tensor | None, reduction: str
    ) -> Tensor:
        if not self.logit_weight:
            return self._divergence(student, teacher, labels, mask, reduction)
        plain = reduction == "mean" and not (self.reverse or self.standardize or self.decoupled)
        if plain and KLAndSquares.takes(student, teacher, self.temperature):
            mask = None if mask is None else mask.contiguous()
            return KLAndSquares.apply(student, teacher, mask, self.temperature, self.logit_weight)
        squares = _reduced(differences(student, teacher, mask).square().mean(-1), mask, reduction)
        soft = self._divergence(student, teacher, labels, mask, reduction)
        return soft.add(squares, alpha=self.logit_weight)

    def _divergence(
        self, student: Tensor, teacher: Tensor, labels: Any, mask: Tensor | None, reduction: str
    ) -> Tensor:
        def divergence(ours: Tensor, theirs: Tensor) -> Tensor:
            pair = (theirs, ours) if self.reverse else (ours, theirs)
            return distill_kl(*pair, self.temperature, mask=mask, reduction=reduction)

        if self.standardize:
            student, teacher = (
                F.layer_norm(_widened(logits), logits.shape[-1:], eps=1e-7)
                for logits in (student, teacher)
            )
        if not self.decoupled:
            return divergence(student, teacher)
        target = teacher if labels is None else labels
        target = (target.argmax(-1) if target.is_floating_point() else target.long())[..., None]
        parts = (_split_at(_widened(z), target, self.temperature) for z in (student, teacher))
        pairs, others = zip(*parts, strict=True)
        # A teacher that allows only the target has no view on the other classes.
        has_view = ~pairs[1][..., 1:].isneginf()
        of_target = divergence(*pairs)
        of_others = divergence(*(logits.where(has_view, 0) for logits in others))
        return self.decoupled[0] * of_target + self.decoupled[1] * of_others


def is_linear(module: nn.Module) -> bool:
    """Whether its output is `F.linear(input, module.weight, module.bias)`."""
    if getattr(module, "dense_type", None) is nn.Linear:
        return not getattr(module, "activations", False)
    return type(module).forward is nn.Linear.forward and "forward" not in vars(module)
