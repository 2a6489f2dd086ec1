"""What every drop-in layer has, however it holds its weight."""

import contextlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.conv import _ConvNd

from ..ops._window import Window, make_window


class Coding(NamedTuple):
    """A buffer whose layout is the kernels' own. A file holds the layer's `indices()` instead."""

    name: str
    shape: tuple[int, int]  # of the indices
    levels: int  # that each can take


def on_meta(kind: type[nn.Module], *args: Any, **kwargs: Any) -> Any:
    """Without drawing values, which on the meta device imports torch's compiler."""
    layer: Any = object.__new__(kind)
    vars(layer)["reset_parameters"] = lambda: None
    layer.__init__(*args, device="meta", **kwargs)
    del vars(layer)["reset_parameters"]
    return layer


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """For another module to take on. The call that `module.compile()` adds would run this one."""
    return {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}


def groups_of(layer: nn.Module) -> int:
    return layer.groups if isinstance(layer, _ConvNd | ConvShell) else 1


class CompressedLayer(nn.Module):
    """Stands in for a torch layer. A representation adds the tensors, and a shell the options."""

    dense_type: type[nn.Module]
    # That layer's constructor arguments, which are its attributes too, apart from `bias`.
    option_names: tuple[str, ...]
    optional_bias = True  # the constructor has that argument too
    representation: str

    bias: nn.Parameter | None

    def __init__(self, *args: Any, device: Any, dtype: torch.dtype | None, **kwargs: Any) -> None:
        """Torch's own layer checks and normalises the arguments. The bias has no values yet."""
        super().__init__()
        dense: Any = on_meta(self.dense_type, *args, **kwargs)
        for name in self.option_names:
            setattr(self, name, getattr(dense, name))
        self.weight_shape: tuple[int, ...] = tuple(dense.weight.shape)
        self.rows, self.columns = self.matrix_of(dense.weight, groups_of(dense)).shape
        self.register_parameter("bias", None)
        if getattr(dense, "bias", None) is not None:
            self.bias = nn.Parameter(torch.empty(self.rows, device=device, dtype=dtype))

    def _put_bias_last(self) -> None:
        """As in torch's layers. An optimizer's saved state relies on the order."""
        if "bias" in self._parameters:
            self._parameters["bias"] = self._parameters.pop("bias")

    @classmethod
    def base_of(cls, kind: type) -> type | None:
        """The class that this one stands in for, if `kind` derives from it."""
        return cls.dense_type if issubclass(kind, cls.dense_type) else None

    @staticmethod
    def matrix_of(weight: Tensor, groups: int) -> Tensor:
        """A dense weight with a row for each output."""
        return weight.flatten(1)

    @staticmethod
    def weight_of(matrix: Tensor, shape: Sequence[int], groups: int) -> Tensor:
        """The inverse of `matrix_of`."""
        return matrix.reshape(shape)

    @classmethod
    def options_of(cls, layer: nn.Module) -> dict[str, Any]:
        """The constructor arguments of a layer of this kind, dense or not."""
        options = {name: getattr(layer, name) for name in cls.option_names}
        return options | ({"bias": layer.bias is not None} if cls.optional_bias else {})

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor arguments beyond torch's."""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(
                f"the weight of a {type(self).__name__} is decoded from its other tensors and "
                "cannot be assigned; decompress the model first"
            )
        super().__setattr__(name, value)

    @property
    def coding(self) -> Coding | None:
        raise NotImplementedError

    def indices(self) -> Tensor:
        raise NotImplementedError

    def set_indices(self, indices: Tensor) -> None:
        raise NotImplementedError

    def end_training(self) -> None:
        """Drop what only training needs."""

    def to_dense(self) -> nn.Module:
        """An ordinary torch layer with the same weight and bias."""
        dense: Any = on_meta(self.dense_type, **self.options_of(self))
        trains = any(p.requires_grad for p in self.parameters() if p is not self.bias)
        weight = self.weight.detach().as_subclass(torch.Tensor)
        dense.weight = nn.Parameter(weight.contiguous(), trains)
        if self.bias is not None:
            dense.bias = nn.Parameter(self.bias.detach().clone(), self.bias.requires_grad)
        return dense.train(self.training)

    def extra_repr(self) -> str:
        settings = (f"{name}={value}" for name, value in self.settings.items() if value)
        # No real layer: `vmap` asks for this, and forbids the random numbers that making one draws.
        options = {"output_padding": ()} | self.options_of(self) | {"bias": self.bias}
        dense: Any = SimpleNamespace(**options)
        return ", ".join([self.dense_type.extra_repr(dense), *settings])


class LinearShell(CompressedLayer):
    dense_type: type[nn.Module] = nn.Linear
    option_names: tuple[str, ...] = ("in_features", "out_features")

    in_features: int
    out_features: int


class ConvShell(CompressedLayer):
    option_names: tuple[str, ...] = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
        "padding_mode",
    )

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str

    # The options as they were at first, and their window. Making one takes as long as a small call.
    _known_window: tuple[Any, Window] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with contextlib.suppress(ValueError):  # as in torch, the first call reports bad options
            self._known_window = self._window_options(), self._window()

    def _padded(self, input: Tensor) -> Tensor:
        """The input with any padding but zeros."""
        if self.padding_mode == "zeros":
            return input
        return F.pad(input, edge_padding(self), self.padding_mode)

    def _window_options(self) -> tuple[Any, Any, Any, Any, int]:
        """With the padding that `_padded` leaves to do."""
        padding = self.padding if self.padding_mode == "zeros" else (0,) * len(self.stride)
        return self.kernel_size, self.stride, padding, self.dilation, self.groups

    def _window(self) -> Window:
        options = self._window_options()
        known = self._known_window
        return known[1] if known and known[0] == options else make_window(*options)


class Conv2dShell(ConvShell):
    dense_type = nn.Conv2d

    # The format of the weight that it stands for. As in torch, the output then has it too.
    channels_last = False

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `to(memory_format=)` reaches only 4-D tensors, so one goes through in the weight's place.
        probe = torch.empty(2, 2, 2, 2, device="cpu", memory_format=self.memory_format)
        self.channels_last = not fn(probe).is_contiguous()
        super()._apply(fn, recurse)
        return self

    def to_dense(self) -> nn.Module:
        return super().to_dense().to(memory_format=self.memory_format)


def edge_padding(conv: Any) -> list[int]:
    """A convolution's padding in the form that `F.pad` takes."""
    edges = []
    for axis in reversed(range(len(conv.kernel_size))):
        if isinstance(conv.padding, str):
            total = conv.dilation[axis] * (conv.kernel_size[axis] - 1) * (conv.padding == "same")
        else:
            total = 2 * conv.padding[axis]
        edges += [total // 2, total - total // 2]
    return edges
