"""Turns the steps of a job into one fraction, from which a caller can estimate the time left."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..train.progress import Callback
from .layers import Layer


@dataclass
class Progress:
    callback: Callback | None
    done: float = 0.0

    def advance(self, stage: str, share: float) -> None:
        self.done = min(1.0, self.done + share)
        if self.callback:
            self.callback(stage, self.done)


def layer_shares(layers: Iterable[Layer], total: float) -> dict[Layer, float]:
    """Splits `total` by expected time: part is alike for all layers, part grows with covariance."""
    work = {layer: layer.columns * (layer.columns + layer.rows) for layer in layers}
    all_work = sum(work.values())
    return {
        layer: total * (0.35 / len(work) + 0.65 * own / all_work) for layer, own in work.items()
    }
