"""The forms that a batch may take, and running a model on one."""

import copy
import inspect
import re
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Forward = Callable[[Any, Any], Any]
_WORKINGS = re.compile("^logits$|loss|hidden|state|cache|past|attention")


def leaves_of(value: Any) -> list[Any]:
    """Also of a UserDict, such as a tokenizer's output, which torch takes for a leaf."""
    if isinstance(value, Tensor):
        return [value]
    leaves = tree_leaves(value)
    return [
        x
        for leaf in leaves
        for x in (leaves_of(leaf.data) if isinstance(leaf, UserDict) else [leaf])
    ]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def is_plain(value: Any) -> bool:
    """A tensor that is neither sparse nor nested."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, UserDict):
        twin = copy.copy(value)
        twin.data = map_tensors(function, value.data)
        return twin
    return tree_map_only((Tensor, UserDict), partial(map_tensors, function), value)


def samples_in(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 1)


def copy_of(batch: Any) -> Any:
    """One that survives a loader that reuses its buffers, or a model that works in place."""
    return map_tensors(lambda tensor: tensor.detach().clone(), batch)


def rows_of(batch: Any, start: int, stop: int) -> Any:
    return map_tensors(lambda tensor: tensor[start:stop], batch)


def is_splittable(batch: Any) -> bool:
    """Whether everything in the batch shares its first dimension."""
    first = (samples_in(batch),)
    leaves = (leaf for leaf in leaves_of(batch) if not isinstance(leaf, bool | None))
    return all(is_plain(leaf) and leaf.shape[:1] == first for leaf in leaves)


def replayable(batches: Iterable[Any]) -> Iterable[Any]:
    return list(map(copy_of, batches)) if isinstance(batches, Iterator) else batches


def each_batch(batches: Iterable[Any]) -> Iterable[Any]:
    """A lone tensor, dict or (input, label) pair is one batch, not several."""
    if isinstance(batches, tuple | list) and len(batches) == 2 and all(map(is_plain, batches)):
        inputs, labels = batches
        if 0 < labels.dim() < inputs.dim() and len(labels) == len(inputs):
            return [batches]
    match batches:
        case Tensor() | Mapping() | [[Tensor(ndim=3), *_], [Mapping(), *_]]:  # images and targets
            return [batches]
    return batches


def inputs_of(batch: Any) -> Any:
    """A tensor or a dict of keyword arguments, from the forms that need no `forward`."""
    inputs = batch[0] if isinstance(batch, (tuple, list)) and batch else batch
    if isinstance(inputs, Tensor):
        return inputs
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"a batch must be a tensor, an (input, label) pair or a dict of keyword arguments, not "
            f"{type(inputs).__name__}; pass forward=lambda model, batch: ... for anything else"
        )
    return dict(inputs)


def labels_of(batch: Any) -> Any:
    """None if it has none, or if they cannot be told from its other parts."""
    if isinstance(batch, Mapping):
        return batch.get("labels")
    return batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else None


def takes(model: nn.Module, argument: str) -> bool:
    """Looks through wrappers such as `torch.compile` and DistributedDataParallel."""
    if argument in inspect.signature(model.forward).parameters:
        return True
    inner = model._modules.get("_orig_mod", model._modules.get("module"))
    return inner is not None and takes(inner, argument)


def own_loss(output: Any) -> Tensor | None:
    """The loss that a model returned, alone or by that name."""
    own = output.get("loss") if isinstance(output, Mapping) else output
    own = getattr(own, "loss", own)
    return own if isinstance(own, Tensor) and own.dim() == 0 else None


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    tensor: Tensor = args[0] if args else next(iter(kwargs.values()))
    return tensor


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in model.parameters()), torch.device("cpu"))


def moved(value: Any, device: torch.device) -> Any:
    """Its tensors on `device`. A plain `to` would wait until a GPU has ended the last step."""
    if not isinstance(value, Tensor):
        return map_tensors(partial(moved, device=device), value)
    if value.device == device:
        return value
    queued = value.is_cpu and device.type == "cuda" and is_plain(value)
    if queued and value.is_pinned():  # which is read later, when a loader may have reused it
        value = torch.empty_like(value, pin_memory=True).copy_(value)
    return value.to(device, non_blocking=queued)


def numbers(values: Sequence[Any]) -> list[float]:
    """Of floats or of one-element tensors, for all of which the host waits only once."""
    if len(values) > 1 and isinstance(values[0], Tensor):
        return torch.hstack(tuple(values)).flatten().tolist()
    return list(map(float, values))


def call(model: nn.Module, inputs: Any, device: torch.device) -> Any:
    inputs = moved(inputs, device)
    return model(inputs) if isinstance(inputs, Tensor) else model(**inputs)


def default_forward(model: nn.Module, batch: Any) -> Any:
    inputs = inputs_of(batch)
    if takes(model, "use_cache"):  # nothing would read it, and it outgrows the activations
        if isinstance(inputs, Tensor):
            return model(moved(inputs, device_of(model)), use_cache=False)
        inputs.setdefault("use_cache", False)
    return call(model, inputs, device_of(model))


def named_logits(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def main_outputs(output: Any) -> list[Tensor]:
    """The logits where an output names them, or else its floating-point tensors."""
    logits = named_logits(output)
    if logits is None and hasattr(output, "__dict__") and not isinstance(output, Tensor | Mapping):
        output = vars(output) or output
    found = tensors_in(output if logits is None else logits)
    return [tensor for tensor in found if tensor.is_floating_point()]


def side_outputs(output: Any) -> list[Tensor]:
    """What an output has beside its named logits, such as boxes, but not the model's workings."""
    if named_logits(output) is None or not isinstance(output, Mapping):
        return []
    found = [value for name, value in output.items() if not _WORKINGS.search(str(name))]
    return [t for t in found if isinstance(t, Tensor) and t.dim() and t.is_floating_point()]


def classes_last(logits: Tensor) -> Tensor:
    """Maps have their classes second, as (N, C, H, W); rows and sequences have them last."""
    return logits.movedim(1, -1) if logits.dim() > 3 else logits


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with modes_kept(model):
        model.eval()
        yield


@contextmanager
def plain_attention() -> Iterator[None]:
    """Torch's fused path skips a layer's children, and gives zeros at padded positions."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
