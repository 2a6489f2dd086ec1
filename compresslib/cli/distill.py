"""The distill command."""

import copy
import random
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import nn

from ..storage import container
from ..storage.files import load
from ..train.distill import distill as train
from ..train.progress import say
from ..train.world import is_leader
from .images import Preprocessing
from .inputs import ImageInputs, InputOptions, check_data, evaluation_beside, inputs_for
from .models import check_made_from, open_dense, unnamed_dense
from .options import (
    AsJson,
    Channels,
    Chunks,
    Dense,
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


def _prefer_channels_last(models: list[nn.Module], preprocessing: Preprocessing) -> None:
    """Convolutions run much faster so, but a model that calls `view` on them cannot."""
    with suppress(ValueError):
        for model in models:
            preprocessing.check_fits(model.to(memory_format=torch.channels_last))
        return
    for model in models:
        model.to(memory_format=torch.contiguous_format)


def distill(
    file: Annotated[Path, typer.Argument(help="The student: a compressed model.")],
    data: Annotated[
        Path, typer.Option(help="A folder of images, or a text file. Labels are not used.")
    ],
    output: Output,
    epochs: Annotated[int, typer.Option(min=1)] = 2,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="In each process: 25 images, fewer large ones, or 2 chunks."),
    ] = None,
    temperature: float = 1.0,
    lr: Annotated[float | None, typer.Option(help="By default it follows the student.")] = None,
    bfloat16: Annotated[bool, typer.Option("--bfloat16", help="Train under autocast.")] = False,
    model: Dense = None,
    weights: Weights = None,
    val: Val = None,
    max_drop: MaxDrop = None,
    image_size: ImageSize = None,
    mean: Channels = None,
    std: Channels = None,
    tokenizer: Tokenizer = None,
    tokens: Tokens = None,
    chunks: Chunks = None,
    workdir: Workdir = None,
    seed: int = 0,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Train a compressed model to follow its dense one. Its file keeps its size."""
    facts = container.read(file)[0].facts
    check_data(data)
    check_output(output, weights, model or "")
    torch.manual_seed(seed)
    random.seed(seed)
    if (source := open_dense(facts, model, weights)) is None:
        raise unnamed_dense(file)
    check_made_from(file, facts, source)
    teacher = source.model.to(device_named(device)).eval()
    student = load(file, copy.deepcopy(teacher)).eval()
    options = InputOptions(image_size, mean, std, tokenizer, tokens, chunks)
    inputs = inputs_for(teacher, source.facts | facts, data, options, source.location)
    evaluation = evaluation_beside(inputs, val, max_drop)
    batches = inputs.training(seed, batch_size)

    working = copy.deepcopy(student)  # the file keeps its own memory format
    if isinstance(inputs, ImageInputs):
        _prefer_channels_last([working, teacher], inputs.preprocessing)
    history = train(
        working,
        teacher,
        batches,
        epochs=epochs,
        temperature=temperature,
        lr=lr,
        autocast=torch.bfloat16 if bfloat16 else None,
        workdir=workdir,
    )
    student.load_state_dict(working.state_dict())
    if is_leader():
        losses, kept = history.held_out_losses, history.kept_epoch or 0
        outcome = f"{losses[kept]:.4g} after epoch {kept}" if kept else "no epoch did better"
        say(f"Loss on held-out data: {losses[0]:.4g} at first, and {outcome}")
    deliver(student, teacher, output, evaluation, max_drop, as_json)
