"""The arguments of `compress` and `plan`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..quantize.methods import Method
from ..train.batches import Forward
from .progress import Callback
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
    forward: Forward | None = None
    seed: int
    memory: int | str
    progress: Callback | None
    facts: dict[str, Any] = field(default_factory=dict)  # for the root's note

    def budget(self) -> int | None:
        """The most bytes for the file, if there is a target."""
        given = [name for name in ("size", "ratio", "method") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"pass one of size, ratio and method, not {' and '.join(given)}")
        if self.ratio is None:
            return None if self.size is None else parse_size(self.size)
        if not isinstance(self.ratio, int | float) or not 1 <= self.ratio < math.inf:
            raise ValueError(f"ratio must be a number of at least 1, not {self.ratio!r}")
        tensors = set(self.model.state_dict(keep_vars=True).values())
        float32 = sum(4 * t.numel() if t.is_floating_point() else t.nbytes for t in tensors)
        return int(float32 / self.ratio)
