"""Watches a few forward passes to learn a model's order of layers and its use of memory."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..train.batches import Forward, input_of, is_plain, map_tensors, tensors_in
from .batches import size_of
from .positions import spatial_dims


def is_batch_norm(module: nn.Module) -> bool:
    """With running statistics. Detection libraries each have a frozen one of their own."""
    named = isinstance(module, _BatchNorm) or "FrozenBatchNorm" in type(module).__name__
    parts = "weight", "bias", "running_mean", "running_var"
    return (
        named and all(hasattr(module, part) for part in parts) and module.running_mean is not None
    )


@contextmanager
def hooked(
    modules: Iterable[nn.Module],
    before: Callable[[Any, Tensor], None] | None = None,
    after: Callable[[Any, Tensor, Tensor], Tensor | None] | None = None,
) -> Iterator[None]:
    """Calls before(module, input) and after(module, input, output) around each module's forward."""
    with ExitStack() as hooks:
        for module in modules:
            if before:
                hooks.enter_context(
                    module.register_forward_pre_hook(
                        lambda m, args, kwargs: before(m, input_of(args, kwargs)), with_kwargs=True
                    )
                )
            if after:
                hooks.enter_context(
                    module.register_forward_hook(
                        lambda m, args, kwargs, out: after(m, input_of(args, kwargs), out),
                        with_kwargs=True,
                    )
                )
        yield


class _Watcher(TorchFunctionMode):
    """Counts the bytes that a forward pass holds, and the uses of each layer's output."""

    def __init__(self, known: Iterable[Tensor]) -> None:
        super().__init__()
        self.live = self.allocated = 0
        self.uses: Counter[Any] = Counter()
        self.makers: dict[int, Any] = {}  # by the id of a tensor: what its uses are counted under
        self._storages = {tensor.data_ptr() for tensor in known if is_plain(tensor)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = tensors_in(result)
        if func in (Tensor.to, Tensor.type_as):  # these read only the type of a second tensor
            self.count_uses(args[0])
        elif results or func is Tensor.__setitem__:
            self.count_uses((args, kwargs))
        for tensor in results:
            if is_plain(tensor):
                self._track(tensor.untyped_storage())
        return result

    def count_uses(self, value: Any) -> None:
        self.uses.update(self.makers[id(t)] for t in tensors_in(value) if id(t) in self.makers)

    def made(self, layer: nn.Module, output: Tensor) -> None:
        self.makers[id(output)] = layer
        weakref.finalize(output, self.makers.pop, id(output), None)

    def _track(self, storage: torch.UntypedStorage) -> None:
        address, size = storage.data_ptr(), storage.nbytes()
        if address not in self._storages:
            self._storages.add(address)
            self.live += size
            self.allocated += size
            weakref.finalize(storage, self._release, address, size)

    def _release(self, address: int, size: int) -> None:
        self._storages.discard(address)
        self.live -= size


class Survey:
    """What was seen, by layer name. Memory is in bytes for each byte of the batch."""

    def __init__(self) -> None:
        self.held: dict[str, float] = {}  # while the layer waits to run; in order of first call
        self.allocated = 0.0  # over a whole pass, which is what a backward pass may keep
        self.reused: set[str] = set()
        self.read_directly: set[str] = set()  # the model uses the weight beside calling the layer
        self.norms: dict[str, str | None] = {}  # the BatchNorm that alone takes the layer's output
        self.changes_inputs = False

    def merge(self, other: "Survey") -> None:
        self._note_held(other.held)
        self.allocated = max(self.allocated, other.allocated)
        self.reused |= other.reused
        self.read_directly |= other.read_directly
        self.changes_inputs |= other.changes_inputs
        for name, norm in other.norms.items():
            self._note_norm(name, norm)

    def _note_held(self, held: dict[str, float]) -> None:
        """A layer on a branch that is new goes straight after the one that ran before it."""
        order = list(self.held)
        for earlier, name in pairwise([None, *held]):
            if name is not None and name not in self.held:
                order.insert(0 if earlier is None else order.index(earlier) + 1, name)
        self.held = {name: max(self.held.get(name, 0), held.get(name, 0)) for name in order}

    def _note_norm(self, layer: str, norm: str | None) -> None:
        self.norms[layer] = norm if self.norms.get(layer, norm) == norm else None

    def watch(self, model: nn.Module, layers: Iterable[str], forward: Forward, batch: Any) -> Any:
        names = {module: name for name, module in model.named_modules()}
        watched = [model.get_submodule(name) for name in layers]
        batch = map_tensors(lambda tensor: tensor.detach().clone(), batch)
        watcher = _Watcher([*model.parameters(), *model.buffers(), *tensors_in(batch)])
        watcher.makers |= {id(layer.weight): id(layer.weight) for layer in watched}
        calls: Counter[nn.Module] = Counter()
        held: dict[str, float] = {}
        followers: dict[nn.Module, nn.Module] = {}

        def before_layer(layer: nn.Module, inputs: Tensor) -> None:
            calls[layer] += 1
            held[names[layer]] = max(watcher.live / size, held.get(names[layer], 0))

        def before_norm(norm: nn.Module, inputs: Tensor) -> None:
            calls[norm] += 1
            layer = watcher.makers.get(id(inputs))
            if isinstance(layer, nn.Module) and inputs.dim() == 2 + spatial_dims(layer):
                followers[layer] = norm

        size = size_of(batch)
        norms = list(filter(is_batch_norm, names))
        with (
            hooked(watched, before_layer, lambda layer, _, output: watcher.made(layer, output)),
            hooked(norms, before_norm),
            watcher,
        ):
            output = forward(model, batch)
        watcher.count_uses(output)

        self._note_held(held)
        self.allocated = max(self.allocated, watcher.allocated / size)
        self.changes_inputs |= any(tensor._version for tensor in tensors_in(batch))
        weight_calls = Counter(id(layer.weight) for layer in calls.elements() if layer in watched)
        for layer in watched:
            if watcher.uses[id(layer.weight)] > weight_calls[id(layer.weight)]:
                self.read_directly.add(names[layer])
        for layer in (layer for layer in watched if calls[layer]):
            name, norm = names[layer], followers.get(layer)
            if calls[layer] > 1:
                self.reused.add(name)
            alone = norm and calls[norm] == calls[layer] == watcher.uses[layer]
            self._note_norm(name, names[norm] if norm and alone else None)
        return output
