"""Records the outputs of named modules in two models, and measures how far apart they are."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

_TINY = 1e-12


def _module_named(model: nn.Module, name: str, role: str) -> nn.Module:
    modules = dict(getattr(model, "_orig_mod", model).named_modules(remove_duplicate=False))
    if name not in modules:
        hint = "".join(f"; did you mean {near!r}?" for near in get_close_matches(name, modules, 1))
        raise ValueError(f"the {role} has no module named {name!r}{hint}")
    return modules[name]


def _centred(values: Tensor, counted: Tensor | None) -> Tensor:
    """As (positions, channels). Positions that do not count are zero, and stay so."""
    rows = values.flatten(0, -2)
    if counted is None:
        return rows - rows.mean(0)
    return (rows - rows.sum(0) / counted.sum().clamp(min=1)).where(counted.reshape(-1, 1), 0)


def _misalignment(student: Tensor, teacher: Tensor) -> Tensor:
    """One minus the linear kernel alignment of two centred matrices."""
    student, teacher = (rows / (rows.norm() + _TINY) for rows in (student, teacher))
    norms = (student.T @ student).norm() * (teacher.T @ teacher).norm()
    return 1 - (student.T @ teacher).square().sum() / (norms + _TINY)


def distance(student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
    """The relative squared error or, between different widths, the misalignment.

    Neither has parameters to learn. `mask` applies if it has the shape of the positions.
    """
    shapes = f"{tuple(student.shape)} and {tuple(teacher.shape)}"
    dtype = torch.promote_types(student.dtype, torch.float32)
    student, teacher = student.to(dtype), teacher.detach().to(student.device, dtype)
    if student.dim() == teacher.dim() == 4 and student.shape[2] != teacher.shape[2]:
        size = min(student.shape[2], teacher.shape[2]), min(student.shape[3], teacher.shape[3])
        student, teacher = (F.adaptive_avg_pool2d(maps, size) for maps in (student, teacher))
    pairs = enumerate(zip(student.shape, teacher.shape, strict=False))
    widths = [dim for dim, (ours, theirs) in pairs if ours != theirs]
    if student.dim() != teacher.dim() or len(widths) > 1 or widths == [0]:
        raise ValueError(f"features of shapes {shapes} differ in more than their width")
    if widths:
        student, teacher = (values.movedim(widths[0], -1) for values in (student, teacher))
    counted = None
    if mask is not None and mask.shape == student.shape[:-1]:
        # Zeroed, since the host would have to wait for an accelerator to pick the others out.
        counted = mask.to(student.device, torch.bool)[..., None]
        student, teacher = student.where(counted, 0), teacher.where(counted, 0)
    if not widths:
        return (student - teacher).square().sum() / (teacher.square().sum() + _TINY)
    with torch.autocast(student.device.type, enabled=False):
        return _misalignment(_centred(student, counted), _centred(teacher, counted))


class Features:
    """`pairs` maps the names of the student's modules to those of the teacher's."""

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self.pairs = dict(pairs)
        self._seen: dict[str, dict[str, list[Tensor]]] = {"student": {}, "teacher": {}}

    @contextmanager
    def watching(self, student: nn.Module, teacher: nn.Module) -> Iterator[None]:
        sides = ("student", student, self.pairs), ("teacher", teacher, self.pairs.values())
        with ExitStack() as hooks:
            for role, model, names in sides if self.pairs else ():
                seen = self._seen[role]
                hooks.callback(seen.clear)
                hooks.enter_context(model.register_forward_pre_hook(partial(self._forget, seen)))
                for name in set(names):
                    module = _module_named(model, name, role)
                    record = partial(self._record, seen, name)
                    hooks.enter_context(module.register_forward_hook(record))
            yield

    @staticmethod
    def _forget(seen: dict[str, list[Tensor]], *_: Any) -> None:
        seen.clear()

    @staticmethod
    def _record(seen: dict[str, list[Tensor]], name: str, _: Any, __: Any, output: Any) -> None:
        found = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        # Copied, since the next module may work in place.
        seen.setdefault(name, []).extend(t.clone() for t in found if t.is_floating_point())

    def take_distance(self, mask: Tensor | None) -> Tensor:
        """The mean over all that was recorded, which is then forgotten."""
        distances = []
        for ours, theirs in self.pairs.items():
            outputs = self._seen["student"].get(ours, []), self._seen["teacher"].get(theirs, [])
            if not outputs[0] or len(outputs[0]) != len(outputs[1]):
                raise ValueError(
                    f"the student's {ours!r} gave {len(outputs[0])} floating-point tensors and the "
                    f"teacher's {theirs!r} gave {len(outputs[1])}; both modules must run, inside "
                    "`with loss.watching(student, teacher)`"
                )
            try:
                distances += [distance(*pair, mask) for pair in zip(*outputs, strict=True)]
            except ValueError as error:
                raise ValueError(f"cannot match {ours!r} with {theirs!r}: {error}") from None
        for seen in self._seen.values():
            seen.clear()
        return torch.stack([each.to(distances[0]) for each in distances]).mean()
