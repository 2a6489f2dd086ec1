"""The ways in which one layer could be stored, with their bytes and losses."""

import math
from dataclasses import replace

import torch

from ..quantize.allocation import Option, handicap, menu, predict
from ..quantize.methods import CODEBOOK_DTYPE, PQ, Dense
from ..quantize.objective import Objective
from ..quantize.pq import quantize_exactly
from .codes import coded_bytes, predicted_bytes, quantize_layer
from .layers import Layer
from .trials import Trials

_CALIBRATED_GROWTH = 1.02  # of coded bytes: error feedback spreads the codes a little
_FEWEST_TO_TRIM = 8  # a smaller codebook could not spare a centroid if they spread further


def dense_option(layer: Layer, reason: str = "") -> Option:
    return Option(Dense(), layer.module.weight.nbytes, reason=reason)


def _float_bytes(layer: Layer, method: PQ, exact: bool) -> int:
    unrounded = layer.module.weight.element_size() - CODEBOOK_DTYPE.itemsize if exact else 0
    return method.float_bytes(layer.rows) + method.centroids * method.block * unrounded


def planned_code_bytes(choices: dict[Layer, Option]) -> dict[Layer, int]:
    return {
        layer: option.bytes - _float_bytes(layer, option.method, option.exact)
        for layer, option in choices.items()
        if isinstance(option.method, PQ)
    }


def _exact_option(layer: Layer, method: PQ) -> Option | None:
    exact = quantize_exactly(layer.exact_matrix(), method)
    if exact is None:
        return None
    method = PQ(method.block, len(exact.codebook))
    size = coded_bytes(exact.indices, method) + _float_bytes(layer, method, exact=True)
    return Option(method, size, exact=True, reason="holds its distinct blocks exactly")


def fixed_option(layer: Layer, method: PQ | Dense) -> Option:
    """What asking for `method` gives. It never makes the layer larger."""
    if isinstance(method, Dense):
        return Option(method, 0, reason="as asked")
    if layer.obstacle:
        return Option(Dense(), 0, reason=layer.obstacle)
    option = _exact_option(layer, method) or Option(
        method, method.stored_bytes(layer.rows, layer.columns)
    )
    dense = dense_option(layer, f"too small to gain from {method}")
    return option if option.bytes < dense.bytes else dense


def after_coding(layer: Layer, option: Option, calibrated: bool) -> Option:
    """A fixed option with the bytes that Huffman coding should leave, judged from the weights."""
    method = option.method
    if option.exact or not isinstance(method, PQ):
        return option
    if calibrated and method.centroids < _FEWEST_TO_TRIM:
        return option
    generator = torch.Generator(layer.module.weight.device).manual_seed(0)
    indices = quantize_layer(layer, Objective(layer.matrix()), method, generator).indices
    size = int(coded_bytes(indices, method) * (_CALIBRATED_GROWTH if calibrated else 1))
    return replace(option, bytes=min(option.bytes, size + method.float_bytes(layer.rows)))


class Menu:
    """The choices for a layer whose method is left to the allocator."""

    def __init__(self, layer: Layer, lowest_rate: float) -> None:
        self._layer = layer
        self.to_try: list[PQ] = []
        self._shapes: list[PQ] = []
        self._exact: list[Option] = []
        weight = layer.module.weight
        if not layer.obstacle:
            self.to_try, self._shapes = menu(
                layer.rows, layer.columns, math.prod(weight.shape[2:]), lowest_rate
            )
            blocks = sorted({1, *(pq.block for pq in self.to_try)})
            self._exact = [o for block in blocks if (o := _exact_option(layer, PQ(block)))]
        self._half_error = math.inf
        if weight.element_size() > 2:
            change = (weight.half().to(weight.dtype) - weight).norm(dtype=torch.float64)
            self._half_error = float(change / weight.norm(dtype=torch.float64).clamp_min(1e-300))

    def options(self, trials: Trials | None = None, lowest_rate: float = 0.0) -> list[Option]:
        """Without trials, the options have their sizes alone."""
        layer = self._layer
        reason = layer.obstacle or (
            "its precision is worth the bytes" if self._shapes else "too small for a codebook"
        )
        options = [dense_option(layer, reason), *self._exact]
        if self._half_error < 1e-3:
            loss = self._half_error**2 * (trials.sensitivity if trials else 0.0)
            size = 2 * layer.module.weight.numel()
            options.append(
                Option(Dense(torch.float16), size, loss, self._half_error, reason=reason)
            )
        tried, weight = trials or Trials(), layer.module.weight
        for pq in (pq for pq in self._shapes if pq.rate >= lowest_rate):
            loss = predict(pq, trials.losses) if trials else 0.0
            loss *= handicap(pq, weight.dim() > 2, weight.numel())
            error = predict(pq, trials.squared_errors) ** 0.5 if trials else 0.0
            codes = predicted_bytes(layer, pq, tried.code_bytes, tried.calibrated)
            options.append(Option(pq, codes + pq.float_bytes(layer.rows), loss, error))
        return options
