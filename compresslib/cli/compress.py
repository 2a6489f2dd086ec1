"""The compress command."""

import math
import random
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from ..pipeline.calibration import DEFAULT_MEMORY, INPUT_SHARE
from ..pipeline.compress import run
from ..pipeline.recipes import RECIPES, recipe_named
from ..pipeline.request import Request
from ..pipeline.sizes import parse_size
from .evaluate import evaluation_beside
from .images import find_images, image_batches, training_loader
from .models import open_model
from .options import (
    AsJson,
    Channels,
    Device,
    ImageSize,
    MaxDrop,
    Output,
    Val,
    Weights,
    Workdir,
    device_named,
    preprocessing_for,
)
from .output import check_output, deliver


def compress(
    model: Annotated[
        str,
        typer.Argument(help="A timm id or folder, torchvision/NAME, or package.module:factory."),
    ],
    output: Output,
    data: Annotated[Path | None, typer.Option(help="A folder of calibration images.")] = None,
    size: Annotated[
        str | None, typer.Option(help="The most for the file, such as 1.54MiB.")
    ] = None,
    ratio: Annotated[float | None, typer.Option(help="Times smaller than float32.")] = None,
    recipe: Annotated[
        str | None, typer.Option(help=f"In place of a size: {' or '.join(RECIPES)}.")
    ] = None,
    layer_steps: Annotated[
        int | None, typer.Option(min=0, help="The recipe's steps after each layer.")
    ] = None,
    global_epochs: Annotated[
        int | None, typer.Option(min=0, help="The recipe's epochs at the end.")
    ] = None,
    weights: Weights = None,
    val: Val = None,
    max_drop: MaxDrop = None,
    image_size: ImageSize = None,
    mean: Channels = None,
    std: Channels = None,
    memory: Annotated[
        str, typer.Option(help="The cap on images and activations.")
    ] = DEFAULT_MEMORY,
    workdir: Workdir = None,
    seed: int = 0,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Compress a model. With neither --size nor --ratio, it loses next to nothing."""
    check_output(output, weights, model)
    capacity = parse_size(memory, "--memory") * INPUT_SHARE
    if size is not None:
        parse_size(size, "--size")
    counts = {"layer_steps": layer_steps, "global_epochs": global_epochs}
    given: dict[str, Any] = {name: count for name, count in counts.items() if count is not None}
    if (steps := recipe_named(recipe)) is None and given:
        raise ValueError("--layer-steps and --global-epochs need a --recipe")
    paths = find_images(data) if data else []
    torch.manual_seed(seed)
    random.seed(seed)  # of a recipe's crops
    source = open_model(model, weights)
    dense = source.model.to(device_named(device))
    preprocessing = preprocessing_for(source.facts, image_size, mean, std)
    facts = source.facts | {"preprocessing": asdict(preprocessing)}
    if data:
        preprocessing.check_fits(dense)
    evaluation = evaluation_beside(paths, val, dense, preprocessing, facts, max_drop)

    # Images past the cap are left out here, so that they are never decoded.
    fitting = max(1, int(capacity // (4 * math.prod(preprocessing.input_size))))
    chosen = random.Random(seed).sample(paths, min(len(paths), fitting))
    batches = image_batches(chosen, preprocessing, dense) if data else None
    request = Request(
        model=dense,
        batches=training_loader(paths, preprocessing, dense, seed) if data and steps else batches,
        size=size,
        ratio=ratio,
        recipe=steps and replace(steps, **given),
        seed=seed,
        memory=memory,
        progress=True,
        workdir=workdir,
        facts=facts | {"offered": len(paths)},
    )
    deliver(run(request), dense, output, evaluation, max_drop, as_json)
