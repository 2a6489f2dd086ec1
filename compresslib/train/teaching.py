"""Runs a student and its teacher on one batch, and finds the loss between them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..nn.distillation import DistillationLoss
from ..nn.features import distance
from .batches import (
    Forward,
    evaluating,
    is_plain,
    labels_of,
    main_outputs,
    moved,
    named_logits,
    side_outputs,
    takes,
    tensors_in,
)
from .heads import FEWEST_CLASSES
from .padding import attended, keywords_of
from .probing import final_head, shifts_labels
from .randomness import randomness_kept
from .runner import Runner

_REMEMBERED_BYTES = 256 << 20
# A softmax cannot see all errors of outputs that only look like logits, such as a regression's.
_GUESSED_LOGIT_WEIGHT = 0.05

type _Outputs = tuple[list[Tensor], list[Tensor]]  # the main ones, and those beside them


def _versions(batch: Any) -> list[tuple[int, int]]:
    """These change when one of the batch's tensors is changed or replaced."""
    return [(id(t), 0 if t.is_inference() else t._version) for t in tensors_in(batch)]


def _tensors(output: Any) -> _Outputs:
    if isinstance(output, Tensor):
        return [output], []
    return main_outputs(output), side_outputs(output)


def _shapes(tensors: list[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


class Teaching:
    """The loss of a batch. The teacher must be in eval mode.

    `logits` says whether the outputs are logits; with None, the first one shows it. If that is a
    guess and `hedges`, the loss gains a term that is right either way.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        loss: DistillationLoss,
        forward: Forward | None = None,
        logits: bool | None = None,
        needs_labels: bool = False,
        hedges: bool = False,
    ) -> None:
        self._teacher, self._forward = Runner(teacher, forward), forward
        self._loss = self._asked_loss = loss
        self._logits, self._needs_labels, self._hedges = logits, needs_labels, hedges
        self._remembered: dict[int, tuple[Any, list[Any], Any]] = {}
        self._repeated: set[int] = set()
        self._room = _REMEMBERED_BYTES
        self.teach(student)

    def teach(self, student: nn.Module) -> None:
        """Turn to another student, and keep what the teacher has said."""
        self._student, self._teacher.head = Runner(student, self._forward), None
        self._shared = set(student.modules()).intersection(self._teacher.model.modules())
        decodes = takes(student, "decoder_input_ids")
        self._mask_name = "decoder_attention_mask" if decodes else "attention_mask"
        self._shifts_labels = self._prepared = self._is_plain = False

    def expect_again(self, batches: Any) -> None:
        """The teacher's outputs are kept for the batches of a list, as far as room allows."""
        if isinstance(batches, list | tuple) and not (self._forward or self._loss.features.pairs):
            self._repeated |= set(map(id, batches))

    @torch.no_grad()
    def _prepare(self, batch: Any) -> None:
        student, teacher, pairs = self._student, self._teacher, self._loss.features.pairs
        with evaluating(student.model), randomness_kept(None, student.device):
            self._shifts_labels, self._prepared = shifts_labels(student, batch), True
            if self._logits is False or self._loss.dim not in (None, -1):
                return
            heads = final_head(student, batch, pairs), final_head(teacher, batch, pairs.values())
            if None not in heads:
                student.head, teacher.head = heads

    def _targets(self, batch: Any) -> _Outputs:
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
            self._guess_kind(output)
        targets = _tensors(output)
        if self._teacher.device != self._student.device:
            targets = moved(targets, self._student.device)
        if versions is not None:
            self._room -= sum(t.untyped_storage().nbytes() for part in targets for t in part)
            if self._room >= 0:
                self._remembered[id(batch)] = batch, versions, targets
        return targets

    def _guess_kind(self, output: Any) -> None:
        loss, named = self._loss, named_logits(output)
        tensor = output if named is None else named
        self._logits = self._teacher.head is not None
        if self._logits or not isinstance(tensor, Tensor) or tensor.dim() < 2:
            return
        asked = loss.temperature != 1 or loss.alpha < 1 or loss.dim is not None
        asked |= bool(loss.reverse or loss.standardize or loss.decoupled or loss.logit_weight)
        classes = tensor.shape[loss.class_dim(tensor)]
        # Maps are more often pictures than logits.
        self._logits = classes > 1 and (tensor.dim() < 4 or named is not None or asked)
        if self._logits and self._hedges and not asked and classes < FEWEST_CLASSES:
            self._loss = copy.copy(loss)
            self._loss.logit_weight = _GUESSED_LOGIT_WEIGHT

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
        return None if self._are_idle(labels) else moved(labels, self._student.device)

    def _are_idle(self, labels: Tensor) -> bool:
        """Whether they could only mark padding, and are known to mark none."""
        loss = self._loss
        if loss.alpha < 1 or loss.decoupled or not labels.is_cpu or labels.is_floating_point():
            return False
        if not is_plain(labels):
            return False
        return loss.ignore_index not in (labels.tolist() if labels.dim() == 1 else labels.numpy())

    def _is_all_input(self, batch: Any) -> bool:
        """A tensor, alone or with idle labels."""
        if type(batch) not in (list, tuple):
            return type(batch) is Tensor
        if len(batch) == 2 and not (type(batch[1]) is Tensor and self._are_idle(batch[1])):
            return False
        return bool(batch) and type(batch[0]) is Tensor

    def _mask(self, batch: Any) -> Tensor | None:
        mask = keywords_of(batch).get(self._mask_name)
        return attended(moved(mask, self._student.device)) if isinstance(mask, Tensor) else None

    def _outputs(self, batch: Any) -> tuple[Any, _Outputs]:
        if not self._prepared:
            self._prepare(batch)
        for module in self._shared:  # they are the teacher's too
            module.training = False
        theirs = self._targets(batch)
        return self._student(batch), theirs

    def __call__(self, batch: Any) -> Tensor:
        output, theirs = self._outputs(batch)
        # A short cut, since the search for masks and labels would show in a small model's step.
        if self._is_plain and type(output) is Tensor and self._is_all_input(batch):
            return self._loss.of_logits(output, theirs[0][0], None, None)
        return self._between(self._loss, batch, output, theirs)

    def marks(self, batch: Any) -> list[Tensor]:
        """The loss; and, if it was hedged, the loss that was asked for."""
        output, theirs = self._outputs(batch)
        marks = [self._between(self._loss, batch, output, theirs)]
        if self._loss is not self._asked_loss:
            marks.append(self._between(self._asked_loss, batch, output, theirs, features=False))
        return marks

    def _between(
        self,
        loss: DistillationLoss,
        batch: Any,
        output: Any,
        targets: _Outputs,
        features: bool = True,
    ) -> Tensor:
        (ours, our_sides), (theirs, their_sides) = _tensors(output), targets
        if _shapes(our_sides) != _shapes(their_sides):  # as the features of a narrower student
            our_sides = their_sides = []
        mask, head = self._mask(batch), self._student.head
        if not self._logits:
            if self._needs_labels:
                raise ValueError("alpha below 1 needs logits, and these outputs are not")
            if loss.features.pairs:
                return loss(mask=mask)
            return _mean_error(ours + our_sides, theirs + their_sides, mask)
        if not (ours and theirs):
            raise ValueError("the student and the teacher must both return floating-point logits")
        self._is_plain = head is None and not (self._needs_labels or loss.features.pairs)
        positions = list(ours[0].shape)
        del positions[-1 if head is not None else loss.class_dim(ours[0])]
        labels = self._labels(batch, tuple(positions))
        counted = mask if mask is not None and list(mask.shape) == positions else None
        if head is None:
            found = loss.of_logits(ours[0], theirs[0], labels, counted)
        else:
            hidden = moved(theirs[0], self._teacher.device)
            found = loss.of_heads(ours[0], head, hidden, self._teacher.head, labels, counted)
        if our_sides:
            found = found + _mean_error(our_sides, their_sides, mask)
        return loss.plus_features(found, mask) if features else found


def _mean_error(ours: list[Tensor], theirs: list[Tensor], mask: Tensor | None) -> Tensor:
    shapes = _shapes(ours), _shapes(theirs)
    if not ours or shapes[0] != shapes[1]:
        raise ValueError(
            f"the student's outputs have shapes {shapes[0]} and the teacher's {shapes[1]}; "
            "name modules to match with features=, and pass logits=False"
        )
    return torch.stack([distance(*pair, mask) for pair in zip(ours, theirs, strict=True)]).mean()
