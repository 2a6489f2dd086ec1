"""Tries a few methods on each layer, to learn what each would cost the model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Generator, Tensor

from ..quantize.allocation import BLOCK_ALIGNMENT
from ..quantize.methods import PQ
from ..quantize.objective import Objective
from ..quantize.pq import Quantized
from ..train.batches import samples_in
from .calibration import Calibration
from .codes import coded_bytes, try_method
from .layers import Layer
from .pricing import price
from .progress import Progress, layer_shares
from .walk import Walk

_SAMPLES = 250  # to fit the trials, and as many others to price them
_FEWEST_PRICED = 16  # below this, prices are mostly noise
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


def run_trials(
    methods: Mapping[Layer, Sequence[PQ]],
    data: Calibration | None,
    generator: Generator,
    progress: Progress,
) -> dict[Layer, Trials]:
    trials = {layer: Trials() for layer in methods}
    layers = [layer for layer in methods if methods[layer]]
    objectives: Iterable[tuple[Layer, Objective]] = (
        (layer, Objective(layer.matrix())) for layer in layers
    )
    if data:
        fitting, pricing = data.two_samples(_SAMPLES)
        objectives = Walk(data, fitting, data.dense, dict.fromkeys(layers, BLOCK_ALIGNMENT))

    shares = layer_shares(layers, _TRYING_SHARE)
    tried: dict[Layer, list[tuple[Quantized, Tensor]]] = {}
    for layer, objective in objectives:
        trials[layer].calibrated = objective.samples > 0
        for method in methods[layer]:
            quantized = try_method(layer, objective, method, generator)
            trials[layer].code_bytes[method] = coded_bytes(quantized.indices, method)
            decoded = quantized.decode(layer.columns)
            trials[layer].squared_errors[method] = objective.relative_error(decoded) ** 2
            if data and layer.name not in data.survey.read_directly:
                tried.setdefault(layer, []).append(
                    (quantized.compact(), objective.bias_shift(decoded))
                )
        progress.advance(f"Trying {layer.name}", shares[layer])

    prices = {}
    if data and tried and sum(map(samples_in, pricing)) >= _FEWEST_PRICED:
        share = _PRICING_SHARE / len(pricing)
        prices = price(data, pricing, tried, lambda: progress.advance("Pricing the trials", share))
    for layer, found in prices.items():
        priced = trials[layer]
        priced.losses = dict(zip(methods[layer], found.losses.tolist(), strict=True))
        priced.importance = found.importance
        ratios = [priced.losses[pq] / max(e, 1e-30) for pq, e in priced.squared_errors.items()]
        priced.sensitivity = sum(ratios) / len(ratios)
    # A layer that could not be priced is taken to matter as much as any that could.
    highest = max((trials[layer].sensitivity for layer in prices), default=1.0)
    for layer, unpriced in trials.items():
        if layer not in prices:
            unpriced.sensitivity = highest
            unpriced.losses = {pq: highest * e for pq, e in unpriced.squared_errors.items()}
    return trials
