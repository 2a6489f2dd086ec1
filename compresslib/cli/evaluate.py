"""The evaluate command."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import nn

from ..pipeline.compare import Comparison, compare
from ..storage import container
from ..storage.files import load
from ..train.progress import progress_bar, say
from .display import show
from .images import Preprocessing, check_image, image_batches
from .labels import Classes, labelled_images
from .models import check_made_from, open_dense, unnamed_dense
from .options import (
    AsJson,
    Channels,
    Dense,
    Device,
    ImageSize,
    MaxDrop,
    Weights,
    device_named,
    preprocessing_for,
)


class Evaluation:
    """Images with their labels, checked against a model before any long work."""

    def __init__(
        self,
        data: Path,
        model: nn.Module,
        preprocessing: Preprocessing,
        facts: dict[str, Any],
        needs_labels: bool,
    ) -> None:
        self._preprocessing = preprocessing
        classes = Classes(self._preprocessing.check_fits(model), facts.get("labels"))
        self.paths, self._labels = labelled_images(data, classes)
        if needs_labels and self._labels is None:
            raise ValueError(f"top-1 needs labels, and {data} has no class folders")
        for path in self.paths:
            check_image(path)

    def run(self, dense: nn.Module | None, small: nn.Module) -> Comparison:
        def batches() -> Iterator[Any]:
            done = 0
            for images in image_batches(self.paths, self._preprocessing, small):
                start, done = done, done + len(images)
                yield (images, torch.tensor(self._labels[start:done])) if self._labels else images
                update("Evaluating", done / len(self.paths))

        with progress_bar() as update:
            return compare(dense, small, batches())


def evaluation_beside(
    data: list[Path],
    val: Path | None,
    model: nn.Module,
    preprocessing: Preprocessing,
    facts: dict[str, Any],
    max_drop: float | None,
) -> Evaluation | None:
    """The evaluation of a model that is to learn from the images in `data`."""
    if val is None:
        if max_drop is not None:
            raise ValueError("--max-drop needs labelled images in --val")
        return None
    evaluation = Evaluation(val, model, preprocessing, facts, max_drop is not None)
    if {path.resolve() for path in data} & {path.resolve() for path in evaluation.paths}:
        raise ValueError(
            "--data and --val share images, so the evaluation would flatter the result"
        )
    return evaluation


def check_drop(comparison: Comparison, max_drop: float | None) -> None:
    if max_drop is not None:
        assert comparison.dense_top1 is not None and comparison.small_top1 is not None
        drop = round(100 * (comparison.dense_top1 - comparison.small_top1), 9)
        if drop > max_drop:
            say(f"Top-1 fell by {drop:.2f} points, more than --max-drop {max_drop:g}")
            raise typer.Exit(1)


def evaluate(
    file: Annotated[Path, typer.Argument(help="A compressed model.")],
    data: Annotated[Path, typer.Option(help="Class folders of images, or a file,label CSV.")],
    model: Dense = None,
    weights: Weights = None,
    max_drop: MaxDrop = None,
    image_size: ImageSize = None,
    mean: Channels = None,
    std: Channels = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Measure a compressed model's accuracy, and its distance from the dense one."""
    facts = container.read(file)[0].facts
    if not data.exists():
        raise FileNotFoundError(f"there is no file or folder {data}")
    place, source = device_named(device), open_dense(facts, model, weights)
    if source is None:
        if max_drop is not None or "architecture" not in facts:
            raise unnamed_dense(file)
        say("The file does not name its dense weights; pass --model to compare with them.")

    small = load(file, copy.deepcopy(source.model) if source else None).to(place).eval()
    if source:
        check_made_from(file, facts, source)
        facts = source.facts | facts
    preprocessing = preprocessing_for(facts, image_size, mean, std)
    evaluation = Evaluation(
        data, small, preprocessing, facts, max_drop is not None or source is None
    )
    comparison = evaluation.run(source.model.to(place) if source else None, small)
    show(comparison, as_json=as_json)
    check_drop(comparison, max_drop)
