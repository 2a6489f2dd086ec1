"""Options that several commands share."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..storage.architectures import Facts
from ..train.progress import say
from .images import Preprocessing
from .text import CHUNKS, TOKENS, TRAINING_CHUNKS

Weights = Annotated[Path | None, typer.Option(help="A state dict for the dense model.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Dense = Annotated[str | None, typer.Option(help="The dense model, unless the file names it.")]
Val = Annotated[Path | None, typer.Option(help="Images or text to evaluate the result on.")]
Workdir = Annotated[
    Path | None, typer.Option(help="A folder for progress. The same command goes on from it.")
]
MaxDrop = Annotated[
    float | None,
    typer.Option(min=0, help="Exit with status 1 if top-1 falls by more points than this."),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. The default is a GPU, if any.")
]
ImageSize = Annotated[int | None, typer.Option(min=1, help="Overrides the model's own.")]
Channels = Annotated[str | None, typer.Option(help="Overrides the model's own: R,G,B.")]
Tokenizer = Annotated[
    str | None, typer.Option(help="For text: an id or folder, in place of the model's own.")
]
Tokens = Annotated[
    int | None, typer.Option(min=8, help=f"In a chunk of text: {TOKENS}, or what the model takes.")
]
Chunks = Annotated[
    int | None,
    typer.Option(min=1, help=f"The most of a text: {CHUNKS}, or to train on {TRAINING_CHUNKS}."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


def device_named(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":  # under torchrun, each process has its own
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {name!r}: {error}") from None


def preprocessing_for(
    facts: Facts, image_size: int | None, mean: str | None, std: str | None
) -> Preprocessing:
    """The model's own preprocessing, with what the options override."""
    images = Preprocessing(**facts.get("preprocessing", {}))
    if mean is not None or std is not None:
        means: list[float] = []
        with suppress(ValueError):
            means, stds = ([float(part) for part in str(text).split(",")] for text in (mean, std))
        if len(means) not in (1, 3) or len(means) != len(stds) or min(stds) <= 0:
            raise ValueError(
                "--mean and --std go together, with 1 or 3 numbers each, such as 0.5,0.5,0.5"
            )
        images = replace(images, mean=means, std=stds)
    height, width = (image_size, image_size) if image_size else images.input_size[1:]
    images = replace(images, input_size=(len(images.mean), height, width))
    if "preprocessing" not in facts:
        say(f"The model has no configuration for images, so they get {images}")
    return images
