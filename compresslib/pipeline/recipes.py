"""Published set-ups, and the method that each gives a layer."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from ..quantize.methods import PQ, Dense, Method
from .layers import Layer
from .positions import spatial_dims

_CENTROIDS = 256


@dataclass(frozen=True)
class BitGoesDown:
    """The method of "And the Bit Goes Down" (Stock et al., 2019).

    Args:
        blocks: "small" or "large".
        em_steps: The most rounds of clustering for each layer.
        layer_steps: Steps of distillation after each layer. By default one pass over the batches,
            up to the paper's 2,500 steps.
        global_epochs: Passes of the last stage, which tunes all codewords.
        global_steps: Ends that stage sooner.
        layer_lr: By default the paper's 0.05 for 128 samples a step, and less for fewer.
    """

    blocks: str = "small"
    em_steps: int = 100
    layer_steps: int | None = None
    global_epochs: int = 9
    global_steps: int | None = None
    layer_lr: float | None = None
    global_lr: float = 0.01

    def __post_init__(self) -> None:
        if self.blocks not in ("small", "large"):
            raise ValueError(f"blocks must be 'small' or 'large', not {self.blocks!r}")
        for name in "em_steps", "layer_steps", "global_epochs", "global_steps":
            value, optional = getattr(self, name), name in ("layer_steps", "global_steps")
            if not ((type(value) is int and value >= 0) or (optional and value is None)):
                raise ValueError(f"{name} must be a whole number of 0 or more, not {value!r}")
        for name in "layer_lr", "global_lr":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, not {value!r}")

    def methods(self, layers: list[Layer]) -> dict[nn.Module, Method]:
        convolutions = [layer for layer in layers if spatial_dims(layer.module)]
        first = min(convolutions, key=lambda layer: layer.module.in_channels, default=None)
        linears = [layer for layer in layers if isinstance(layer.module, nn.Linear)]
        # The paper has one set-up for its network of 3 x 3 layers, and one for that of bottlenecks.
        pointwise = sum(layer.module.weight.numel() for layer in convolutions if _taps(layer) == 1)
        bottlenecked = 4 * pointwise > sum(layer.module.weight.numel() for layer in convolutions)
        large = self.blocks == "large"

        def method(layer: Layer) -> Method:
            if layer.obstacle:
                return PQ()  # which leaves it dense, with the obstacle as the reason
            if layer is first:
                halves = layer.module.weight.half().isfinite().all()
                return Dense(torch.float16 if halves else None)
            if layer in linears[-1:]:
                return _capped(layer, 4, 1024 if bottlenecked else 2048)
            if _taps(layer) > 1:
                return _capped(layer, _taps(layer) * (1 + large), _CENTROIDS)
            wide = large and bottlenecked and layer in convolutions
            return _capped(layer, 8 if wide else 4, _CENTROIDS)

        return {layer.module: method(layer) for layer in layers}


def _taps(layer: Layer) -> int:
    return math.prod(layer.module.weight.shape[2:])


def _capped(layer: Layer, block: int, centroids: int) -> PQ:
    """To the largest power of two below a quarter of the layer's blocks."""
    quarter = -(-layer.rows * PQ(block).blocks(layer.columns) // 4)
    return PQ(block, min(centroids, 1 << max(1, (quarter - 1).bit_length() - 1)))


RECIPES = {f"bit-goes-down-{blocks}": BitGoesDown(blocks) for blocks in ("small", "large")}


def recipe_named(recipe: str | BitGoesDown | None) -> BitGoesDown | None:
    if recipe is None or isinstance(recipe, BitGoesDown):
        return recipe
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(f"recipe must be one of {list(RECIPES)} or a BitGoesDown, not {recipe!r}")
    return RECIPES[recipe]
