"""The evaluate command."""

import copy
from pathlib import Path
from typing import Annotated

import typer

from ..storage import container
from ..storage.files import load
from ..train.progress import say
from .display import show
from .evaluation import check_drop
from .inputs import InputOptions, check_data, inputs_for
from .models import check_made_from, open_dense, unnamed_dense
from .options import (
    AsJson,
    Channels,
    Chunks,
    Dense,
    Device,
    ImageSize,
    MaxDrop,
    Tokenizer,
    Tokens,
    Weights,
    device_named,
)


def evaluate(
    file: Annotated[Path, typer.Argument(help="A compressed model.")],
    data: Annotated[
        Path, typer.Option(help="Folders of images, a file,label CSV, or a text file.")
    ],
    model: Dense = None,
    weights: Weights = None,
    max_drop: MaxDrop = None,
    image_size: ImageSize = None,
    mean: Channels = None,
    std: Channels = None,
    tokenizer: Tokenizer = None,
    tokens: Tokens = None,
    chunks: Chunks = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Measure a compressed model's accuracy or perplexity, and its distance from the dense one."""
    facts = container.read(file)[0].facts
    check_data(data)
    place, source = device_named(device), open_dense(facts, model, weights)
    if source is None:
        if max_drop is not None or "architecture" not in facts:
            raise unnamed_dense(file)
        say("The file does not name its dense weights; pass --model to compare with them.")

    small = load(file, copy.deepcopy(source.model) if source else None).to(place).eval()
    if source:
        check_made_from(file, facts, source)
        facts = source.facts | facts
    options = InputOptions(image_size, mean, std, tokenizer, tokens, chunks)
    inputs = inputs_for(small, facts, None, options, source.location if source else None)
    evaluation = inputs.evaluation(data, max_drop is not None, alone=source is None)
    results = evaluation.run(source.model.to(place) if source else None, small)
    show(*results, as_json=as_json)
    check_drop(results[0], max_drop)
