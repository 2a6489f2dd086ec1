"""The ways in which one layer could be stored, with their bytes and losses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ..nn.notes import rounded
from ..quantize.allocation import Option, menu, predict
from ..quantize.methods import CODEBOOK_DTYPE, PQ, Dense, Method
from ..quantize.pq import quantize_exactly
from .layers import Layer


def dense_option(layer: Layer, reason: str = "") -> Option:
    return Option(Dense(), layer.module.weight.nbytes, reason=reason)


def _exact_option(layer: Layer, method: PQ) -> Option | None:
    weight = layer.module.weight
    exact = quantize_exactly(weight.detach().flatten(1), method)
    if exact is None:
        return None
    method = PQ(method.block, len(exact.codebook))
    unrounded = exact.codebook.nbytes - exact.codebook.numel() * CODEBOOK_DTYPE.itemsize
    size = method.stored_bytes(layer.rows, layer.columns) + unrounded
    return Option(method, size, exact=True, reason="holds its distinct blocks exactly")


def fixed_option(layer: Layer, method: Method) -> Option:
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


@dataclass
class Trials:
    """What trying some methods on a layer showed."""

    calibrated: bool = False
    squared_errors: dict[PQ, float] = field(default_factory=dict)
    losses: Mapping[PQ, float] = field(default_factory=dict)

    @property
    def sensitivity(self) -> float:
        """Loss for each unit of squared error."""
        ratios = [self.losses[pq] / error for pq, error in self.squared_errors.items() if error > 0]
        return sum(ratios) / max(1, len(ratios))


class Menu:
    """The choices for a layer whose method is left to the allocator."""

    def __init__(self, layer: Layer, lowest_rate: float) -> None:
        self._layer = layer
        filter_size = math.prod(layer.module.weight.shape[2:])
        self.to_try, self._shapes = menu(layer.rows, layer.columns, filter_size, lowest_rate)
        exact = (
            _exact_option(layer, PQ(block))
            for block in sorted({1, *(pq.block for pq in self.to_try)})
        )
        self._exact = [option for option in exact if option]
        matrix = layer.matrix().double()
        self._half_error = float(
            (rounded(matrix, torch.float16) - matrix).norm() / matrix.norm().clamp_min(1e-300)
        )

    def options(self, trials: Trials | None = None, lowest_rate: float = 0.0) -> list[Option]:
        """Without trials, the options have their sizes alone."""
        layer, weight = self._layer, self._layer.module.weight
        reason = "too small or too sensitive to gain from a codebook"
        options = [dense_option(layer, reason), *self._exact]
        if weight.element_size() > 2 and weight.abs().max() <= torch.finfo(torch.float16).max:
            loss = self._half_error**2 * (trials.sensitivity if trials and self.to_try else 1.0)
            if self._half_error < 1e-3:
                options.append(
                    Option(
                        Dense(torch.float16),
                        2 * weight.numel(),
                        loss,
                        self._half_error,
                        reason=reason,
                    )
                )
        for pq in (pq for pq in self._shapes if pq.rate >= lowest_rate):
            loss = predict(pq, trials.losses) if trials else 0.0
            error = predict(pq, trials.squared_errors) ** 0.5 if trials else 0.0
            options.append(Option(pq, pq.stored_bytes(layer.rows, layer.columns), loss, error))
        return options
