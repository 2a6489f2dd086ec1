"""Evaluation data, checked against a model before any long work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import typer
from rich.console import RenderableType
from torch import Tensor, nn

from ..pipeline.compare import Comparison, compare
from ..pipeline.tables import Printable, table
from ..storage.architectures import Facts
from ..train.batches import default_forward, tensors_in
from ..train.progress import progress_bar, say
from .images import Preprocessing, check_image, image_batches
from .labels import classes_of, labelled_images
from .pretrained import predicts_next_token


@dataclass(repr=False)
class Perplexity(Printable):
    tokens: int  # that were predicted
    dense: float | None
    small: float

    def __rich__(self) -> RenderableType:
        cells = "Perplexity", "" if self.dense is None else f"{self.dense:.2f}", f"{self.small:.2f}"
        return table((f"{self.tokens} tokens", "Dense", "Compressed"), [cells])


type Results = tuple[Comparison] | tuple[Comparison, Perplexity]


class ImageEvaluation:
    def __init__(
        self,
        data: Path,
        model: nn.Module,
        preprocessing: Preprocessing,
        facts: Facts,
        needs_labels: bool,
    ) -> None:
        self._preprocessing = preprocessing
        classes = classes_of(model, preprocessing, facts)
        if needs_labels and not classes.count:
            raise ValueError(
                "the model is no classifier, so it can only be compared by its outputs"
            )
        self.paths, self._labels = labelled_images(data, classes)
        if needs_labels and self._labels is None:
            raise ValueError(f"top-1 needs labels, and {data} has no class folders")
        for path in self.paths:
            check_image(path)

    def run(self, dense: nn.Module | None, small: nn.Module) -> Results:
        def batches() -> Iterator[Any]:
            done = 0
            for images in image_batches(self.paths, self._preprocessing, small):
                start, done = done, done + len(images)
                yield (images, torch.tensor(self._labels[start:done])) if self._labels else images
                update("Evaluating", done / len(self.paths))

        with progress_bar() as update:
            return (compare(dense, small, batches()),)


class TextEvaluation:
    def __init__(self, path: Path, batches: Sequence[Any]) -> None:
        self.paths, self._batches = [path], batches

    def run(self, dense: nn.Module | None, small: nn.Module) -> Results:
        outputs: dict[nn.Module, Any] = {}
        losses: dict[nn.Module, list[Tensor]] = {m: [] for m in (dense, small) if m is not None}
        is_causal = predicts_next_token(small)

        def forward(model: nn.Module, batch: Any) -> Any:
            outputs[model] = default_forward(model, batch)
            return outputs[model]

        def batches() -> Iterator[Any]:
            for done, batch in enumerate(self._batches, 1):
                yield batch
                # Here, so that the losses neither need a second pass nor count in its time.
                for model in losses if is_causal else ():
                    logits = outputs.pop(model).logits[:, :-1].flatten(0, 1).float()
                    following = tensors_in(batch)[0][:, 1:].flatten().to(logits.device)
                    loss = nn.functional.cross_entropy(logits, following, reduction="none")
                    losses[model].append(loss)
                update("Evaluating", done / len(self._batches))

        with progress_bar() as update:
            comparison = compare(dense, small, batches(), forward=forward)
        if not is_causal:
            return (comparison,)
        found = {m: float(torch.cat(each).double().mean().exp()) for m, each in losses.items()}
        before = None if dense is None else found[dense]
        return comparison, Perplexity(sum(map(len, losses[small])), before, found[small])


type Evaluation = ImageEvaluation | TextEvaluation


def check_drop(comparison: Comparison, max_drop: float | None) -> None:
    if max_drop is not None:
        assert comparison.dense_top1 is not None and comparison.small_top1 is not None
        drop = round(100 * (comparison.dense_top1 - comparison.small_top1), 9)
        if drop > max_drop:
            say(f"Top-1 fell by {drop:.2f} points, more than --max-drop {max_drop:g}")
            raise typer.Exit(1)
