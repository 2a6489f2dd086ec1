"""Turns --data into batches: a folder for a model that takes images, a file for one of text."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from ..storage.architectures import Facts
from ..train.batches import default_forward
from .evaluation import Evaluation, ImageEvaluation, TextEvaluation
from .images import find_images, image_batches, training_loader
from .options import preprocessing_for
from .pretrained import context_length, main_input, open_tokenizer, predicts_next_token, text_batch
from .text import CHUNKS, TOKENS, TRAINING_CHUNKS, token_chunks

_TEXT_BATCH = 2  # a language model's logits take 100 MB for each chunk


@dataclass
class InputOptions:
    image_size: int | None
    mean: str | None
    std: str | None
    tokenizer: str | None
    tokens: int | None
    chunks: int | None

    def refuse(self, names: Iterable[str], subject: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                option = name.replace("_", "-")
                raise ValueError(f"--{option} does not apply to a model that takes {subject}")


class ImageInputs:
    def __init__(
        self, model: nn.Module, facts: Facts, data: Path | None, options: InputOptions
    ) -> None:
        options.refuse(("tokenizer", "tokens", "chunks"), "images")
        self.paths = find_images(data) if data else []
        self.preprocessing = preprocessing_for(facts, options.image_size, options.mean, options.std)
        self.facts = facts | self.preprocessing.facts() | {"offered": len(self.paths)}
        self._model = model
        if data:
            self.preprocessing.check_fits(model)

    def calibration(self, capacity: float, seed: int) -> Iterable[Any]:
        """Images past the cap are left out here, so that they are never decoded."""
        fitting = max(1, int(capacity // (4 * math.prod(self.preprocessing.input_size))))
        chosen = random.Random(seed).sample(self.paths, min(len(self.paths), fitting))
        return image_batches(chosen, self.preprocessing, self._model)

    def training(self, seed: int, batch: int | None = None) -> Iterable[Any]:
        return training_loader(self.paths, self.preprocessing, self._model, seed, batch)

    def evaluation(self, val: Path, needs_labels: bool, alone: bool = False) -> Evaluation:
        """A model that is `alone` has no dense one to be compared with."""
        needs_labels |= alone
        return ImageEvaluation(val, self._model, self.preprocessing, self.facts, needs_labels)


class TextInputs:
    def __init__(
        self,
        model: nn.Module,
        facts: Facts,
        data: Path | None,
        options: InputOptions,
        location: str | None,
    ) -> None:
        options.refuse(("image_size", "mean", "std"), "text")
        self.paths, self.facts = [data] if data else [], facts
        self._model, self._options, self._location = model, options, options.tokenizer or location

    def _chunks(self, path: Path, count: int, seed: int | None) -> Any:
        if self._location is None:
            raise ValueError("the model's tokenizer is not known; pass --tokenizer")
        tokenizer = open_tokenizer(self._location)
        longest = context_length(self._model, tokenizer)
        if (tokens := self._options.tokens or min(TOKENS, longest)) > longest:
            raise ValueError(f"--tokens is {tokens}, and the model takes at most {longest}")
        chunks = token_chunks(path, tokenizer, tokens, self._options.chunks or count, seed)
        try:
            with torch.no_grad():  # on the highest token, which another tokenizer would get wrong
                trial = chunks[chunks.amax(1).argmax()][None]
                default_forward(self._model, text_batch(self._model, trial))
        except (RuntimeError, IndexError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"the model fails on the tokens of {path}: {error}") from None
        return chunks

    def _batches(self, path: Path, seed: int | None) -> list[Any]:
        chunks = self._chunks(path, CHUNKS, seed)
        return [text_batch(self._model, rows) for rows in chunks.split(_TEXT_BATCH)]

    def calibration(self, capacity: float, seed: int) -> Iterable[Any]:
        return self._batches(self.paths[0], seed)

    def training(self, seed: int, batch: int | None = None) -> Iterable[Any]:
        return DataLoader(
            self._chunks(self.paths[0], TRAINING_CHUNKS, seed),
            batch or _TEXT_BATCH,
            shuffle=True,
            collate_fn=lambda rows: text_batch(self._model, torch.stack(rows)),
            generator=torch.Generator().manual_seed(seed),
        )

    def evaluation(self, val: Path, needs_labels: bool, alone: bool = False) -> Evaluation:
        if needs_labels:
            raise ValueError("--max-drop needs labelled images, and the model takes text")
        if alone and not predicts_next_token(self._model):
            raise ValueError("the model has no perplexity, so it needs its dense one; pass --model")
        return TextEvaluation(val, self._batches(val, None))


type Inputs = ImageInputs | TextInputs


def inputs_for(
    model: nn.Module, facts: Facts, data: Path | None, options: InputOptions, location: str | None
) -> Inputs:
    """`data` is what the model learns from, and `location` has its tokenizer."""
    if (name := main_input(model)) == "input_ids":
        return TextInputs(model, facts, data, options, location)
    if name not in (None, "pixel_values"):
        raise ValueError(f"the model takes {name}, not images or text; use it from Python")
    return ImageInputs(model, facts, data, options)


def check_data(data: Path | None) -> None:
    """Before a model is fetched."""
    if data and not data.exists():
        raise FileNotFoundError(f"{data} is not a folder or a file")


def evaluation_beside(
    inputs: Inputs, val: Path | None, max_drop: float | None
) -> Evaluation | None:
    """The evaluation of a model that is to learn from `inputs`."""
    if val is None:
        if max_drop is not None:
            raise ValueError("--max-drop needs labelled images in --val")
        return None
    evaluation = inputs.evaluation(val, max_drop is not None)
    if {path.resolve() for path in inputs.paths} & {path.resolve() for path in evaluation.paths}:
        shared = "text" if isinstance(inputs, TextInputs) else "images"
        raise ValueError(
            f"--data and --val share {shared}, so the evaluation would flatter the result"
        )
    return evaluation
