"""Attention whose projections are layers of their own, which can then be swapped."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layer import attributes_of, on_meta

PROJECTIONS = "q_proj", "k_proj", "v_proj"


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer: nn.Linear = on_meta(nn.Linear, weight.shape[1], len(weight), bias is not None)
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None:
            setattr(layer, name, nn.Parameter(tensor.detach().clone(), tensor.requires_grad))
    return layer


def _shell_of(attention: nn.Module, kind: type[Any]) -> Any:
    """A `kind` with the same settings, hooks and other tensors, and no input projections."""
    twin = object.__new__(kind)
    for name, value in attributes_of(attention).items():
        # Hooks are shared, so that their handles still work.
        own = isinstance(value, dict | set) and "_hooks" not in name
        vars(twin)[name] = value.copy() if own else value
    for name in "in_proj_weight", "in_proj_bias", *(f"{part}_weight" for part in PROJECTIONS):
        twin._parameters.pop(name, None)
    for name in PROJECTIONS:
        twin._modules.pop(name, None)
    return twin


def packed_projections(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Torch's tensors, from those that are named like "q_proj.weight"."""
    weights = {f"{name}_weight": parts[f"{name}.weight"] for name in PROJECTIONS}
    if len({weight.shape for weight in weights.values()}) == 1:
        weights = {"in_proj_weight": torch.cat(list(weights.values()))}
    biases = [parts[key] for name in PROJECTIONS if (key := f"{name}.bias") in parts]
    return weights | ({"in_proj_bias": torch.cat(biases)} if biases else {})


def _additive(mask: Tensor, like: Tensor, name: str) -> Tensor:
    if mask.dtype == torch.bool:
        return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} must be boolean or floating-point, not {mask.dtype}")
    return mask.to(like.dtype)


class SplitAttention(nn.MultiheadAttention):
    """Calls `q_proj`, `k_proj`, `v_proj` and `out_proj`, where torch's own reads their weights."""

    q_proj: Any
    k_proj: Any
    v_proj: Any

    @classmethod
    def of(cls, packed: nn.MultiheadAttention) -> "SplitAttention":
        split: SplitAttention = _shell_of(packed, cls)
        split._qkv_same_embed_dim = False  # which also keeps a parent off its fused path
        with torch.enable_grad():  # so that the parts need gradients if the whole does
            biases = [None] * 3 if packed.in_proj_bias is None else packed.in_proj_bias.chunk(3)
            if packed.in_proj_weight is None:
                weights = [getattr(packed, f"{name}_weight") for name in PROJECTIONS]
            else:
                weights = list(packed.in_proj_weight.chunk(3))
        for name, weight, bias in zip(PROJECTIONS, weights, biases, strict=True):
            split.add_module(name, _linear(weight, bias).train(packed.training))
        split._modules["out_proj"] = split._modules.pop("out_proj")
        return split

    def joined(self) -> nn.MultiheadAttention:
        """Torch's own module, once the projections are ordinary layers."""
        packed: nn.MultiheadAttention = _shell_of(self, nn.MultiheadAttention)
        parts = dict(self.named_parameters())
        tensors = packed_projections({name: part.detach() for name, part in parts.items()})
        packed._qkv_same_embed_dim = "in_proj_weight" in tensors
        packed._parameters = {}
        for name in "in_proj_weight", *(f"{part}_weight" for part in PROJECTIONS), "in_proj_bias":
            trains = parts.get(f"q_proj.{name.rpartition('_')[2]}", self.q_proj.weight)
            value = nn.Parameter(tensors[name], trains.requires_grad) if name in tensors else None
            packed._parameters[name] = value
        packed._parameters |= self._parameters
        return packed

    def __getattr__(self, name: str) -> Any:
        """Torch's names, for a parent that reads them."""
        if name in ("in_proj_weight", "in_proj_bias"):
            kind = name.removeprefix("in_proj_")
            if kind == "weight" and not self.kdim == self.vdim == self.embed_dim:
                return None
            parts = [getattr(getattr(self, layer), kind) for layer in PROJECTIONS]
            return None if parts[0] is None else torch.cat(parts)
        if (layer := name.removesuffix("_weight")) != name and layer in PROJECTIONS:
            return getattr(self, layer).weight
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith(("_proj_weight", "_proj_bias")):
            raise AttributeError(f"{name} cannot be assigned; decompress the model first")
        super().__setattr__(name, value)

    def _mask(self, queries: Tensor, keys: int, padding: Any, mask: Any) -> Tensor | None:
        """To add to scores of shape (samples, heads, queries, keys)."""
        samples, heads, length, _ = queries.shape
        if mask is not None:
            if mask.shape not in ((length, keys), (samples * heads, length, keys)):
                raise RuntimeError(f"attn_mask cannot have the shape {tuple(mask.shape)}")
            mask = _additive(mask, queries, "attn_mask")
            mask = mask.unflatten(0, (samples, heads)) if mask.dim() == 3 else mask
        if padding is not None:
            if padding.shape[-1] != keys or padding.numel() != samples * keys:
                raise RuntimeError(f"key_padding_mask cannot have the shape {tuple(padding.shape)}")
            padding = _additive(padding, queries, "key_padding_mask").reshape(samples, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        extra_keys = (self.bias_k is not None) + self.add_zero_attn
        return F.pad(mask, (0, extra_keys)) if extra_keys and mask is not None else mask

    def _heads(self, values: Tensor, extra: Tensor | None = None, zero: bool = False) -> Tensor:
        """As (samples, heads, positions, channels)."""
        if values.dim() == 2:
            values = values[None]
        elif not self.batch_first:
            values = values.transpose(0, 1)
        if extra is not None:
            values = torch.cat([values, extra.to(values).expand(len(values), 1, -1)], 1)
        if zero:
            values = F.pad(values, (0, 0, 0, 1))
        return values.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, which is missing")
        queries = self._heads(self.q_proj(query))
        keys = self._heads(self.k_proj(key), self.bias_k, self.add_zero_attn)
        values = self._heads(self.v_proj(value), self.bias_v, self.add_zero_attn)
        causal = is_causal and key_padding_mask is None and not need_weights
        length = key.shape[-2 if self.batch_first else 0]
        mask = None if causal else self._mask(queries, length, key_padding_mask, attn_mask)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = queries * self.head_dim**-0.5 @ keys.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ values
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask, dropout, causal)
        mixed = mixed.transpose(1, 2).flatten(2)
        if query.dim() == 2:
            return self.out_proj(mixed[0]), None if weights is None else weights[0]
        return self.out_proj(mixed if self.batch_first else mixed.transpose(0, 1)), weights
