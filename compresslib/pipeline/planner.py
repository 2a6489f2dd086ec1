"""Decides how each layer is stored."""

import math
from dataclasses import replace
from random import Random

import torch
from torch import nn

from ..nn.notes import freeze
from ..nn.swap import compressed_type
from ..quantize.allocation import TRIAL_RATES, Option, choose
from ..quantize.methods import PQ, Binary, Dense
from ..train.batches import device_of
from ..train.workdir import Workdir
from .binarize import binary_option, binary_twins
from .calibration import Calibration
from .codes import CodeBudget
from .draft import bytes_needed, draft, halvable_norms, narrowed_by, planned_manifest
from .layers import Layer
from .options import Menu, after_coding, fixed_option, planned_code_bytes
from .progress import Progress
from .recipes import recipe_named
from .report import Report, report_of
from .request import Request
from .rules import check_method, match_rules, method_for
from .sizes import format_size, parse_size
from .swap_check import noticed_layers
from .trials import Trials, run_trials

# Clustered on its weights alone, a network falls apart below about this many bits a weight, or
# once its layers' relative squared errors add up to about this much.
_UNCALIBRATED_RATE, _UNCALIBRATED_LOSS = 3.5, 0.15
# With no target: the predicted KL divergence, or without prices each layer's squared error.
_GENTLE_LOSS, _GENTLE_SQUARED_ERROR = 3e-4, 1e-4


