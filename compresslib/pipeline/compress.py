"""The main job: plan how to store each layer, then fill in the values."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from ..nn.notes import freeze
from ..nn.swap import copy_with
from ..quantize.methods import Method
from ..train.batches import Forward, device_of, each_batch, replayable
from ..train.detectors import head_outputs, image_by_image, is_detector
from ..train.identity import digest
from ..train.job import claim_settings, in_step, unwrapped
from ..train.progress import Callback, reporting
from ..train.workdir import Folder, Workdir
from ..train.world import World
from .calibration import DEFAULT_MEMORY
from .draft import facts_of
from .filling import Filling
from .isolation import isolated
from .journal import records_for
from .layers import check_values, find_layers, with_split_attention
from .planner import Planner
from .progress import Progress
from .recipes import BitGoesDown
from .report import Report
from .request import Request
from .rules import Rules


def _joined(request: Request, group: Any) -> tuple[Request, Workdir]:
    """The request with the leader's weights and seed, once it is known to fit the workdir."""
    model = request.model
    shares_work = request.batches is not None or request.workdir is not None
    world = World(device_of(model), request.distributed and shares_work, group)
    weights = digest(model) if request.workdir is not None or world.size > 1 else ""
    if not world.agrees_on(weights):
        model = copy_with(model, {})
        world.follow_leader([*model.parameters(), *model.buffers()])
    request = replace(request, model=model, seed=world.leaders(request.seed))
    workdir = Workdir(request.workdir, "compress", world)
    claim_settings(
        workdir, request.settings() | {"the model's fingerprint": world.leaders(weights)}
    )
    return request, workdir


def _adapted(request: Request) -> Request:
    """With the model and its batches in the forms that calibration can follow."""
    model = request.model
    if is_detector(model) and request.forward is None and request.batches is not None:
        batches = image_by_image(model, request.batches)
        request = replace(request, batches=batches, forward=head_outputs)
    facts = facts_of(model, request.facts)
    return replace(request, model=with_split_attention(model), facts=facts)


@contextmanager
def _planning(request: Request) -> Iterator[tuple[Request, Planner]]:
    given, group = unwrapped(request.model)
    request = replace(request, model=given)
    check_values(given)
    request.check()
    with isolated(device_of(given), request.seed):
        request, workdir = _joined(request, group)
        request = _adapted(request)
        layers = find_layers(request.model)
        records = records_for(workdir, layers)
        with (
            in_step(workdir, request.batches),
            reporting(request.progress, workdir.world.leads) as callback,
        ):
            if request.recipe is not None and request.batches is not None:
                request = replace(request, batches=replayable(each_batch(request.batches)))
            planner = Planner(request, layers, records, Progress(callback))
            yield request, planner
            planner.progress.advance("Done", 1)


def run(request: Request) -> nn.Module:
    with _planning(request) as (request, planner):
        return freeze(Filling(request, planner, planner.choose()).run())


def compress(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    size: int | float | str | None = None,
    ratio: float | None = None,
    method: Method | None = None,
    rules: Rules | None = None,
    recipe: str | BitGoesDown | None = None,
    forward: Forward | None = None,
    seed: int = 0,
    memory: int | str = DEFAULT_MEMORY,
    progress: Callback | bool | None = None,
    workdir: Folder | None = None,
    distributed: bool = True,
) -> nn.Module:
    """Return a compressed copy of `model`, which is left untouched.

    Args:
        batches: Calibration data, read once: tensors, (input, label) pairs or dicts of keyword
            arguments. Labels are not used. Without it, layers are clustered on their weights.
        size: The most bytes that the saved file may have, such as "1.54MiB".
        ratio: The same, as how many times smaller than float32.
        method: One method for every layer, in place of a size. With none of these three, the
            size is one that loses next to nothing.
        rules: Methods by whole name, glob or layer type. They win over all else.
        recipe: A published set-up in place of a size: "bit-goes-down-small", "bit-goes-down-large"
            or a `BitGoesDown`. It trains, so it reads `batches` many times.
        forward: `forward(model, batch)` returns the output, for batches of any other form.
        seed: The same seed, data and machine give the same file.
        memory: The cap on calibration data and activations. Past it, a seeded subset is used.
        progress: Called with the current step and the fraction of the job that is done. True
            shows a bar with the time remaining.
        workdir: A folder for progress. The same call, made again, goes on from it.
        distributed: Share the data with the other processes of `torch.distributed`, if any.
    """
    return run(Request(**locals()))


def plan(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    size: int | float | str | None = None,
    ratio: float | None = None,
    method: Method | None = None,
    rules: Rules | None = None,
    recipe: str | BitGoesDown | None = None,
    forward: Forward | None = None,
    seed: int = 0,
    memory: int | str = DEFAULT_MEMORY,
    progress: Callback | bool | None = None,
    workdir: Folder | None = None,
    distributed: bool = True,
) -> Report:
    """The report that `compress` aims for with the same arguments, from its trials alone."""
    with _planning(Request(**locals())) as (_, planner):
        return planner.report(planner.choose())
