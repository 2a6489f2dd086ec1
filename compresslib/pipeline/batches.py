"""Choosing and splitting calibration batches."""

import heapq
import random
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..train.batches import (
    copy_of,
    each_batch,
    inputs_of,
    is_plain,
    is_splittable,
    rows_of,
    samples_in,
    tensors_in,
)


def size_of(batch: Any) -> int:
    """Bytes; at least 1, since a batch for a custom `forward` need not hold tensors."""
    return max(1, sum(tensor.nbytes for tensor in tensors_in(batch) if is_plain(tensor)))


def split(batch: Any, samples: int) -> list[Any]:
    """Even parts of at most `samples`, if the batch can be split."""
    count = samples_in(batch)
    if count <= samples or not is_splittable(batch):
        return [batch]
    parts = -(-count // samples)
    return [rows_of(batch, count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def gather(batches: Iterable[Any], custom: bool, capacity: int, seed: int) -> tuple[list[Any], int]:
    """A seeded subset that fits in `capacity` bytes, and how many samples there were in all."""
    draw = random.Random(seed).random
    kept: list[tuple[float, int, Any]] = []
    held = offered = 0
    for index, batch in enumerate(each_batch(batches)):
        batch = batch if custom else inputs_of(batch)
        for tensor in filter(is_plain, tensors_in(batch)):
            # Masks beside the input may rightly hold -inf.
            if (~tensor.isfinite() if tensor is batch else tensor.isnan()).any():
                raise ValueError(f"calibration batch {index} holds a NaN or an infinity")
        if samples_in(batch) == 0:
            continue
        offered += samples_in(batch)
        if not isinstance(batches, list | tuple | Tensor):  # a loader may reuse its buffers
            batch = copy_of(batch)
        heapq.heappush(kept, (draw(), index, batch))
        held += size_of(batch)
        while held > capacity and len(kept) > 1:
            held -= size_of(heapq.heappop(kept)[2])
    return [batch for _, _, batch in sorted(kept)], offered
