"""Finds the layers that a model treats differently once they are no longer torch's own."""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn.swap import copy_with
from ..train.batches import device_of, main_outputs, samples_in
from .calibration import Calibration
from .isolation import reseed
from .layers import Layer


class _StandIn(nn.Module):
    """Computes exactly what a layer does, but like a codebook layer is not of its type."""

    def __init__(self, layer: nn.Module) -> None:
        vars(self).update(vars(layer), forward=layer.forward)


def noticed_layers(data: Calibration, layers: list[Layer]) -> list[Layer]:
    found = [layer.name for layer in _search(data, layers)] if data.batches else []
    names = set().union(*data.world.gather(found))
    return [layer for layer in layers if layer.name in names]


def _search(data: Calibration, layers: list[Layer]) -> list[Layer]:
    batch = min(data.batches, key=samples_in)
    tensors: dict[Any, Any] = {tensor: tensor for tensor in data.dense.parameters()}

    def outputs(swapped: list[Layer]) -> list[Tensor]:
        modules = (data.dense.get_submodule(name) for x in swapped for name in x.members.values())
        reseed(device_of(data.dense), data.seed)
        return main_outputs(
            data.run(copy_with(data.dense, tensors | {m: _StandIn(m) for m in modules}), batch)
        )

    def unnoticed(swapped: list[Layer]) -> bool:
        try:
            torch.testing.assert_close(outputs(swapped), expected, rtol=1e-3, atol=tolerance)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False
        return True

    def search(suspects: list[Layer]) -> list[Layer]:
        if unnoticed(suspects):
            return []
        half = len(suspects) // 2
        return search(suspects[:half]) + search(suspects[half:]) if half else suspects

    expected = outputs([])
    tolerance = 1e-3 * max(
        (float(t.nan_to_num(0, 0, 0).abs().mean()) for t in expected if t.numel()), default=0
    )
    # A model that does not even repeat itself can tell nothing here.
    return [] if unnoticed(layers) or not unnoticed([]) else search(layers)
