"""Swapping binary layers into a model."""

from collections.abc import Mapping
from dataclasses import asdict, replace

import torch
from torch import Tensor, nn

from ..nn.activations import centred, lacks_negatives
from ..nn.binary import BinaryLayer
from ..nn.swap import compressed_type, twin_of
from ..quantize.allocation import Option
from ..quantize.methods import PQ, Binary, Dense
from .calibration import Calibration
from .draft import draft, facts_of, narrowed_by
from .layers import Layer, check_values, find_layers
from .rules import Rules, match_rules, method_for
from .signed_inputs import signed_inputs
from .survey import hooked


def binary_option(layer: Layer, method: Binary) -> Option:
    if layer.obstacle:
        return Option(Dense(), 0, reason=layer.obstacle)
    if layer.tied or layer.shares_bias:
        return Option(Dense(), 0, reason="shares a tensor with another layer")
    if compressed_type(layer.module, "binary") is None:
        return Option(Dense(), 0, reason=f"{type(layer.module).__name__} has no binary form")
    return Option(method, 0)


@torch.no_grad()
def binary_twins(
    model: nn.Module, choices: Mapping[Layer, Option], frozen: bool
) -> dict[nn.Module, BinaryLayer]:
    """A binary layer with the signs and bias of each layer that is to have one."""
    methods = {layer: o.method for layer, o in choices.items() if isinstance(o.method, Binary)}
    signed: set[str] = set()
    if any(method.activations for method in methods.values()):
        alone = sum(isinstance(m, nn.Linear | nn.Conv2d) for m in model.modules()) == 1
        signed = signed_inputs(model, alone)
    # Attention multiplies by this layer's weight itself, so its input stays as it is.
    uncalled = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}

    twins = {}
    for layer, method in methods.items():
        dense, weight = layer.module, layer.module.weight
        method = replace(method, activations=False) if dense in uncalled else method
        lone_input = isinstance(dense, nn.Linear) and dense.in_features == 1  # is its own mean
        centre = method.activations and layer.name not in signed and not lone_input
        settings = asdict(method) | {"centre": centre, "frozen": frozen}
        twin = twins[dense] = twin_of(dense, "binary", settings, weight.device, weight.dtype)
        twin.expects_signed_input = method.activations
        twin.requires_grad_(weight.requires_grad).set_weight(weight)
        if dense.bias is not None:
            twin.bias.requires_grad_(dense.bias.requires_grad).copy_(dense.bias)
    return twins


def sign_student_inputs(
    data: Calibration, student: nn.Module, result: nn.Module
) -> dict[str, float]:
    """Make the dense `student` take signs where `result` does, but at its inputs' own magnitude.

    Calibration starts from the dense weights, which expect that magnitude. Returns it by name.
    """
    layers = {
        data.dense.get_submodule(name): (name, layer)
        for name, layer in result.named_modules()
        if isinstance(layer, BinaryLayer) and layer.activations
    }
    magnitudes: dict[str, float] = {}

    def measure(dense: nn.Module, input: Tensor) -> None:
        name, layer = layers[dense]
        layer.centre |= bool(lacks_negatives(input))
        input = centred(input, layer.sample_dims) if layer.centre else input
        magnitudes[name] = float(input.abs().mean().nan_to_num(0)) or 1.0

    if layers:
        with hooked(layers, measure):
            data.run(data.dense, data.batches[0])
    for name, layer in layers.values():
        layer.sign_inputs(student.get_submodule(name), magnitudes.get(name, 1.0))
    return magnitudes


def binarize(
    model: nn.Module,
    *,
    activations: bool = False,
    stochastic: bool = False,
    rules: Rules | None = None,
) -> nn.Module:
    """Return a copy of `model` with trainable binary layers, the first and last included.

    Train it with any loop and optimizer, or with `fit`, and then `freeze` it.

    Args:
        activations: Layers take the signs of their inputs too. One whose input may have no
            negative values, as after a ReLU, first subtracts each sample's mean.
        stochastic: In train mode, the weights' signs are drawn at random.
        rules: `Binary(...)` or `Dense()` by whole name, glob or layer type. They win over the two
            above.
    """
    check_values(model)
    default, layers = Binary(activations, stochastic), find_layers(model)
    methods = match_rules(model, rules or {})
    choices = {}
    for layer in layers:
        method = method_for(layer, methods) or default
        if isinstance(method, PQ):
            raise ValueError(f"binarize takes Binary and Dense rules; for {method} use compress")
        if isinstance(method, Binary):
            choices[layer] = binary_option(layer, method)
        else:
            choices[layer] = Option(method, 0, reason="as asked")
    twins = binary_twins(model, choices, frozen=False)
    if not twins:
        why = "".join(f"; {x.name!r} stays dense: {choices[x].reason}" for x in layers[:3])
        raise ValueError(f"the model has no Linear or Conv2d layer to binarize{why}")
    return draft(model, choices, twins, narrowed_by(methods), facts_of(model))
