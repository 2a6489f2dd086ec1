"""The arguments of `compress` and `plan`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..quantize.methods import Method
from ..train.batches import Forward
from ..train.progress import Callback
from ..train.workdir import Folder
from .recipes import BitGoesDown, recipe_named
from .rules import Rules
from .sizes import parse_size


@dataclass(kw_only=True)
class Request:
    model: nn.Module
    batches: Iterable[Any] | None
    size: int | float | str | None
    ratio: float | None
    method: Method | None = None
    rules: Rules | None = None
    recipe: str | BitGoesDown | None = None
    forward: Forward | None = None
    seed: int
    memory: int | str
    progress: Callback | bool | None
    workdir: Folder | None = None
    distributed: bool = True
    facts: dict[str, Any] = field(default_factory=dict)  # for the root's note

    def check(self) -> None:
        targets = "size", "ratio", "method", "recipe"
        if len(given := [name for name in targets if getattr(self, name) is not None]) > 1:
            raise ValueError(
                f"pass one of size, ratio, method and recipe, not {' and '.join(given)}"
            )
        if recipe_named(self.recipe) and self.batches is None:
            raise ValueError("a recipe needs data to calibrate and train on")

    def settings(self) -> dict[str, Any]:
        """What the result depends on, beside the model and the data."""
        return {
            "the most bytes": self.budget(),
            "memory": parse_size(self.memory, "memory"),
            "recipe": recipe_named(self.recipe),
            "calibration": self.batches is not None,
            **{name: getattr(self, name) for name in ("method", "rules", "forward", "seed")},
        }

    def budget(self) -> int | None:
        """The most bytes for the file, if there is a target."""
        if self.ratio is None:
            return None if self.size is None else parse_size(self.size)
        if not isinstance(self.ratio, int | float) or not 1 <= self.ratio < math.inf:
            raise ValueError(f"ratio must be a number of at least 1, not {self.ratio!r}")
        tensors = set(self.model.state_dict(keep_vars=True).values())
        float32 = sum(4 * t.numel() if t.is_floating_point() else t.nbytes for t in tensors)
        return int(float32 / self.ratio)
