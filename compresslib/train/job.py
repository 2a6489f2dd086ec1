"""Starts a run from the same point in every process, and after every restart."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..storage.state import load_state
from .batches import device_of
from .identity import describe, digest, outline
from .randomness import random_state, randomness_kept, seeds_of, set_random_state
from .settings import Settings
from .workdir import Workdir
from .world import World

# A call that is repeated after an exception brings a half-trained model, which is no new setting.
_began_as: dict[tuple[Path, str], str] = {}


def unwrapped(model: nn.Module) -> tuple[nn.Module, Any]:
    """The model inside a DistributedDataParallel, and that wrapper's process group.

    The loop adds up gradients itself, which unlike the wrapper allows uneven shards.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(wrapper := getattr(model, "_orig_mod", model), DistributedDataParallel):
        return model, None
    inner: Any = wrapper.module if wrapper is model else torch.compile(wrapper.module)
    return inner, wrapper.process_group


def is_sharded(model: nn.Module) -> bool:
    """Whether each process holds only part of the weights, as under FSDP."""
    wrapped = any("FullySharded" in type(module).__name__ for module in model.modules())
    return wrapped or any(hasattr(parameter, "placements") for parameter in model.parameters())


@contextmanager
def in_step(workdir: Workdir, batches: Any) -> Iterator[None]:
    """Take the leader's random state, which after a restart is the one that it first had."""
    world = workdir.world
    with nullcontext() if world.leads else randomness_kept(batches, world.device):
        if workdir.kept or world.size > 1:
            workdir.claim("seeds", {"the loader's seed": str(seeds_of(batches))})
            state = workdir.remember("random", lambda: random_state(batches, world.device))
            set_random_state(state, batches, world.device)
        yield


def claim_settings(workdir: Workdir, settings: Mapping[str, Any]) -> None:
    """Refuse those that differ from another process's, or from those that the folder holds."""
    world = workdir.world
    if workdir.kept or world.size > 1:
        described = {name: describe(value) for name, value in settings.items()}
        for theirs in world.gather(described):
            if differing := [name for name in described if described[name] != theirs.get(name)]:
                raise ValueError(f"the processes were given different settings: {differing[0]}")
        workdir.claim("settings", described | {"the number of processes": str(world.size)})


@contextmanager
def _claimed(workdir: Workdir, model: nn.Module, facts: Mapping[str, Any]) -> Iterator[None]:
    """Claim the settings and, with a folder, give the model the weights that the run began with."""
    if not workdir.kept:
        claim_settings(workdir, facts)
        yield
        return
    path, weights = workdir.path.resolve(), digest(model)
    first = _began_as.get((path, weights), weights)
    of_model = {
        "the fingerprint of the first weights": first,
        "the fingerprint of the modules": outline(model),
        "the parameters that train": digest([p.requires_grad for p in model.parameters()]),
    }
    claim_settings(workdir, {**facts, **of_model})
    load_state(model, workdir.remember("start", model.state_dict))
    try:
        yield
    except BaseException:
        _began_as[path, digest(model)] = first
        raise


@contextmanager
def started(
    job: str,
    model: nn.Module,
    batches: Any,
    settings: Settings,
    facts: Mapping[str, Any],
    group: Any,
) -> Iterator[Workdir]:
    sharded = is_sharded(model)
    if sharded and settings.workdir is not None:
        raise ValueError("a workdir cannot keep a model whose weights are sharded")
    world = World(device_of(model), settings.distributed and not sharded, group)
    tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
    if settings.workdir is not None or world.size > 1:
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy parameters; run it once, so that they get values")
        if not world.agrees_on([tuple(tensor.shape) for tensor in tensors]):
            raise ValueError("the processes hold different models")
    world.follow_leader(tensors)
    workdir = Workdir(settings.workdir, job, world)
    with (
        _claimed(workdir, model, {**settings.facts(), **facts}),
        in_step(workdir, batches),
        torch.inference_mode(False),
    ):
        yield workdir
