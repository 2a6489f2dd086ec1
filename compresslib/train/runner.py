"""Runs one of two models on a batch that the other must see unchanged."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from .batches import Forward, call, copy_of, device_of, inputs_of, moved, takes
from .heads import input_to


class Runner:
    def __init__(self, model: nn.Module, forward: Forward | None) -> None:
        self.model, self.device, self._forward = model, device_of(model), forward
        self.takes_labels = takes(model, "labels")
        self.head: Any = None  # a layer to stop short of
        self._weight = next((p for p in model.parameters() if p.is_floating_point()), None)
        self._works_in_place: dict[bool, bool] = {}  # by mode, once it has been seen

    def output(self, batch: Any) -> Any:
        if self._forward:
            return self._forward(self.model, copy_of(batch))
        if isinstance(inputs := batch if type(batch) is Tensor else inputs_of(batch), Tensor):
            return self._on_tensor(inputs)
        if not self.takes_labels:
            inputs.pop("labels", None)
        return call(self.model, copy_of(inputs), self.device)

    def _on_tensor(self, inputs: Tensor) -> Any:
        """A copy would show in a small model's step, so only a model that needs one gets it."""
        mode, weight = self.model.training, self._weight
        dtype = weight.dtype if weight is not None and inputs.is_floating_point() else inputs.dtype
        copies = self._works_in_place.get(mode, True) or inputs.is_inference()
        inputs = moved(inputs, self.device)
        if copies or inputs.dtype != dtype:
            inputs = inputs.to(dtype, copy=True)
        version, output = inputs._version, self.model(inputs)
        self._works_in_place[mode] = self._works_in_place.get(mode) or inputs._version != version
        return output

    def __call__(self, batch: Any) -> Any:
        """The output, or the input of the head if there is one."""
        if self.head is None:
            return self.output(batch)
        return input_to(self.head, partial(self.output, batch))
