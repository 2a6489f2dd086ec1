"""How far a layer's trials move each sample's output, along a given gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..quantize.pq import Quantized
from ..quantize.products import row_products
from .layers import Layer
from .positions import output_rows, output_with, spatial_dims

# From here a sample's gradient of the weight, which serves every trial, beats running each one.
_MANY_POSITIONS = 32


class Trial:
    def __init__(self, quantized: Quantized, shift: Tensor) -> None:
        codes = ops.pack_codes(quantized.indices, len(quantized.codebook))
        self.weight, self.shift = (codes, quantized.codebook, quantized.scales), shift

    def dot(self, matrix: Tensor) -> Tensor:
        """With the decoded weight."""
        return ops.codebook_gradient(matrix, *self.weight)[1] @ self.weight[2]


def _of_one_sample(
    weight: Tensor, inputs: Tensor, slopes: Tensor, trials: Sequence[Trial]
) -> Tensor:
    inputs, slopes = (rows.flatten(0, -2).T.float().contiguous() for rows in (inputs, slopes))
    of_weight, of_bias = row_products(slopes, inputs).contiguous(), slopes.sum(1)
    before = torch.linalg.vecdot(of_weight, weight).sum()
    return torch.stack([trial.dot(of_weight) - before + of_bias @ trial.shift for trial in trials])


def effects(
    layer: Layer, module: Any, inputs: Tensor, gradient: Tensor, trials: Sequence[Trial]
) -> Tensor:
    """The product of `gradient` with the change in the output, as (trials, samples)."""
    weight, slopes = layer.matrix(), output_rows(module, gradient).float()
    looks_up = isinstance(module, nn.Embedding)
    if not (looks_up or spatial_dims(module)) and slopes.shape[1:-1].numel() >= _MANY_POSITIONS:
        pairs = zip(inputs, slopes, strict=True)
        return torch.stack([_of_one_sample(weight, *pair, trials) for pair in pairs], 1)

    def change(trial: Trial) -> Tensor:
        if looks_up:
            return ops.codebook_embedding(inputs, *trial.weight, layer.columns) - weight[inputs]
        matrix = ops.codebook_decode(*trial.weight, layer.columns).sub_(weight).to(inputs.dtype)
        shift = trial.shift.to(inputs.dtype)
        return output_with(module, inputs, layer.weight_of(matrix), shift, gradient)

    return torch.stack(
        [(slopes * output_rows(module, change(trial))).flatten(1).sum(1) for trial in trials]
    )
