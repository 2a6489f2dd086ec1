"""The compress command."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from ..pipeline.calibration import DEFAULT_MEMORY, INPUT_SHARE
from ..pipeline.compress import run
from ..pipeline.recipes import RECIPES, recipe_named
from ..pipeline.request import Request
from ..pipeline.sizes import parse_size
from .inputs import InputOptions, check_data, evaluation_beside, inputs_for
from .models import FORMS, open_model
from .options import (
    AsJson,
    Channels,
    Chunks,
    Device,
    ImageSize,
    MaxDrop,
    Output,
    Tokenizer,
    Tokens,
    Val,
    Weights,
    Workdir,
    device_named,
)
from .output import check_output, deliver


def compress(
    model: Annotated[str, typer.Argument(help=f"The dense model: {FORMS}.")],
    output: Output,
    data: Annotated[
        Path | None, typer.Option(help="To calibrate on: a folder of images, or a text file.")
    ] = None,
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
    tokenizer: Tokenizer = None,
    tokens: Tokens = None,
    chunks: Chunks = None,
    memory: Annotated[str, typer.Option(help="The cap on data and activations.")] = DEFAULT_MEMORY,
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
    check_data(data)
    torch.manual_seed(seed)
    random.seed(seed)  # of a recipe's crops
    source = open_model(model, weights)
    dense = source.model.to(device_named(device))
    options = InputOptions(image_size, mean, std, tokenizer, tokens, chunks)
    inputs = inputs_for(dense, source.facts, data, options, source.location)
    evaluation = evaluation_beside(inputs, val, max_drop)
    batches = None
    if data:
        batches = inputs.training(seed) if steps else inputs.calibration(capacity, seed)
    request = Request(
        model=dense,
        batches=batches,
        size=size,
        ratio=ratio,
        recipe=steps and replace(steps, **given),
        seed=seed,
        memory=memory,
        progress=True,
        workdir=workdir,
        facts=inputs.facts,
    )
    deliver(run(request), dense, output, evaluation, max_drop, as_json)
