"""Runs a student and its teacher on one batch, and finds the loss between them."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..nn.distillation import DistillationLoss
from ..nn.features import distance
from .batches import (
    Forward,
    evaluating,
    is_splittable,
    labels_of,
    main_outputs,
    map_tensors,
    named_logits,
    own_loss,
    rows_of,
    takes,
    tensors_in,
)
from .heads import ends_with, widest_head
from .randomness import randomness_kept
from .runner import Runner

_REMEMBERED_BYTES = 256 << 20
_PROBED_TOKENS = 8


def _excerpt(batch: Any) -> Any:
    """One sample, and of a sequence of tokens only its start."""
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    if not is_splittable(batch):
        return batch
    return map_tensors(
        lambda t: t[:, :_PROBED_TOKENS] if t.dim() == 2 and not t.is_floating_point() else t,
        rows_of(batch, 0, 1),
    )


def _versions(batch: Any) -> list[tuple[int, int]]:
    """These change when one of the batch's tensors is changed or replaced."""
    found = tensors_in(dict(batch) if isinstance(batch, Mapping) else batch)
    return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in found]


class Teaching:
    """The loss of a batch. The teacher must be in eval mode.

    `logits` says whether the outputs are logits; with None, the first one shows it.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        loss: DistillationLoss,
        forward: Forward | None = None,
        logits: bool | None = None,
        needs_labels: bool = False,
    ) -> None:
        self._teacher, self._loss, self._forward = Runner(teacher, forward), loss, forward
        self._logits, self._needs_labels = logits, needs_labels
        self._remembered: dict[int, tuple[Any, list[Any], Any]] = {}
        self._repeated: set[int] = set()
        self._room = _REMEMBERED_BYTES
        self.teach(student)

    def teach(self, student: nn.Module) -> None:
        """Turn to another student, and keep what the teacher has said."""
        self._student, self._teacher.head = Runner(student, self._forward), None
        decodes = takes(student, "decoder_input_ids")
        self._mask_name = "decoder_attention_mask" if decodes else "attention_mask"
        self._shifts_labels = self._prepared = False

    def expect_again(self, batches: Any) -> None:
        """The teacher's outputs are kept for the batches of a list, as far as room allows."""
        if isinstance(batches, list | tuple) and not (self._forward or self._loss.features.pairs):
            self._repeated |= set(map(id, batches))

    @torch.no_grad()
    def _prepare(self, batch: Any) -> None:
        self._prepared = True
        with evaluating(self._student.model), randomness_kept(None, self._student.device):
            for probe in _excerpt(batch), batch:
                with suppress(Exception):  # a real fault will recur
                    self._find_shift(probe)
                    self._find_heads(probe)
                    return

    def _find_shift(self, batch: Any) -> None:
        """A language model scores each position on the next label, so the first has no loss."""
        labels = labels_of(batch) if isinstance(batch, Mapping) else None
        if self._student.takes_labels and isinstance(labels, Tensor) and labels.dim() == 2:
            first_only = torch.full_like(labels, -100)
            first_only[:, 0] = 0
            own = own_loss(self._student.output({**batch, "labels": first_only}))
            self._shifts_labels = not labels.is_floating_point() and own is not None and not own > 0

    def _find_heads(self, batch: Any) -> None:
        runners, pairs = (self._student, self._teacher), self._loss.features.pairs
        heads = []
        for runner, watched in zip(runners, (pairs, pairs.values()), strict=True):
            found = widest_head(runner.model) if self._logits is not False else None
            if not found or any(not n or f"{found[0]}.".startswith(f"{n}.") for n in watched):
                return
            if self._loss.dim not in (None, -1):
                return
            if not ends_with(found[1], partial(runner.output, batch)):
                return
            heads.append(found[1])
        self._student.head, self._teacher.head = heads

    def _targets(self, batch: Any) -> Any:
        versions = None
        if id(batch) in self._repeated:
            versions = [self._teacher.head, *_versions(batch)]
            if (known := self._remembered.get(id(batch))) and known[1] == versions:
                return known[2]
        with torch.no_grad():
            if self._forward:  # if it augments the batch, the student's must get the same draws
                with randomness_kept(None, self._student.device):
                    output = self._teacher(batch)
            else:
                output = self._teacher(batch)
        if self._logits is None:
            self._logits = self._are_logits(output)
        targets = [output] if isinstance(output, Tensor) else main_outputs(output)
        if self._teacher.device != self._student.device:
            targets = [target.to(self._student.device) for target in targets]
        if versions is not None:
            self._room -= sum(target.untyped_storage().nbytes() for target in targets)
            if self._room >= 0:
                self._remembered[id(batch)] = batch, versions, targets
        return targets

    @property
    def _is_plain(self) -> bool:
        """Whether logits alone make the loss, so that a small step need not wait for the rest."""
        others = self._needs_labels or self._student.head is not None or self._loss.features.pairs
        return bool(self._logits and not others)

    def _are_logits(self, output: Any) -> bool:
        """Maps are not, unless the loss asks for it: a softmax over colours ignores brightness."""
        loss, named = self._loss, named_logits(output)
        tensor = output if named is None else named
        if not isinstance(tensor, Tensor) or tensor.dim() < 2:
            return False
        if self._teacher.head is not None:
            return True
        asked = loss.temperature != 1 or loss.alpha < 1 or loss.dim is not None
        asked |= bool(loss.reverse or loss.standardize or loss.decoupled)
        has_classes = tensor.shape[loss.class_dim(tensor)] > 1
        return has_classes and (tensor.dim() < 4 or named is not None or asked)

    def _labels(self, batch: Any, positions: tuple[int, ...]) -> Tensor | None:
        labels = labels_of(batch)
        if not isinstance(labels, Tensor):
            if self._needs_labels:
                raise ValueError(
                    "alpha below 1 needs labels: give (input, label) pairs or dicts with 'labels'"
                )
            return None
        if self._loss.alpha == 1 and (labels.is_floating_point() or labels.shape != positions):
            return None  # they could only mark padding, and these do not
        if self._shifts_labels:
            labels = F.pad(labels[:, 1:], (0, 1), value=self._loss.ignore_index)
        return labels.to(self._student.device)

    def __call__(self, batch: Any) -> Tensor:
        if not self._prepared:
            self._prepare(batch)
        loss, theirs, output = self._loss, self._targets(batch), self._student(batch)
        if type(batch) is type(output) is Tensor and self._is_plain and theirs:
            return loss.of_logits(output, theirs[0], None, None)
        ours = [output] if isinstance(output, Tensor) else main_outputs(output)
        mask = batch.get(self._mask_name) if isinstance(batch, Mapping) else None
        mask = mask.to(self._student.device) != 0 if isinstance(mask, Tensor) else None
        if not self._logits:
            if self._needs_labels:
                raise ValueError(
                    "alpha below 1 needs logits, and the outputs are not taken for any"
                )
            return loss(mask=mask) if loss.features.pairs else _mean_error(ours, theirs, mask)
        if not (ours and theirs):
            raise ValueError("the student and the teacher must both return floating-point logits")
        classes = -1 if self._student.head is not None else loss.class_dim(ours[0])
        positions = list(ours[0].shape)
        del positions[classes]
        labels = self._labels(batch, tuple(positions))
        counted = mask if mask is not None and list(mask.shape) == positions else None
        if self._student.head is None:
            return loss.plus_features(loss.of_logits(ours[0], theirs[0], labels, counted), mask)
        theirs = theirs[0].to(self._teacher.device)
        sides = ours[0], self._student.head, theirs, self._teacher.head
        return loss.plus_features(loss.of_heads(*sides, labels, counted), mask)


def _mean_error(ours: list[Tensor], theirs: list[Tensor], mask: Tensor | None) -> Tensor:
    shapes = [[tuple(tensor.shape) for tensor in side] for side in (ours, theirs)]
    if not ours or shapes[0] != shapes[1]:
        raise ValueError(
            f"the student's outputs have shapes {shapes[0]} and the teacher's {shapes[1]}; "
            "name modules to match with features=, and pass logits=False"
        )
    return torch.stack([distance(*pair, mask) for pair in zip(ours, theirs, strict=True)]).mean()
