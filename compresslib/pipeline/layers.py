"""Finds a model's layers, and says why some cannot be swapped."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from ..nn.layer import CompressedLayer, edge_padding
from ..nn.swap import adds_behaviour, compressed_type

GROUPED = "grouped convolution"  # an obstacle to codebooks alone


@dataclass(eq=False)
class Layer:
    """A module with a weight of two or more dimensions."""

    names: list[str]
    module: Any
    obstacle: str  # why it cannot be swapped; empty if it can
    owns_weight: bool  # has a real `weight` parameter, and shares it with no other module

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def rows(self) -> int:
        return len(self.module.weight)

    @property
    def columns(self) -> int:
        return math.prod(self.module.weight.shape[1:])

    def matrix(self) -> Tensor:
        weight: Tensor = self.module.weight
        return weight.detach().flatten(1).float()


def _obstacle(module: Any, owners: Counter[int]) -> str:
    kind = compressed_type(module)
    if kind is None:
        return f"{type(module).__name__} has no compressed form"
    if adds_behaviour(module, kind.dense_type):
        return f"{type(module).__name__} has its own behaviour"
    own = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if own - {"bias"} != {"weight"} or module._modules:
        return "has tensors or modules beyond a weight and a bias"
    if any(hooks for name, hooks in vars(module).items() if name.endswith("_hooks")):
        return "has hooks"
    if any(owners[id(parameter)] > 1 for parameter in module.parameters()):
        return "shares a tensor with another layer"
    if not module.weight.is_floating_point() or module.weight.numel() == 0:
        return "has no real weights"
    if getattr(module, "groups", 1) > 1:
        return GROUPED
    return ""


def names_by_module(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def find_layers(model: nn.Module) -> list[Layer]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for name, parameter in model.named_parameters():
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} has no values yet: it is lazy or on the meta device")
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    layers = []
    for module, names in names_by_module(model).items():
        if isinstance(module, CompressedLayer):
            raise ValueError(f"{names[0]!r} is compressed already; decompress the model first")
        for key, parameter in module.named_parameters(names[0], recurse=False):
            if (~parameter.isfinite() if compressed_type(module) else parameter.isnan()).any():
                raise ValueError(f"{key!r} holds a NaN or an infinity")
        if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False)):
            weight = module._parameters.get("weight")
            owned = weight is not None and weight.is_floating_point() and owners[id(weight)] == 1
            layers.append(Layer(names, module, _obstacle(module, owners), owned))
    return layers


def _padded(conv: nn.Conv2d, inputs: Tensor) -> Tensor:
    edges, mode = edge_padding(conv), conv.padding_mode.replace("zeros", "constant")
    return F.pad(inputs, edges, mode) if any(edges) else inputs


def input_rows(module: nn.Module, inputs: Tensor) -> Tensor:
    """A view of what each output position multiplies: (samples, a, b, *the weight's row shape)."""
    if not isinstance(module, nn.Conv2d):
        return output_rows(module, inputs)
    patches = _padded(module, inputs if inputs.dim() == 4 else inputs[None])
    for axis, size, stride, gap in zip(
        (2, 3), module.kernel_size, module.stride, module.dilation, strict=True
    ):
        patches = patches.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return patches.permute(0, 2, 3, 1, 4, 5)


def output_rows(module: nn.Module, outputs: Tensor) -> Tensor:
    """The outputs as (samples, a, b, channels)."""
    if isinstance(module, nn.Conv2d):
        return (outputs if outputs.dim() == 4 else outputs[None]).permute(0, 2, 3, 1)
    leading = outputs.shape[:-1] or (1,)
    return outputs.reshape(leading[0], 1, math.prod(leading[1:]), outputs.shape[-1])


def pick_positions(rows: Tensor, count: int, generator: Generator) -> tuple[Tensor, ...]:
    """An index of up to `count` different positions of `input_rows` or `output_rows`."""
    samples, height, width = rows.shape[:3]
    flat = torch.randperm(samples * height * width, generator=generator)[:count].sort().values
    flat = flat.to(rows.device)
    return flat // (height * width), flat // width % height, flat % width


def apply_weight(module: Any, inputs: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """The layer's output with another weight, given as a matrix, and another bias."""
    if isinstance(module, nn.Conv2d):
        return module._conv_forward(inputs, matrix.reshape(module.weight.shape), bias)
    return F.linear(inputs, matrix, bias)
