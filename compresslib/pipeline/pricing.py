"""Prices a change in each layer by what it does to the model's output."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

from .. import ops
from ..train.batches import device_of, main_outputs, samples_in, side_outputs
from ..train.padding import real_positions
from .calibration import Calibration
from .effects import Trial, effects
from .layers import Layer
from .positions import output_rows
from .survey import hooked

# The price is KL divergence plus this much of the relative squared error. The second term covers
# outputs that are not logits, for which a softmax can hide any error.
_SQUARED_ERROR_WEIGHT = 0.25
_TEMPERATURE = 1.5


@dataclass
class Prices:
    losses: Tensor  # of each trial
    importance: Tensor  # of each row: its mean squared gradient


def _direction(output: Tensor, batch: Any, may_be_logits: bool, generator: Generator) -> Tensor:
    """A random g such that the expected square of g . change is the price of a small change."""
    values = (output if output.dim() > 1 else output.reshape(-1, 1)).detach().float()
    real = real_positions(batch, values.shape[:-1])
    rows = values if real is None else values[real.to(values.device)]
    noise = torch.randn(2, *rows.shape, generator=generator).to(rows.device)
    finite = rows.nan_to_num(0, 0, 0)
    spread = (finite.sub_(finite.mean(0)) if len(rows) > 1 else finite).norm(dtype=torch.float64)
    direction = noise[0].mul_((_SQUARED_ERROR_WEIGHT**0.5 / spread).nan_to_num(0, 0))
    if may_be_logits and values.dim() <= 3:
        probabilities = (rows / _TEMPERATURE).softmax(-1).nan_to_num_(0)
        drawn = noise[1].mul_(probabilities.sqrt())
        drawn.addcmul_(probabilities, drawn.sum(-1, keepdim=True), value=-1)
        direction.add_(drawn, alpha=(2 * max(1, rows[..., 0].numel())) ** -0.5)
    if real is not None:
        direction = torch.zeros_like(values).index_put_((real.to(values.device),), direction)
    return direction.view(output.shape)


def _probe(
    output: Any, batch: Any, generator: Generator
) -> tuple[list[Tensor], list[Tensor], float]:
    """The tensors that count, a direction for each, and the factor that those are too long by."""
    kinds = [(t, True) for t in main_outputs(output)] + [(t, False) for t in side_outputs(output)]
    kinds = [
        (tensor, logits) for tensor, logits in kinds if tensor.requires_grad and tensor.numel()
    ]
    directions = [_direction(tensor, batch, logits, generator) for tensor, logits in kinds]
    outputs, gain = [tensor for tensor, _ in kinds], 1.0
    if any(tensor.dtype == torch.float16 for tensor in outputs):  # small gradients would vanish
        gain = 1 / max(1e-30, *(float(direction.abs().max()) for direction in directions))
    scaled = [d.mul_(gain).to(tensor.dtype) for d, tensor in zip(directions, outputs, strict=True)]
    return outputs, scaled, gain * len(outputs) ** 0.5


def _row_energies(layer: Layer, module: nn.Module, inputs: Tensor, gradients: Tensor) -> Tensor:
    if not isinstance(module, nn.Embedding):
        return gradients.square().flatten(0, -2).sum(0)
    energies = gradients.square().mean(-1).flatten()
    seen = ops.cluster_sums(energies[:, None], inputs.flatten().long(), layer.rows)[0][:, 0]
    return seen + seen.mean()  # a token that the data lacks will come too


def price(
    data: Calibration,
    batches: Sequence[Any],
    trials: Mapping[Layer, Sequence[Trial]],
    on_batch: Callable[[], None],
) -> dict[Layer, Prices]:
    """Price each trial, with its bias shift, in one backward pass for each batch.

    Layers that no gradient reaches are left out.
    """
    layers = {
        data.dense.get_submodule(n): layer for layer in trials for n in layer.members.values()
    }
    generator = torch.Generator().manual_seed(data.seed + data.world.rank)
    total = data.count(batches)
    prices: dict[Layer, Prices] = {}
    anchor = torch.zeros((), device=device_of(data.dense), requires_grad=True)

    def charge(module: Any, inputs: Tensor, gradient: Tensor) -> None:
        layer = layers[module]
        if not gradient.numel():  # as for an expert that no token chose
            return
        losses = (effects(layer, module, inputs, gradient, trials[layer]) / gain).square().sum(1)
        slopes = output_rows(module, gradient).float() / gain
        known = prices.setdefault(
            layer, Prices(torch.zeros_like(losses), losses.new_zeros(layer.rows))
        )
        share = samples_in(batch) / total
        known.losses += share * losses
        known.importance += share * _row_energies(layer, module, inputs, slopes)

    def tap(module: nn.Module, inputs: Tensor, output: Tensor) -> Tensor:
        output = output + anchor
        if output.requires_grad:
            output.register_hook(partial(charge, module, inputs.detach().clone()))
        return output

    with hooked(layers, after=tap):
        for batch in batches:
            try:
                with torch.enable_grad():
                    output = data.run(data.dense, batch)
                outputs, directions, gain = _probe(output, batch, generator)
                if outputs:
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
