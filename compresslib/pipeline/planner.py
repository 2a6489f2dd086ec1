"""Decides how each layer is stored."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.swap import codebook_type
from ..quantize.allocation import BLOCK_ALIGNMENT, TRIAL_RATES, Option, choose
from ..quantize.methods import Dense, Method
from ..quantize.objective import Objective
from ..quantize.pq import Quantized, quantize
from ..storage.architectures import identify
from .batches import Forward, device_of, samples_in
from .calibration import Calibration
from .draft import bytes_needed, draft, halvable_norms
from .layers import Layer
from .options import Menu, Trials, fixed_option
from .pricing import price
from .progress import Callback, Progress, layer_shares
from .rules import Rules, check_method, match_rules
from .sizes import format_size, parse_size
from .walk import Walk

_TRIAL_SAMPLES = 250
# Clustered on its weights alone, a network falls apart below about this many bits a weight.
_UNCALIBRATED_RATE = 3.5
# With no target: the predicted KL divergence, or without data each layer's squared error.
_GENTLE_LOSS, _GENTLE_SQUARED_ERROR = 3e-4, 1e-4
TRIALS_SHARE, PRICING_SHARE = 0.27, 0.15  # of the time of `compress`


@dataclass(kw_only=True)
class Request:
    """The arguments of `compress` and `plan`."""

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
        given = [name for name in ("size", "ratio", "method") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"pass one of size, ratio and method, not {' and '.join(given)}")
        if self.ratio is None:
            return None if self.size is None else parse_size(self.size)
        if not isinstance(self.ratio, int | float) or not 1 <= self.ratio < math.inf:
            raise ValueError(f"ratio must be a number of at least 1, not {self.ratio!r}")
        tensors = set(self.model.state_dict(keep_vars=True).values())
        return int(
            sum(4 * t.numel() if t.is_floating_point() else t.nbytes for t in tensors) / self.ratio
        )


class Planner:
    """Checks a request, at once; `choose` then does the long work."""

    def __init__(self, request: Request, layers: list[Layer]) -> None:
        self.request, self.progress = request, Progress(request.progress)
        model = request.model
        if not any(codebook_type(layer.module) for layer in layers):
            raise ValueError("the model has no Linear or Conv2d layer to compress")
        self._budget, memory = request.budget(), parse_size(request.memory, "memory")
        if request.method is not None:
            check_method(request.method, "method")
        methods = match_rules(model, request.rules or {})

        calibrated = request.batches is not None
        lowest = TRIAL_RATES[0] if calibrated and self._budget is not None else _UNCALIBRATED_RATE
        self._fixed: dict[Layer, Option] = {}
        self._menus: dict[Layer, Menu] = {}
        for layer in layers:
            if method := methods.get(layer.module, request.method):
                methods[layer.module] = method
                self._fixed[layer] = fixed_option(layer, method)
            elif layer.obstacle:
                self._fixed[layer] = Option(Dense(), 0, reason=layer.obstacle)
            else:
                self._menus[layer] = Menu(layer, lowest)
        norms = {} if request.method else halvable_norms(model)
        self._narrowed = {norm: dtype for norm, dtype in norms.items() if norm not in methods}
        self._narrowed |= {
            m: how.dtype for m, how in methods.items() if isinstance(how, Dense) and how.dtype
        }

        self._facts = dict(request.facts)
        if "architecture" not in self._facts and (architecture := identify(model)):
            self._facts["architecture"] = architecture
        # The counts are stand-ins of ample length, so that the smallest size stays reachable.
        self._facts |= {"samples": 1234567890 * calibrated, "offered": 9876543210 * calibrated}
        self._check_reachable(
            [menu.options() for menu in self._menus.values()],
            "" if calibrated else "no calibration data was given",
        )

        self.data: Calibration | None = None
        if request.batches is not None:
            names = [layer.name for layer in layers if not layer.obstacle]
            self.data = Calibration(
                model, names, request.batches, request.forward, memory, request.seed
            )
            self._facts |= {
                "samples": sum(map(samples_in, self.data.batches)),
                "offered": request.facts.get("offered", self.data.offered),
            }
        self.generator = torch.Generator(device_of(model)).manual_seed(request.seed)
        self.importance: dict[Layer, Tensor | None] = {}

    def draft(self, choices: dict[Layer, Option]) -> nn.Module:
        return draft(self.request.model, choices, self._narrowed, self._facts)

    def _with(self, options: list[Option]) -> dict[Layer, Option]:
        return self._fixed | dict(zip(self._menus, options, strict=True))

    def _check_reachable(self, menus: list[list[Option]], unseen: str) -> None:
        smallest = bytes_needed(self.draft(self._with(choose(menus, 0))))
        if self._budget is not None and self._budget < smallest:
            why = (
                f", because {unseen}, and clustering on the weights alone wrecks a network below "
                f"{_UNCALIBRATED_RATE} bits a weight"
            )
            raise ValueError(
                f"cannot reach {format_size(self._budget)}: the smallest size for this model is "
                f"{format_size(smallest)} ({smallest} bytes){why if unseen else ''}"
            )

    def _objectives(self, layers: list[Layer]) -> Iterator[tuple[Layer, Objective]]:
        if self.data is None:
            return ((layer, Objective(layer.matrix())) for layer in layers)
        alignments = dict.fromkeys(layers, BLOCK_ALIGNMENT)
        return iter(Walk(self.data, self.data.take(_TRIAL_SAMPLES), self.data.dense, alignments))

    def _run_trials(self) -> dict[Layer, Trials]:
        progress = self.progress
        layers = [layer for layer, menu in self._menus.items() if menu.to_try]
        shares = layer_shares(layers, TRIALS_SHARE)
        trials = {layer: Trials() for layer in self._menus}
        tried: dict[Layer, list[tuple[Quantized, Tensor]]] = {}
        for layer, objective in self._objectives(layers):
            trials[layer].calibrated = objective.samples > 0
            for method in self._menus[layer].to_try:
                quantized = quantize(objective, method, self.generator, rounds=0)
                decoded = quantized.decode(layer.columns)
                trials[layer].squared_errors[method] = objective.relative_error(decoded) ** 2
                if self.data:
                    tried.setdefault(layer, []).append(
                        (quantized.compact(), objective.bias_shift(decoded))
                    )
            progress.advance(f"Trying {layer.name}", shares[layer])

        if self.data and tried:
            # Other samples than the trials were fitted to, where there are enough.
            batches = self.data.take(_TRIAL_SAMPLES, from_end=True)
            prices = price(
                self.data,
                batches,
                tried,
                lambda: progress.advance("Pricing the trials", PRICING_SHARE / len(batches)),
            )
            for layer, found in prices.items():
                trials[layer].losses = dict(
                    zip(self._menus[layer].to_try, found.losses.tolist(), strict=True)
                )
                self.importance[layer] = found.importance
        # A layer that could not be priced is taken to matter as much as any that could.
        sensitivity = max((t.sensitivity for t in trials.values() if t.losses), default=1.0)
        for unpriced in (t for t in trials.values() if not t.losses):
            unpriced.losses = {pq: sensitivity * e for pq, e in unpriced.squared_errors.items()}
        return trials

    def choose(self) -> dict[Layer, Option]:
        trials = self._run_trials()
        menus = [
            menu.options(trials[layer], 0 if trials[layer].calibrated else _UNCALIBRATED_RATE)
            for layer, menu in self._menus.items()
        ]
        if self._budget is None:
            enough = _GENTLE_LOSS if self.importance else _GENTLE_SQUARED_ERROR * len(menus)
            return self._with(choose(menus, math.inf, enough))
        unseen = [
            layer.name for layer, t in trials.items() if t.squared_errors and not t.calibrated
        ]
        if unseen and self.data:
            self._check_reachable(
                menus,
                f"calibration showed too little of {len(unseen)} layers, such as {unseen[0]!r}",
            )

        # The rest of the file depends a little on the choices, so the budget is found by steps.
        smallest = choose(menus, 0)
        budget = (
            self._budget
            - bytes_needed(self.draft(self._with(smallest)))
            + sum(o.bytes for o in smallest)
        )
        while True:
            options = choose(menus, budget)
            excess = bytes_needed(self.draft(self._with(options))) - self._budget
            if excess <= 0 or options == smallest:
                return self._with(options)
            budget = sum(option.bytes for option in options) - excess
