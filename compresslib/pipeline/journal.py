"""Keeps the result of each layer's work, so that a restart does not repeat it."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Generator, nn

from ..train.batches import map_tensors
from ..train.progress import RESUMING
from ..train.workdir import Workdir
from .layers import Layer
from .progress import Progress


def records_for(workdir: Workdir, layers: Iterable[Layer]) -> Workdir:
    """Records go by a layer's number. Those at a folder's top count only the plainest layers."""
    plain = all(
        type(layer.module) in (nn.Linear, nn.Conv2d)
        and not (layer.tied or layer.shares_bias or layer.groups > 1)
        for layer in layers
        if not layer.obstacle
    )
    return workdir if plain else workdir.inside("all-kinds")


class Journal:
    """One stage of a job. The leader does the work, so every process gets the same bits."""

    def __init__(
        self,
        workdir: Workdir,
        stage: str,
        layers: Iterable[Layer],
        generator: Generator,
        progress: Progress,
    ) -> None:
        self._workdir, self._generator, self._progress = workdir, generator, progress
        self.names = {layer: f"{stage}-{place}" for place, layer in enumerate(layers)}
        recorded = workdir.names()
        self.known = {layer for layer, name in self.names.items() if name in recorded}

    def result(self, layer: Layer, work: Callable[[], Any]) -> Any:
        """What `work` returns, which is plain values and tensors."""
        result, state = self._workdir.remember(
            self.names[layer], lambda: (work(), self._generator.get_state())
        )
        self._generator.set_state(state)
        return map_tensors(lambda tensor: tensor.to(layer.module.weight.device), result)

    def announce(self, layer: Layer, stage: str, share: float) -> None:
        self._progress.advance(RESUMING if layer in self.known else f"{stage} {layer.name}", share)
