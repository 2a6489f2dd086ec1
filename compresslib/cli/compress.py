"""The compress command."""

import math
import random
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..pipeline.calibration import DEFAULT_MEMORY, INPUT_SHARE
from ..pipeline.compress import run
from ..pipeline.report import report
from ..pipeline.request import Request
from ..pipeline.sizes import parse_size
from ..storage.files import save
from .display import progress_bar, say, show
from .evaluate import Evaluation, check_drop
from .images import find_images, image_batches
from .models import open_model
from .options import (
    AsJson,
    Channels,
    Device,
    ImageSize,
    MaxDrop,
    Weights,
    device_named,
    preprocessing_for,
)


def _check_output(output: Path, weights: Path | None, model: str) -> None:
    if output.is_dir():
        raise IsADirectoryError(f"the output {output} is a folder; name a file")
    sources = (weights, Path(model, "model.safetensors"))
    if output.exists() and any(
        path and path.exists() and output.samefile(path) for path in sources
    ):
        raise ValueError(f"the output {output} would overwrite the model's own weights")
    try:
        tempfile.TemporaryFile(dir=output.resolve().parent).close()
    except OSError as error:
        raise OSError(f"cannot write to the folder {output.parent}: {error.strerror}") from None


def compress(
    model: Annotated[
        str,
        typer.Argument(help="A timm id or folder, torchvision/NAME, or package.module:factory."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    data: Annotated[Path | None, typer.Option(help="A folder of calibration images.")] = None,
    size: Annotated[
        str | None, typer.Option(help="The most for the file, such as 1.54MiB.")
    ] = None,
    ratio: Annotated[float | None, typer.Option(help="Times smaller than float32.")] = None,
    weights: Weights = None,
    val: Annotated[Path | None, typer.Option(help="Images to evaluate the result on.")] = None,
    max_drop: MaxDrop = None,
    image_size: ImageSize = None,
    mean: Channels = None,
    std: Channels = None,
    memory: Annotated[
        str, typer.Option(help="The cap on images and activations.")
    ] = DEFAULT_MEMORY,
    seed: int = 0,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Compress a model. With neither --size nor --ratio, it loses next to nothing."""
    _check_output(output, weights, model)
    capacity = parse_size(memory, "--memory") * INPUT_SHARE
    if size is not None:
        parse_size(size, "--size")
    if max_drop is not None and val is None:
        raise ValueError("--max-drop needs labelled images in --val")
    paths = find_images(data) if data else []
    torch.manual_seed(seed)
    source = open_model(model, weights)
    dense = source.model.to(device_named(device))
    preprocessing = preprocessing_for(source.facts, image_size, mean, std)
    facts = source.facts | {"preprocessing": asdict(preprocessing)}
    if data:
        preprocessing.check_fits(dense)
    evaluation = Evaluation(val, dense, preprocessing, facts, max_drop is not None) if val else None
    if evaluation and {path.resolve() for path in paths} & {
        path.resolve() for path in evaluation.paths
    }:
        raise ValueError(
            "--data and --val share images, so the evaluation would flatter the result"
        )

    # Images past the cap are left out here, so that they are never decoded.
    fitting = max(1, int(capacity // (4 * math.prod(preprocessing.input_size))))
    chosen = random.Random(seed).sample(paths, min(len(paths), fitting))
    with progress_bar() as update:
        request = Request(
            model=dense,
            batches=image_batches(chosen, preprocessing, dense) if data else None,
            size=size,
            ratio=ratio,
            seed=seed,
            memory=memory,
            progress=update,
            facts=facts | {"offered": len(paths)},
        )
        small = run(request)
    save(small, output)
    say(f"Wrote {output}")
    if evaluation:
        comparison = evaluation.run(dense, small)
        show(report(small), comparison, as_json=as_json)
        check_drop(comparison, max_drop)
    else:
        show(report(small), as_json=as_json)
