"""Which positions of a batch are real, by the masks that it brings."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor


def keywords_of(batch: Any) -> Mapping[Any, Any]:
    inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
    return inputs if isinstance(inputs, Mapping) else {}


def attended(mask: Tensor) -> Tensor:
    """True where an attention mask has ones or, if it is one to add to scores, zeros."""
    if mask.is_floating_point():
        return torch.where((mask > 0).any(), mask != 0, mask == 0)
    return mask != 0


def _masks(batch: Any) -> list[Tensor]:
    """True where a position counts: transformers' masks say that, and torch's the opposite."""
    masks = []
    for name, mask in keywords_of(batch).items():
        if not (isinstance(name, str) and isinstance(mask, Tensor) and mask.dim() == 2):
            continue
        if name.endswith("attention_mask"):
            masks.append(attended(mask))
        elif name.endswith("key_padding_mask"):
            masks.append(mask == 0)
    return masks


def real_positions(batch: Any, shape: Sequence[int]) -> Tensor | None:
    """For values at positions of this shape, if a mask of the batch fits them.

    Where the masks of an encoder and a decoder both fit, either one makes a position count.
    """
    masks = _masks(batch)
    for arrange in lambda mask: mask, Tensor.t, Tensor.flatten:
        if fitting := [mask for mask in map(arrange, masks) if mask.shape == tuple(shape)]:
            return reduce(torch.logical_or, fitting)
    return None
