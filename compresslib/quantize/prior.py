"""What can be assumed about a layer's inputs when there are no samples of them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .objective import Objective

_NEIGHBOUR_CORRELATION = 0.5
_SQUARED_MEAN = 0.2  # over the variance
_SEGMENT = 1152


def assumed_objective(weight: Tensor, window: Sequence[int]) -> Objective:
    """Inputs share a mean, as after a ReLU, and neighbours in a convolution's `window` are alike.

    Error feedback then makes the errors of a filter, and of a row, add up to nearly zero.
    """
    within = weight.new_ones(1, 1)
    for size in window if math.prod(window) <= _SEGMENT else ():
        places = torch.arange(size).to(weight)
        within = torch.kron(within, _NEIGHBOUR_CORRELATION ** (places[:, None] - places).abs())
    widths = (part.shape[1] for part in weight.split(_SEGMENT - _SEGMENT % len(within), 1))
    hessians = [
        torch.kron(torch.eye(width // len(within)).to(weight), within) + _SQUARED_MEAN
        for width in widths
    ]
    return Objective(weight, hessians, damping=0.01, assumed=True)
