"""Finds a model's layers, and says why some cannot be swapped."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ..nn.attention import SplitAttention
from ..nn.behaviour import has_hooks
from ..nn.layer import CompressedLayer, groups_of
from ..nn.swap import (
    compressed_type,
    copy_with,
    has_own_behaviour,
    leave_nested_path,
    replace,
    splitting_obstacle,
)


@dataclass(eq=False)
class Layer:
    """A weight of two or more dimensions. The first of the modules that hold it names it."""

    members: dict[Any, str]  # each module, with its first name
    obstacle: str  # why it cannot be swapped; empty if it can
    owns_weight: bool  # it is a real parameter named `weight`, which only the members hold
    shares_bias: bool = False  # with a module that would feel a change to it

    @cached_property
    def module(self) -> Any:
        return next(iter(self.members))

    @property
    def name(self) -> str:
        return self.members[self.module]

    @property
    def tied(self) -> bool:
        return len(self.members) > 1

    @property
    def lookups(self) -> int:
        """How many of the members are embeddings."""
        return sum(isinstance(module, nn.Embedding) for module in self.members)

    @property
    def groups(self) -> int:
        return groups_of(self.module)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.module, "bias", None)

    @cached_property
    def _kind(self) -> type[CompressedLayer]:
        return compressed_type(self.module) or CompressedLayer

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        return self.exact_matrix().shape

    @property
    def rows(self) -> int:
        return self._shape[0]

    @property
    def columns(self) -> int:
        return self._shape[1]

    def exact_matrix(self) -> Tensor:
        """The weight with a row for each output, in its own dtype."""
        return self._kind.matrix_of(self.module.weight.detach(), self.groups)

    def matrix(self) -> Tensor:
        return self.exact_matrix().float().contiguous()

    def weight_of(self, matrix: Tensor) -> Tensor:
        return self._kind.weight_of(matrix, self.module.weight.shape, self.groups)


def _obstacle(module: Any) -> str:
    if isinstance(module, nn.MultiheadAttention):
        return splitting_obstacle(module) or "its projections are packed"
    if isinstance(module, ParametrizationList):
        return "is behind a parametrization"
    if compressed_type(module) is None:
        return f"{type(module).__name__} has no compressed form"
    if has_own_behaviour(module):
        return f"{type(module).__name__} has its own behaviour"
    own = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if own - {"bias"} != {"weight"} or module._modules:
        return "has tensors or modules beyond a weight and a bias"
    if has_hooks(module) or any(p._backward_hooks for p in module.parameters()):
        return "has hooks"
    if type(module.weight) is not nn.Parameter:
        return f"its weight is a {type(module.weight).__name__}, not a plain parameter"
    if not module.weight.is_floating_point() or module.weight.numel() == 0:
        return "has no real weights"
    return ""


def _shared_obstacle(members: dict[Any, str], owned: bool) -> str:
    first, *others = members
    if own := _obstacle(first):
        return own
    if not owned:
        return "shares a tensor with another layer"
    for other in others:
        if theirs := _obstacle(other):
            return f"shares its weight with {members[other]}: {theirs}"
    kinds: list[Any] = [(compressed_type(module), groups_of(module)) for module in members]
    if len({(kind.matrix_of, groups) for kind, groups in kinds}) > 1:
        return "shares its weight with a layer that reads it another way round"
    return ""


def names_by_module(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def check_values(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for name, parameter in model.named_parameters():
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} has no values yet: it is lazy or on the meta device")
    for name, module in model.named_modules():
        if isinstance(module, CompressedLayer):
            raise ValueError(f"{name!r} is compressed already; decompress the model first")
        swappable = compressed_type(module) or isinstance(module, nn.MultiheadAttention)
        for key, parameter in module.named_parameters(name, recurse=False):
            if (~parameter.isfinite() if swappable else parameter.isnan()).any():
                raise ValueError(f"{key!r} holds a NaN or an infinity")


def _owners(model: nn.Module) -> Counter[Tensor]:
    return Counter(p for module in model.modules() for p in module.parameters(recurse=False))


def find_layers(model: nn.Module) -> list[Layer]:
    owners = _owners(model)
    groups: dict[Any, dict[Any, str]] = {}
    for name, module in model.named_modules():
        matrices = [p for p in module.parameters(recurse=False) if p.dim() > 1]
        if matrices and not isinstance(module, SplitAttention):
            weight = module._parameters.get("weight")
            groups.setdefault(module if weight is None else weight, {})[module] = name
    layers = []
    for weight, members in groups.items():
        owned = isinstance(weight, Tensor) and owners[weight] == len(members)
        shares_bias = any(owners[module._parameters.get("bias")] > 1 for module in members)
        obstacle = _shared_obstacle(members, owned)
        layers.append(Layer(members, obstacle, owned and weight.is_floating_point(), shares_bias))
    return layers


def with_split_attention(model: nn.Module) -> nn.Module:
    """The model, or a copy that shares its tensors and whose attention calls its projections."""
    owners = _owners(model)
    packed = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention)
        and not splitting_obstacle(module)
        and all(owners[parameter] == 1 for parameter in module.parameters(recurse=False))
    ]
    if not packed:
        return model
    model = copy_with(model, {t: t for t in (*model.parameters(), *model.buffers())})
    modules: list[Any] = [model.get_submodule(name) for name in packed]
    model = replace(model, {module: SplitAttention.of(module) for module in modules})
    leave_nested_path(model)
    return model
