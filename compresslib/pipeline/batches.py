"""The forms that a batch may take, and running a model on one."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Forward = Callable[[Any, Any], Any]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_plain(value: Any) -> bool:
    """A tensor that is neither sparse nor nested."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return tree_map_only(Tensor, function, value)


def size_of(batch: Any) -> int:
    """Bytes; at least 1, since a batch for a custom `forward` need not hold tensors."""
    return max(1, sum(tensor.nbytes for tensor in tensors_in(batch) if is_plain(tensor)))


def samples_in(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 1)


def each_batch(batches: Iterable[Any]) -> Iterable[Any]:
    """A lone tensor, dict or (input, label) pair is one batch, not several."""
    if isinstance(batches, tuple | list) and len(batches) == 2 and all(map(is_plain, batches)):
        inputs, labels = batches
        if 0 < labels.dim() < inputs.dim() and len(labels) == len(inputs):
            return [batches]
    return [batches] if isinstance(batches, Tensor | Mapping) else batches


def inputs_of(batch: Any) -> Any:
    """A tensor or a dict of keyword arguments, from the forms that need no `forward`."""
    inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(inputs, Tensor | Mapping):
        raise TypeError(
            f"a batch must be a tensor, an (input, label) pair or a dict of keyword arguments, not "
            f"{type(inputs).__name__}; pass forward=lambda model, batch: ... for anything else"
        )
    return inputs if isinstance(inputs, Tensor) else dict(inputs)


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in model.parameters()), torch.device("cpu"))


def default_forward(model: nn.Module, batch: Any) -> Any:
    device = device_of(model)
    inputs = map_tensors(lambda tensor: tensor.to(device), inputs_of(batch))
    return model(inputs) if isinstance(inputs, Tensor) else model(**inputs)


def main_outputs(output: Any) -> list[Tensor]:
    """The logits where an output names them, or else its floating-point tensors."""
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    if logits is None and hasattr(output, "__dict__") and not isinstance(output, Tensor | Mapping):
        output = vars(output) or output
    found = tensors_in(output if logits is None else logits)
    return [tensor for tensor in found if tensor.is_floating_point()]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def rows_of(batch: Any, start: int, stop: int) -> Any:
    return map_tensors(lambda tensor: tensor[start:stop], batch)


def is_splittable(batch: Any) -> bool:
    """Whether everything in the batch shares its first dimension."""
    first = (samples_in(batch),)
    leaves = (leaf for leaf in tree_leaves(batch) if not isinstance(leaf, bool | None))
    return all(is_plain(leaf) and leaf.shape[:1] == first for leaf in leaves)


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
            batch = map_tensors(lambda tensor: tensor.detach().clone(), batch)
        heapq.heappush(kept, (draw(), index, batch))
        held += size_of(batch)
        while held > capacity and len(kept) > 1:
            held -= size_of(heapq.heappop(kept)[2])
    if not kept:
        raise ValueError("the calibration data is empty; pass None to cluster on the weights alone")
    return [batch for _, _, batch in sorted(kept)], offered
