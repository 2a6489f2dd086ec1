"""Prices a change in each layer by what it does to the model's output."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

from ..quantize.pq import Quantized
from ..train.batches import device_of, main_outputs, samples_in
from .calibration import Calibration
from .layers import Layer, apply_weight, output_rows
from .survey import hooked

# The price is KL divergence plus this much of the relative squared error. The second term covers
# outputs that are not logits, for which a softmax can hide any error.
_SQUARED_ERROR_WEIGHT = 0.25
_TEMPERATURE = 1.5


@dataclass
class Prices:
    losses: Tensor  # of each trial
    importance: Tensor  # of each row: its mean squared gradient


def _direction(output: Tensor, outputs: int, generator: Generator) -> Tensor:
    """A random g such that the expected square of g . change is the price of a small change."""
    values = (output if output.dim() > 1 else output.reshape(-1, 1)).detach().double()
    noise = torch.randn(2, *values.shape, generator=generator).to(values)
    finite = values.nan_to_num(0, 0, 0)
    spread = (finite - finite.mean(0) if len(values) > 1 else finite).square().sum()
    direction = noise[0] * (_SQUARED_ERROR_WEIGHT / spread).sqrt().nan_to_num(0, 0)
    if values.dim() <= 3:
        probabilities = (values / _TEMPERATURE).softmax(-1).nan_to_num(0)
        drawn = probabilities.sqrt() * noise[1]
        direction += (drawn - probabilities * drawn.sum(-1, keepdim=True)) * (
            2 * values[..., 0].numel()
        ) ** -0.5
    return (direction * outputs**-0.5).to(output).view_as(output)


def price(
    data: Calibration,
    batches: Sequence[Any],
    trials: Mapping[Layer, Sequence[tuple[Quantized, Tensor]]],
    on_batch: Callable[[], None],
) -> dict[Layer, Prices]:
    """Price each trial, with its bias shift, in one backward pass for each batch.

    Layers that no gradient reaches are left out.
    """
    layers = {data.dense.get_submodule(layer.name): layer for layer in trials}
    generator = torch.Generator().manual_seed(data.seed + data.world.rank)
    total = data.count(batches)
    prices: dict[Layer, Prices] = {}
    anchor = torch.zeros((), device=device_of(data.dense), requires_grad=True)

    def charge(module: Any, inputs: Tensor, share: float, gradient: Tensor) -> None:
        layer = layers[module]
        weight, rows = layer.matrix(), output_rows(module, gradient).float()
        losses = []
        for quantized, shift in trials[layer]:
            change = (quantized.decode(layer.columns) - weight).to(inputs.dtype)
            moved = output_rows(
                module, apply_weight(module, inputs, change, shift.to(inputs.dtype))
            )
            losses.append((rows * moved).sum((1, 2, 3)).square().sum())
        known = prices.setdefault(
            layer, Prices(rows.new_zeros(len(losses)), rows.new_zeros(layer.rows))
        )
        known.losses += share * torch.stack(losses)
        known.importance += share * rows.square().sum((0, 1, 2))

    def tap(module: nn.Module, inputs: Tensor, output: Tensor) -> Tensor:
        output = output + anchor
        if output.requires_grad:
            output.register_hook(
                partial(charge, module, inputs.detach().clone(), samples_in(batch) / total)
            )
        return output

    with hooked(layers, after=tap):
        for batch in batches:
            try:
                with torch.enable_grad():
                    outputs = main_outputs(data.run(data.dense, batch))
                if outputs := [o for o in outputs if o.requires_grad and o.numel()]:
                    directions = [_direction(output, len(outputs), generator) for output in outputs]
                    torch.autograd.grad(outputs, anchor, directions, allow_unused=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                warnings.warn(
                    "the model has no backward pass, so all of its layers are taken to matter "
                    f"equally: {error}",
                    stacklevel=2,
                )
                prices.clear()
                break
            on_batch()
    return _pooled(prices, list(trials), data)


def _pooled(
    own: dict[Layer, Prices], layers: list[Layer], data: Calibration
) -> dict[Layer, Prices]:
    parts = data.world.gather({layer.name: [p.losses, p.importance] for layer, p in own.items()})
    prices = {}
    for layer in layers:
        if found := [part[layer.name] for part in parts if layer.name in part]:
            losses, importance = (torch.stack(each).sum(0) for each in zip(*found, strict=True))
            if losses.isfinite().all() and importance.any():
                prices[layer] = Prices(losses, importance)
    return prices