class Planner:
    """Checks a request, at once; `choose` then does the long work."""

    def __init__(
        self, request: Request, layers: list[Layer], workdir: Workdir, progress: Progress
    ) -> None:
        self._model, self.workdir, self.progress = request.model, workdir, progress
        if not any(compressed_type(layer.module) for layer in layers):
            raise ValueError("the model has no Linear, convolution or embedding layer to compress")
        self._budget, memory = request.budget(), parse_size(request.memory, "memory")
        self._apply_rules(request, layers)

        self._facts = dict(request.facts)
        self.data: Calibration | None = None
        if request.batches is not None:
            # The figures are stand-ins of ample length, so that the smallest size stays reachable.
            self._facts |= {"samples": 1234567890, "offered": 9876543210}
            smallest = choose([menu.options() for menu in self._menus.values()], 0)
            errors = Random(0).random
            self._check_reachable([replace(option, error=errors() / 100) for option in smallest])
            swappable = [layer for layer in layers if not layer.obstacle]
            names = [name for layer in swappable for name in layer.members.values()]
            self.data = Calibration(
                self._model, names, request.batches, request.forward, memory, request.seed, workdir
            )
            self._facts["samples"] = self.data.samples
            self._facts["offered"] = request.facts.get("offered", self.data.offered)
            for layer in noticed_layers(self.data, swappable):
                self._menus.pop(layer, None)
                self._binary.pop(layer.module, None)
                self._fixed[layer] = Option(Dense(), 0, reason="the model depends on its type")
        self.generator = torch.Generator(device_of(self._model)).manual_seed(request.seed)
        self.trials: dict[Layer, Trials] = {}

    def _apply_rules(self, request: Request, layers: list[Layer]) -> None:
        """Sort layers into those with a fixed method, and those left to the allocator."""
        if request.method is not None:
            check_method(request.method, "method")
        methods = match_rules(self._model, request.rules or {})
        if recipe := recipe_named(request.recipe):
            methods = recipe.methods(layers) | methods
        harsh = request.batches is not None and self._budget is not None
        self._fixed: dict[Layer, Option] = {}
        self._menus: dict[Layer, Menu] = {}
        for layer in layers:
            if method := method_for(layer, methods) or request.method:
                methods |= dict.fromkeys(layer.members, method)
                if isinstance(method, Binary):
                    self._fixed[layer] = binary_option(layer, method)
                else:
                    self._fixed[layer] = fixed_option(layer, method)
            elif layer.obstacle and not (self._budget and layer.owns_weight):
                self._fixed[layer] = Option(Dense(), 0, reason=layer.obstacle)
            else:
                self._menus[layer] = Menu(layer, TRIAL_RATES[0] if harsh else _UNCALIBRATED_RATE)
        if self._budget is not None:
            self._fixed = self._coded_fixed(calibrated=request.batches is not None)
        norms = {} if request.method else halvable_norms(self._model)
        self._narrowed = {norm: dtype for norm, dtype in norms.items() if norm not in methods}
        self._narrowed |= narrowed_by(methods)
        self._binary = binary_twins(self._model, self._fixed, frozen=True)

    def _coded_fixed(self, calibrated: bool) -> dict[Layer, Option]:
        return {layer: after_coding(layer, o, calibrated) for layer, o in self._fixed.items()}

    def draft(self, choices: dict[Layer, Option]) -> nn.Module:
        return freeze(draft(self._model, choices, self._binary, self._narrowed, self._facts))

    def report(self, choices: dict[Layer, Option]) -> Report:
        """Of the model that these choices should give."""
        if self._budget is None:
            choices = choices | self._coded_fixed(calibrated=self.data is not None)
        return report_of(planned_manifest(self.draft(choices), choices))

    def code_budget(self, choices: dict[Layer, Option]) -> CodeBudget:
        """Keeps the file within the target, if there is one."""
        if self._budget is None:
            return CodeBudget({})
        planned = planned_code_bytes(choices)
        savings = {
            layer: option.method.packed_bytes(layer.rows, layer.columns) - planned[layer]
            for layer, option in choices.items()
            if isinstance(option.method, PQ) and not option.exact
        }
        # What the plan leaves over goes to those that count on coding.
        room, total = self._budget - self._file_bytes(choices), max(1, sum(savings.values()))
        return CodeBudget(
            {layer: planned[layer] + room * part // total for layer, part in savings.items()}
        )

    def _file_bytes(self, choices: dict[Layer, Option]) -> int:
        return bytes_needed(planned_manifest(self.draft(choices), choices))

    def _with(self, options: list[Option]) -> dict[Layer, Option]:
        return self._fixed | dict(zip(self._menus, options, strict=True))

    def _bytes(self, options: list[Option]) -> int:
        return self._file_bytes(self._with(options))

    def _check_reachable(self, smallest: list[Option], why: str = "") -> None:
        if self._budget is None or (needed := self._bytes(smallest)) <= self._budget:
            return
        stuck = {
            layer: sum(p.nbytes for p in layer.module.parameters(recurse=False))
            for layer in (*self._fixed, *self._menus)
            if layer.obstacle
        }
        if sum(stuck.values()) > needed / 10:
            largest = max(stuck, key=stuck.__getitem__)
            why += f". Of {len(stuck)} layers that stay dense, the largest is "
            why += f"{largest.name!r} ({largest.obstacle})"
        raise ValueError(
            f"cannot reach {format_size(self._budget)}: the smallest size for this model is "
            f"{format_size(needed)} ({needed} bytes){why}"
        )

    def choose(self) -> dict[Layer, Option]:
        methods = {layer: menu.to_try for layer, menu in self._menus.items()}
        trials = self.trials = run_trials(
            methods, self.data, self.generator, self.progress, self.workdir
        )
        menus = [
            menu.options(trials[layer], 0 if trials[layer].calibrated else _UNCALIBRATED_RATE)
            for layer, menu in self._menus.items()
        ]
        if self._budget is None:
            priced = any(tried.importance is not None for tried in trials.values())
            enough = _GENTLE_LOSS if priced else _GENTLE_SQUARED_ERROR * len(menus)
            return self._with(choose(menus, math.inf, enough))

        if self.data is None:
            smallest = choose(menus, math.inf, _UNCALIBRATED_LOSS)
            self._check_reachable(
                smallest,
                ", because no calibration data was given, and clustering on the weights alone "
                "would wreck it below that",
            )
        else:
            if self._bytes(choose(menus, 0)) > self._budget:  # no room to spare the unseen layers
                menus = [menu.options(trials[layer]) for layer, menu in self._menus.items()]
            self._check_reachable(smallest := choose(menus, 0))

        # The rest of the file depends a little on the choices, so the budget is found by steps.
        options, least = smallest, sum(option.bytes for option in smallest)
        room = self._budget - self._bytes(smallest)
        while (budget := sum(option.bytes for option in options) + room) > least:
            options = choose(menus, budget)
            if (room := self._budget - self._bytes(options)) >= 0:
                return self._with(options)
        return self._with(smallest)
