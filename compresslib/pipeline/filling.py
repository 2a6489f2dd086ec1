"""Gives a draft its values: each layer is quantized on the outputs of those before it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.binary import BinaryLayer
from ..nn.codebook import CodebookLayer
from ..nn.notes import annotate
from ..nn.swap import copy_with
from ..quantize.allocation import Option
from ..quantize.binary import quantize_signs
from ..quantize.em import quantize_by_em
from ..quantize.methods import PQ, Binary, Shared
from ..quantize.objective import Objective
from ..quantize.pq import Quantized, quantize_exactly
from ..train.batches import device_of
from .binarize import sign_student_inputs
from .codes import order_centroids, quantize_layer
from .draft import short
from .isolation import reseed
from .journal import Journal
from .layers import Layer
from .planner import Planner
from .progress import layer_shares
from .recipes import recipe_named
from .request import Request
from .tuning import Tuning
from .walk import Walk

_TUNING_SHARE = 0.9  # of a recipe's time


def _fill(result: nn.Module, layer: Layer, quantized: Quantized) -> Any:
    """Gives the layer's twins their values, and returns the first."""
    first: Any = result.get_submodule(layer.name)
    first.set_indices(quantized.indices)
    first.scales.copy_(quantized.scales)
    for source, name in layer.members.items():
        twin: Any = result.get_submodule(name)
        if not isinstance(twin, BinaryLayer):
            # Not a plain copy: on loading, the layer sees whether the table keeps pruned weights.
            twin.load_state_dict({"codebook": quantized.codebook}, strict=False)
        if twin.bias is not None:
            twin.bias.copy_(source.bias)
    return first


def _shift(model: nn.Module, name: str, norm: str | None, shift: Tensor) -> None:
    """Add `shift` to a layer's output. One without a bias gains none: its BatchNorm moves."""
    layer: Any = model.get_submodule(name)
    if getattr(layer, "bias", None) is not None:
        layer.bias += shift
    elif norm is not None:
        model.get_buffer(f"{norm}.running_mean").sub_(shift)


class Filling:
    """The default method and the recipes differ in how they cluster, and in tuning afterwards."""

    def __init__(self, request: Request, planner: Planner, choices: dict[Layer, Option]) -> None:
        self._planner, self._recipe = planner, recipe_named(request.recipe)
        self._result, self._budget = planner.draft(choices), planner.code_budget(choices)
        self._clustered = [x.name for x, option in choices.items() if isinstance(option.method, PQ)]
        self._methods: dict[Layer, PQ | Binary] = {}
        for layer, option in choices.items():
            method, exact = option.method, None
            if isinstance(method, PQ) and option.exact:
                exact = quantize_exactly(layer.exact_matrix(), method)
            if exact:
                _fill(self._result, layer, exact)
            elif isinstance(method, PQ | Binary):
                self._methods[layer] = method
        self._journal = Journal(
            planner.workdir, "layer", self._methods, planner.generator, planner.progress
        )
        reseed(device_of(self._result), request.seed)  # whether or not the trials had to run

        self._tuning: Tuning | None = None
        if (data := planner.data) is not None:
            # It stays dense, and takes on decoded weights: no pass has to decode them again.
            self._student = copy_with(data.dense, {p: p for p in data.dense.parameters()})
            self._magnitudes = sign_student_inputs(data, self._student, self._result)
            if self._recipe:
                self._tuning = Tuning(request, planner, len(self._methods), _TUNING_SHARE)

    def run(self) -> nn.Module:
        share = 1 - self._planner.progress.done - (_TUNING_SHARE if self._tuning else 0)
        shares, most_samples = layer_shares(self._methods, share), 0
        for layer, objective in self._objectives():
            codes, shift, facts = self._journal.result(
                layer, partial(self._solve, layer, objective)
            )
            quantized = Quantized(codes[0].int(), *codes[1:])
            if isinstance(method := self._methods[layer], PQ):
                self._budget.spend(layer, quantized.indices, method)
            target = _fill(self._result, layer, quantized)
            vars(annotate(target)).update(facts)
            most_samples = max(most_samples, facts.get("samples", 0))
            self._journal.announce(layer, "Quantizing", shares[layer])
            if self._tuning and isinstance(target, CodebookLayer):
                record = f"tuning-{self._journal.names[layer]}"
                twins = {name: self._result.get_submodule(name) for name in layer.members.values()}
                self._tuning.tune_layer(self._student, twins, record)
                quantized = replace(quantized, codebook=target.codebook.detach().float())
            if self._planner.data is not None:
                self._carry_forward(layer, quantized, shift)
        if self._tuning:
            self._tuning.tune_all(self._result)
        for name in self._clustered:  # last, since a workdir's records have the first order
            order_centroids(self._result.get_submodule(name))
        if most_samples:  # fewer than were kept, where even the last layer had no room for all
            annotate(self._result).model["samples"] = most_samples
        return self._result

    def _objectives(self) -> Iterator[tuple[Layer, Objective]]:
        if (data := self._planner.data) is None:
            return ((layer, Objective(layer.matrix())) for layer in self._methods)
        blocks = {layer: getattr(method, "block", 1) for layer, method in self._methods.items()}
        known, narrow = self._journal.known, self._recipe is not None
        return iter(Walk(data, data.batches, self._student, blocks, known, narrow))

    def _solve(self, layer: Layer, objective: Objective) -> Any:
        """The layer's codes, the shift of its bias, and the facts for its note."""
        planner, method = self._planner, self._methods[layer]
        if isinstance(method, Binary):
            quantized = quantize_signs(objective)
        elif self._recipe and not isinstance(method, Shared):
            quantized = quantize_by_em(objective, method, planner.generator, self._recipe.em_steps)
            if layer.lookups:  # a model may count on its padding's row being zero
                quantized.scales.mul_(objective.target.any(1))
        else:
            importance = planner.trials[layer].importance if layer in planner.trials else None
            quantized = quantize_layer(
                layer, objective, method, planner.generator, importance, self._budget.limit(layer)
            )
        decoded = quantized.decode(layer.columns)
        facts: dict[str, Any] = {"error": short(objective.relative_error(decoded))}
        if planner.data is not None:
            facts |= {
                key: getattr(objective, key) for key in ("samples", "silent_inputs", "scarce")
            }
        return list(vars(quantized.compact()).values()), objective.bias_shift(decoded), facts

    def _carry_forward(self, layer: Layer, quantized: Quantized, shift: Tensor) -> None:
        """Let the layers after this one see what it has become."""
        assert self._planner.data is not None
        if layer.name in self._magnitudes:
            target = self._result.get_submodule(layer.name)
            target.get_parameter("scales").mul_(self._magnitudes[layer.name])
        twin: Any = self._student.get_submodule(layer.name)
        decoded = layer.weight_of(quantized.decode(layer.columns))
        weight = nn.Parameter(torch.empty_like(twin.weight).copy_(decoded), False)
        for name in layer.members.values():
            self._student.get_submodule(name).weight = weight
        if layer.bias is not None:
            twin.bias = nn.Parameter(twin.bias.clone(), False)
        for model in self._student, self._result:
            _shift(model, layer.name, self._planner.data.survey.norms.get(layer.name), shift)
