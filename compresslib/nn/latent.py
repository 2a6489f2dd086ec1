"""How latent weights take part in training: drawing their signs, and getting their gradient."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..ops.binary import pass_through

_LEVELS = 1 << 16


def draw_signs(latent: Tensor, magnitudes: Tensor) -> Tensor:
    """Packed signs that are +1 with the chance (1 + latent / its row's magnitude) / 2.

    Scaled by that magnitude, a sign has its latent weight as its mean, as far as it can reach it.
    """
    latent = latent.detach()
    # A row of zeros has no magnitude, and its draws are coin tosses.
    reach = (_LEVELS // 2) / magnitudes.float().clamp_min(1e-30)
    if latent.is_cpu and not torch.compiler.is_compiling():
        # The CPU's generator is serial, and would be most of a step: each draw serves four weights.
        words = latent.new_empty(-(-latent.numel() // 4), dtype=torch.int64)
        words.random_(-(1 << 63), None)
        noise = words.view(torch.int16)[: latent.numel()].view(latent.shape).float()
    else:
        noise = (torch.rand_like(latent, dtype=torch.float32) - 0.5) * _LEVELS
    return ops.pack_signs(noise.addcmul_(latent, reach.view(-1, *[1] * (latent.dim() - 1)))).bits


def straight_through(weight: Tensor, latent: Tensor) -> Tensor:
    """The values of `weight`, with its gradient going to `latent`."""
    if not (latent.requires_grad and torch.is_grad_enabled()):
        return weight
    return weight + (latent - latent.detach()).to(weight.dtype)


class PackedProduct(torch.autograd.Function):
    """A layer's packed kernel forward, and backward the gradients of a dense layer."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        latent: Tensor,
        bias: Tensor | None,
        bits: Tensor,
        scales: Tensor,
        layer: Any,
    ) -> Tensor:
        ctx.save_for_backward(input, latent, bits, scales)
        ctx.layer = layer
        output = layer.multiply(input, ops.BinaryWeight(bits, scales, layer.weight_shape), bias)
        # Detached, since autograd forbids changing a view that a Function returns in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, latent, bits, scales), layer = ctx.saved_tensors, ctx.layer
        packed = ops.BinaryWeight(bits, scales, layer.weight_shape)
        # The link to `latent` is for second derivatives, as in a gradient penalty.
        weight = straight_through(ops.unpack_signs(packed, gradient.dtype), latent)
        values = (ops.binary_sign(input) if layer.activations else input).to(gradient.dtype)
        to_input, to_latent, to_bias = layer.gradients(
            gradient, values, weight, list(ctx.needs_input_grad[:3])
        )
        if to_input is not None and layer.activations:
            to_input = pass_through(to_input, input)
        return to_input, to_latent, to_bias, None, None, None
