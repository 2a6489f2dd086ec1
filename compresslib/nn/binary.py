"""Drop-in layers whose weight is `scales[:, None] * signs`, trained as in BinaryConnect."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops._binary_reference import PANEL, bits_shape
from ..ops.binary import try_conv2d, try_linear
from .activations import SignInput, centred, lacks_negatives, unfusable
from .clipping import clip_after_steps
from .latent import PackedProduct, draw_signs, straight_through
from .layer import Coding, CompressedLayer, Conv2dShell, LinearShell

Gradients = tuple[Tensor | None, Tensor, Tensor | None]


class BinaryLayer(CompressedLayer):
    """The tensors, in one of two forms.

    In training they are `latent`, within [-1, 1], and a constant for each row in `gains`. A row's
    scale is its gain times its mean latent magnitude. Once frozen they are `bits` and `scales`.
    """

    representation = "binary"
    sample_dims: tuple[int, ...]  # of the input

    latent: nn.Parameter
    gains: Tensor
    bits: Tensor
    scales: nn.Parameter

    def __init__(
        self,
        *args: Any,
        activations: bool = False,
        stochastic: bool = False,
        centre: bool = False,
        frozen: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, device=device, dtype=dtype, **kwargs)
        if not self.rows * self.columns:
            raise ValueError(f"a binary layer cannot have a weight of shape {self.weight_shape}")
        if centre and not activations:
            raise ValueError("centre=True is for binary inputs, so it needs activations=True")
        self.activations, self.stochastic = bool(activations), bool(stochastic)
        self.centre = bool(centre)
        self.expects_signed_input = self.activations and not frozen
        self._allocate(bool(frozen), torch.empty(0, device=device, dtype=dtype))
        if not self._trained.is_meta:
            self.reset_parameters()
        clip_after_steps(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        clip_after_steps(self)

    def _allocate(self, frozen: bool, like: Tensor, trains: bool = True) -> None:
        """Replace the tensors by empty ones of either form."""
        for name in "latent", "gains", "bits", "scales":
            if hasattr(self, name):
                delattr(self, name)
        self.frozen, self._may_need_clipping = frozen, True
        if frozen:
            shape = bits_shape(self.rows, self.columns)
            self.register_buffer("bits", like.new_empty(shape, dtype=torch.int32))
            self.scales = nn.Parameter(like.new_empty(self.rows), trains)
        else:
            self.latent = nn.Parameter(self._empty_weight(like), trains)
            self.register_buffer("gains", like.new_empty(self.rows))
        self._put_bias_last()

    def _empty_weight(self, like: Tensor) -> Tensor:
        return like.new_empty(self.weight_shape)

    @property
    def _trained(self) -> nn.Parameter:
        return self.scales if self.frozen else self.latent

    def _take_form(self, frozen: bool) -> None:
        with torch.inference_mode(False):
            self._allocate(frozen, self._trained, self._trained.requires_grad)

    @property
    def settings(self) -> dict[str, Any]:
        names = "activations", "stochastic", "centre", "frozen"
        settings = {name: bool(getattr(self, name)) for name in names}
        return settings | {"centre": settings["centre"] and settings["activations"]}

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The signs and scales of the weight that torch gives a dense layer."""
        bound = self.columns**-0.5
        self.set_weight(self._trained.new_empty(self.weight_shape).uniform_(-bound, bound))
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)

    @torch.no_grad()
    def set_weight(self, weight: Tensor) -> None:
        """Take the signs of a dense weight, and the mean magnitude of each row as its scale."""
        if weight.shape != self.weight_shape:
            raise ValueError(f"expected a weight of {self.weight_shape}, not {tuple(weight.shape)}")
        if self.frozen:
            self._set_packed(ops.pack_signs(weight))
            return
        # Latent weights keep their size, so that the rates of the dense model still suit them.
        largest = weight.abs().flatten(1).amax(1)
        self.gains.copy_(torch.where(largest > 1, largest, 1))
        self.latent.copy_((weight.flatten(1) / self.gains[:, None]).view(self.weight_shape))

    def _set_packed(self, weight: ops.BinaryWeight) -> None:
        self.bits.copy_(weight.bits)
        self.scales.copy_(weight.scale)

    def packed(self, drawn: bool = False) -> ops.BinaryWeight:
        """The weight as the ops take it. `drawn` signs are those of `draw_signs`."""
        if self.frozen:
            return ops.BinaryWeight(self.bits, self.scales, self.weight_shape)
        bits, magnitudes, shape = ops.pack_signs(self.latent)
        if drawn:
            bits = draw_signs(self.latent, magnitudes)
        return ops.BinaryWeight(bits, magnitudes * self.gains, shape)

    @property
    def weight(self) -> Tensor:
        """The scaled signs, whose gradient goes to the latent weights or else to the scales."""
        learns = not self.frozen and self._begin_use()
        weight = ops.unpack_signs(self.packed(self.stochastic and self.training))
        if learns:
            weight = straight_through(weight, self.latent)
        return unfusable(weight) if self.activations else weight

    def _begin_use(self) -> bool:
        """Whether the latent weights will get a gradient. If so, they are clipped by now."""
        learns = self.latent.requires_grad and torch.is_grad_enabled()
        if learns and not torch.compiler.is_compiling():
            if self._may_need_clipping:  # no optimizer has stepped since: updates may be by hand
                self.clip()
            self._may_need_clipping = True
        return learns

    def clip(self) -> None:
        # Through `data`, since a graph that has saved the latent weights may still be waiting.
        self.latent.data.clamp_(-1, 1)
        self._may_need_clipping = False

    @torch.no_grad()
    def end_training(self) -> None:
        if not self.frozen:
            self.clip()
            weight = self.packed()
            self._take_form(frozen=True)
            self._set_packed(weight)

    def resume_training(self) -> None:
        if self.frozen:
            weight = ops.unpack_signs(self.packed()).detach()
            self._take_form(frozen=False)
            self.set_weight(weight)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        # Outputs depend on these too, and packed bits do not show their weight's shape.
        facts = {"shape": self.weight_shape, "inputs": (self.activations, self.centre)}
        getattr(state, "_metadata", {}).get(prefix[:-1], {}).update(facts)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, facts: Any, *args: Any
    ) -> None:
        """The layer takes the form of the one that the state came from."""
        if prefix + "bits" in state or prefix + "latent" in state:
            if (theirs := tuple(facts.get("shape", self.weight_shape))) != self.weight_shape:
                args[-1].append(f"size mismatch for {prefix}weight: {theirs}")
                return
            self.activations, self.centre = facts.get("inputs", (self.activations, self.centre))
        names = ("latent", "gains") if self.frozen else ("bits", "scales")
        shape = self.weight_shape if self.frozen else bits_shape(self.rows, self.columns)
        if all(prefix + name in state for name in names):
            found = [state[prefix + name].shape for name in names]
            if found != [shape, (self.rows,)]:
                args[-1].append(f"size mismatch for {prefix}{names[0]}: {tuple(found[0])}")
                return
            self._take_form(not self.frozen)
        super()._load_from_state_dict(state, prefix, facts, *args)

    @property
    def coding(self) -> Coding | None:
        return Coding("bits", (self.rows, self.columns), 2) if self.frozen else None

    def indices(self) -> Tensor:
        """1 where `weight.flatten(1)` has the sign -1, and 0 elsewhere."""
        bits, scales, shape = self.packed()
        signs = ops.BinaryWeight(bits, scales.new_ones(self.rows, dtype=torch.bfloat16), shape)
        return (ops.unpack_signs(signs) < 0).flatten(1).view(torch.uint8)

    def set_indices(self, indices: Tensor) -> None:
        # A few panels at a time, so that loading never holds a dense weight.
        panels = max(1, (1 << 20) // (PANEL * self.columns))
        for bits, rows in zip(self.bits.split(panels), indices.split(panels * PANEL), strict=True):
            negated = rows.to(bits.device, torch.bfloat16).neg()
            bits.copy_(ops.pack_signs(negated.view(-1, *self.weight_shape[1:])).bits)

    def to_dense(self) -> nn.Module:
        """An ordinary torch layer with the weight of eval mode. See `sign_inputs` too."""
        training, self.training = self.training, False
        try:
            with torch.no_grad():
                return super().to_dense().train(training)
        finally:
            self.training = training

    def sign_inputs(self, dense: nn.Module, magnitude: float = 1) -> None:
        """Make a dense layer see the inputs that this one multiplies, times `magnitude`."""
        if self.activations:
            hook = SignInput(self.sample_dims if self.centre else (), magnitude)
            dense.register_forward_pre_hook(hook, with_kwargs=True)

    def forward(self, input: Tensor) -> Tensor:
        if self.activations:
            if self.centre:
                input = centred(input, self.sample_dims)
            elif self.expects_signed_input:
                self._check_signs(input)
        input = self._prepared(input)
        if self.frozen:
            parameters = self._parameters
            try:  # `Module.__getattr__` takes as long as a small kernel
                bits: Any = self._buffers["bits"]
                scales: Any = parameters["scales"]
                bias = parameters["bias"]
            except KeyError:  # moved, as by pruning or a parametrization
                bits, scales, bias = self.bits, self.scales, self.bias
            if (output := self._try_multiply(input, bits, scales, bias)) is not None:
                return output
            return self.multiply(input, ops.BinaryWeight(bits, scales, self.weight_shape), bias)
        learns = self._begin_use()
        weight = self.packed(self.stochastic and self.training)
        if not learns:
            return self.multiply(input, weight, self.bias)
        return PackedProduct.apply(input, self.latent, self.bias, *weight[:2], self)

    def _check_signs(self, input: Tensor) -> None:
        """Looks at the first input that can tell, and at no other."""
        lacking = lacks_negatives(input)
        if lacking:
            raise ValueError(
                f"the input of {self} has no negative values, so all of its signs would be +1; "
                "set the layer's `centre` to True, or put a normalisation before it"
            )
        if lacking is not None:
            self.expects_signed_input = False

    def _prepared(self, input: Tensor) -> Tensor:
        return input

    def _try_multiply(
        self, input: Tensor, bits: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        """`multiply` by the op's shortcut, or None where that does not serve."""
        raise NotImplementedError

    def multiply(self, input: Tensor, weight: ops.BinaryWeight, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def gradients(
        self, gradient: Tensor, input: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        """A dense layer's, for the input, the weight and the bias, as far as they are wanted."""
        raise NotImplementedError


class BinaryLinear(BinaryLayer, LinearShell):
    """Takes the arguments of `torch.nn.Linear`, and these by keyword.

    Args:
        activations: Take the signs of the input too.
        stochastic: In train mode, draw the weight's signs at random.
        centre: Subtract each sample's mean before taking the input's signs, as after a ReLU.
        frozen: Start with packed bits and no latent weights.
    """

    sample_dims = (-1,)

    def _try_multiply(
        self, input: Tensor, bits: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        shape = input.shape
        if not shape or shape[-1] != self.columns:
            return None
        return try_linear(input, bits, scales, bias, self.activations, input.dtype)

    def multiply(self, input: Tensor, weight: ops.BinaryWeight, bias: Tensor | None) -> Tensor:
        return ops.binary_linear(input, weight, bias, binary_input=self.activations)

    def gradients(
        self, gradient: Tensor, input: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        rows = gradient.reshape(-1, self.rows)
        return (
            gradient @ weight if wanted[0] else None,
            rows.T @ input.reshape(-1, self.columns),
            rows.sum(0) if wanted[2] else None,
        )


class BinaryConv2d(BinaryLayer, Conv2dShell):
    """Takes the arguments of `torch.nn.Conv2d`, and by keyword those that `BinaryLinear` adds."""

    sample_dims = (-3, -2, -1)

    def _prepared(self, input: Tensor) -> Tensor:
        if self.channels_last and input.dim() == 4:
            input = input.to(memory_format=torch.channels_last)
        return self._padded(input)

    def _try_multiply(
        self, input: Tensor, bits: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        if not self.activations:
            return None
        return try_conv2d(input, bits, scales, bias, self.weight_shape[1], self._window())

    def _empty_weight(self, like: Tensor) -> Tensor:
        return super()._empty_weight(like).to(memory_format=self.memory_format)

    def multiply(self, input: Tensor, weight: ops.BinaryWeight, bias: Tensor | None) -> Tensor:
        options = self._window_options()[1:]
        return ops.binary_conv2d(input, weight, bias, *options, binary_input=self.activations)

    def gradients(
        self, gradient: Tensor, input: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        window = self._window()
        if input.dim() == 4:
            return window.gradients(gradient, input, weight, wanted)
        to_input, to_weight, to_bias = window.gradients(gradient[None], input[None], weight, wanted)
        return to_input[0] if wanted[0] else None, to_weight, to_bias


def unfreeze[ModuleT: nn.Module](model: ModuleT) -> ModuleT:
    """Give frozen binary layers latent weights again, in place, and return the model."""
    for module in model.modules():
        if isinstance(module, BinaryLayer):
            module.resume_training()
    return model
