"""The main job: plan, then quantize each layer on the outputs of the quantized ones before it."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.binary import BinaryLayer
from ..nn.notes import annotate, freeze
from ..nn.swap import copy_with
from ..quantize.allocation import Option
from ..quantize.binary import quantize_signs
from ..quantize.methods import PQ, Binary, Method
from ..quantize.objective import Objective
from ..quantize.pq import Quantized, quantize_exactly
from ..train.batches import Forward, device_of
from .binarize import sign_student_inputs
from .calibration import DEFAULT_MEMORY
from .codes import quantize_layer
from .draft import short
from .isolation import isolated
from .layers import Layer, find_layers
from .planner import Planner
from .progress import Callback, layer_shares
from .report import Report
from .request import Request
from .rules import Rules
from .walk import Walk


def _fill(target: Any, source: Any, quantized: Quantized) -> None:
    target.set_indices(quantized.indices)
    if not isinstance(target, BinaryLayer):
        # Not a plain copy: on loading, the layer sees whether the table keeps pruned weights.
        target.load_state_dict({"codebook": quantized.codebook}, strict=False)
    target.scales.copy_(quantized.scales)
    if source.bias is not None:
        target.bias.copy_(source.bias)


def _shift(model: nn.Module, name: str, norm: str | None, shift: Tensor) -> None:
    """Add `shift` to a layer's output. One without a bias gains none: its BatchNorm moves."""
    layer: Any = model.get_submodule(name)
    if layer.bias is not None:
        layer.bias += shift
    elif norm is not None:
        model.get_buffer(f"{norm}.running_mean").sub_(shift)


def _quantize_layers(planner: Planner, choices: dict[Layer, Option], result: nn.Module) -> None:
    methods: dict[Layer, PQ | Binary] = {}
    for layer, option in choices.items():
        if isinstance(option.method, Binary):
            methods[layer] = option.method
        elif isinstance(option.method, PQ):
            exact = option.exact and quantize_exactly(layer.module.weight.flatten(1), option.method)
            if exact:
                _fill(result.get_submodule(layer.name), layer.module, exact)
            else:
                methods[layer] = option.method

    data, progress, budget = planner.data, planner.progress, planner.code_budget(choices)
    # Calibration cannot measure a grouped convolution.
    measured = {layer: how for layer, how in methods.items() if data and not layer.obstacle}
    objectives: Iterable[tuple[Layer, Objective]] = (
        (layer, Objective(layer.matrix())) for layer in methods if layer not in measured
    )
    if data is not None:
        # The student stays dense, and takes on decoded weights: no pass has to decode them again.
        student = copy_with(data.dense, {p: p for p in data.dense.parameters()})
        magnitudes = sign_student_inputs(data, student, result)
        blocks = {layer: how.block if isinstance(how, PQ) else 1 for layer, how in measured.items()}
        objectives = chain(objectives, Walk(data, data.batches, student, blocks))

    shares, most_samples = layer_shares(methods, 1 - progress.done), 0
    for layer, objective in objectives:
        importance = planner.trials[layer].importance if layer in planner.trials else None
        if isinstance(method := methods[layer], PQ):
            quantized = quantize_layer(
                layer, objective, method, planner.generator, importance, budget.limit(layer)
            )
            budget.spend(layer, quantized.indices, method)
        else:
            quantized = quantize_signs(objective)
        decoded, target = quantized.decode(layer.columns), result.get_submodule(layer.name)
        _fill(target, layer.module, quantized)
        note = annotate(target)
        note.error = short(objective.relative_error(decoded))
        if data is not None:
            note.samples, note.silent_inputs = objective.samples, objective.silent_inputs
            note.scarce, most_samples = objective.scarce, max(most_samples, objective.samples)
            if layer.name in magnitudes:
                target.get_parameter("scales").mul_(magnitudes[layer.name])
            twin: Any = student.get_submodule(layer.name)
            weight = torch.empty_like(twin.weight).copy_(decoded.reshape(twin.weight.shape))
            twin.weight = nn.Parameter(weight, False)
            if twin.bias is not None:
                twin.bias = nn.Parameter(twin.bias.clone(), False)
            for model in student, result:
                _shift(
                    model,
                    layer.name,
                    data.survey.norms.get(layer.name),
                    objective.bias_shift(decoded),
                )
        progress.advance(f"Quantizing {layer.name}", shares[layer])
    if most_samples:  # fewer than were kept, where even the last layer had no room for all
        annotate(result).model["samples"] = most_samples


def run(request: Request) -> nn.Module:
    layers = find_layers(request.model)
    with isolated(device_of(request.model), request.seed):
        planner = Planner(request, layers)
        choices = planner.choose()
        result = planner.draft(choices)
        _quantize_layers(planner, choices, result)
    planner.progress.advance("Done", 1)
    return freeze(result)


def compress(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    size: int | float | str | None = None,
    ratio: float | None = None,
    method: Method | None = None,
    rules: Rules | None = None,
    forward: Forward | None = None,
    seed: int = 0,
    memory: int | str = DEFAULT_MEMORY,
    progress: Callback | None = None,
) -> nn.Module:
    """Return a compressed copy of `model`, which is left untouched.

    Args:
        batches: Calibration data, read once: tensors, (input, label) pairs or dicts of keyword
            arguments. Labels are not used. Without it, layers are clustered on their weights.
        size: The most bytes that the saved file may have, such as "1.54MiB".
        ratio: The same, as how many times smaller than float32.
        method: One method for every layer, in place of a size. With none of these three, the
            size is one that loses next to nothing.
        rules: Methods by whole name, glob or layer type. They win over the three above.
        forward: `forward(model, batch)` returns the output, for batches of any other form.
        seed: The same seed, data and machine give the same file.
        memory: The cap on calibration data and activations. Past it, a seeded subset is used.
        progress: Called with the current step and the fraction of the job that is done.
    """
    return run(Request(**locals()))


def plan(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    size: int | float | str | None = None,
    ratio: float | None = None,
    method: Method | None = None,
    rules: Rules | None = None,
    forward: Forward | None = None,
    seed: int = 0,
    memory: int | str = DEFAULT_MEMORY,
    progress: Callback | None = None,
) -> Report:
    """The report that `compress` aims for with the same arguments, from its trials alone."""
    request, layers = Request(**locals()), find_layers(model)
    with isolated(device_of(model), seed):
        planner = Planner(request, layers)
        planned = planner.report(planner.choose())
    planner.progress.advance("Done", 1)
    return planned
