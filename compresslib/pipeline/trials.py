"""Tries a few methods on each layer, to learn what each would cost the model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Generator, Tensor

from ..quantize.allocation import BLOCK_ALIGNMENT
from ..quantize.methods import PQ
from ..quantize.objective import Objective
from ..quantize.pq import Quantized
from ..train.progress import RESUMING
from ..train.workdir import Workdir
from .calibration import Calibration
from .codes import coded_bytes, try_method
from .effects import Trial
from .journal import Journal
from .layers import Layer
from .pricing import Prices, price
from .progress import Progress, layer_shares
from .walk import Walk

_SAMPLES = 250  # to fit the trials, and as many others to price them
_FEWEST_PRICED = 2
_FEWEST_DRAWS = 16  # of a direction for a sample; below this, prices are mostly noise
_HEDGE = 0.1  # of the upper quartile of sensitivities
_TRYING_SHARE, _PRICING_SHARE = 0.24, 0.2  # of the time of `compress`


@dataclass
class Trials:
    """What trying some methods on one layer showed."""

    calibrated: bool = False
    squared_errors: dict[PQ, float] = field(default_factory=dict)
    losses: dict[PQ, float] = field(default_factory=dict)
    importance: Tensor | None = None  # of each row, where the trials could be priced
    sensitivity: float = 1.0  # loss for each unit of squared error
    code_bytes: dict[PQ, int] = field(default_factory=dict)


def _try(layer: Layer, objective: Objective, methods: Sequence[PQ], generator: Generator) -> Any:
    results = []
    for method in methods:
        quantized = try_method(layer, objective, method, generator)
        decoded = quantized.decode(layer.columns)
        figures = coded_bytes(quantized.indices, method), objective.relative_error(decoded) ** 2
        results.append((vars(quantized.compact()), objective.bias_shift(decoded), *figures))
    return objective.samples > 0, results


def _prices(
    data: Calibration,
    batches: list[Any],
    tried: Mapping[Layer, Sequence[Trial]],
    progress: Progress,
    workdir: Workdir,
) -> dict[Layer, Prices]:
    if (known := workdir.read("prices")) is None:
        share = _PRICING_SHARE / max(1, len(batches))
        found = price(data, batches, tried, lambda: progress.advance("Pricing the trials", share))
        workdir.write("prices", known := {layer.name: vars(p) for layer, p in found.items()})
    else:
        progress.advance(RESUMING, _PRICING_SHARE)
    return {layer: Prices(**known[layer.name]) for layer in tried if layer.name in known}


def _hedge(priced: list[Trials]) -> None:
    """No layer is trusted to be far less sensitive than the more sensitive ones.

    Prices are first-order and from a few samples. Where some layers' are far too high, as a
    detector's are for queries that merely swap places, the others would be starved.
    """
    ranked = sorted(tried.sensitivity for tried in priced)
    for tried in priced:
        least = _HEDGE * ranked[(len(ranked) - 1) * 3 // 4]
        tried.sensitivity += least
        for method, error in tried.squared_errors.items():
            tried.losses[method] += least * error


def run_trials(
    methods: Mapping[Layer, Sequence[PQ]],
    data: Calibration | None,
    generator: Generator,
    progress: Progress,
    workdir: Workdir,
) -> dict[Layer, Trials]:
    trials = {layer: Trials() for layer in methods}
    layers = [layer for layer in methods if methods[layer]]
    objectives: Iterable[tuple[Layer, Objective]] = (
        (layer, Objective(layer.matrix())) for layer in layers
    )
    journal = Journal(workdir, "trial", layers, generator, progress)
    if data:
        fitting, pricing = data.two_samples(_SAMPLES)
        alignments = dict.fromkeys(layers, BLOCK_ALIGNMENT)
        objectives = Walk(data, fitting, data.dense, alignments, journal.known)

    shares = layer_shares(layers, _TRYING_SHARE)
    tried: dict[Layer, list[Trial]] = {}
    for layer, objective in objectives:
        own, work = trials[layer], partial(_try, layer, objective, methods[layer], generator)
        own.calibrated, results = journal.result(layer, work)
        for method, (codes, shift, size, error) in zip(methods[layer], results, strict=True):
            own.code_bytes[method], own.squared_errors[method] = size, error
            if data and layer.name not in data.survey.read_directly:
                tried.setdefault(layer, []).append(Trial(Quantized(**codes), shift))
        journal.announce(layer, "Trying", shares[layer])

    prices = {}
    if data and tried and (samples := data.count(pricing)) >= _FEWEST_PRICED:
        prices = _prices(data, pricing * -(-_FEWEST_DRAWS // samples), tried, progress, workdir)
    for layer, found in prices.items():
        priced = trials[layer]
        priced.losses = dict(zip(methods[layer], found.losses.tolist(), strict=True))
        priced.importance = found.importance.to(layer.module.weight.device)
        ratios = [priced.losses[pq] / max(e, 1e-30) for pq, e in priced.squared_errors.items()]
        priced.sensitivity = sum(ratios) / len(ratios)
    _hedge([trials[layer] for layer in prices])
    # A layer that could not be priced is taken to matter as much as any that could.
    highest = max((trials[layer].sensitivity for layer in prices), default=1.0)
    for layer, unpriced in trials.items():
        if layer not in prices:
            unpriced.sensitivity = highest
            unpriced.losses = {pq: highest * e for pq, e in unpriced.squared_errors.items()}
    return trials
