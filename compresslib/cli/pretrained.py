"""Opens transformers' models, and tells what inputs they take."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..storage.architectures import Facts
from ..storage.extras import require
from ..storage.transformers_configs import check_published
from ..storage.transformers_models import model_class
from ..train.progress import say
from .images import Preprocessing

_INTERPOLATIONS = "nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"  # as Pillow counts


@contextmanager
def _opening(subject: str) -> Iterator[Any]:
    """transformers raises errors of many types at a folder that it cannot read."""
    transformers = require("transformers", "transformers")
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        raise ValueError(f"cannot open {subject}: {error}") from error


def open_pretrained(name: str) -> nn.Module:
    """A repository's own code is never run."""
    with _opening(name) as transformers:
        settings = transformers.PreTrainedConfig.get_config_dict(name)[0]
        check_published(settings)
        if settings["model_type"] not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers has no {settings['model_type']!r} model")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        names = config.architectures or [transformers.MODEL_MAPPING[type(config)].__name__]
        model: nn.Module = model_class(names[0]).from_pretrained(name, config=config)
    return model


def main_input(model: nn.Module) -> str | None:
    """The name of its first argument, if it is a transformers model."""
    return getattr(model, "main_input_name", None)


def class_names(model: Any) -> list[str]:
    """But not the stand-ins of a model that was given none."""
    names = (model.config.id2label if main_input(model) else None) or {}
    is_named = any(name != f"LABEL_{index}" for index, name in names.items())
    return [name for _, name in sorted(names.items())] if is_named else []


def predicts_next_token(model: Any) -> bool:
    causal = require("transformers", "transformers").MODEL_FOR_CAUSAL_LM_MAPPING
    return type(model.config) in causal and isinstance(model, causal[type(model.config)])


def context_length(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    # RoBERTa's positions start after that of padding.
    skipped = (m.padding_idx + 1 for n, m in model.named_modules() if _skips_positions(n, m))
    limits = positions - max(skipped, default=0), tokenizer.model_max_length
    return int(min(limit for limit in limits if limit > 0))


def _skips_positions(name: str, module: nn.Module) -> bool:
    padding = getattr(module, "padding_idx", None)
    return name.endswith("position_embeddings") and padding is not None


def text_batch(model: Any, rows: Tensor) -> dict[str, Tensor]:
    """A decoder after an encoder reads the same text, one token behind."""
    batch = {"input_ids": rows, "attention_mask": torch.ones_like(rows)}
    if model.config.is_encoder_decoder:
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        batch["decoder_input_ids"] = nn.functional.pad(rows[:, :-1], (1, 0), value=start)
    return batch


def open_tokenizer(name: str) -> Any:
    with _opening(f"the tokenizer of {name}") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Without its files, transformers makes one that knows the special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError("it has no vocabulary; save the tokenizer beside the model")
    return tokenizer


def _prepared(processor: Any, image: Any) -> Tensor:
    pixels: Tensor = processor(image, return_tensors="pt").pixel_values[0].double()
    return pixels


def _normalization(processor: Any) -> tuple[list[float], list[float]]:
    """From what becomes of black and white, since processors rescale in ways of their own."""
    mode = "L" if np.shape(getattr(processor, "image_mean", None) or ()) == (1,) else "RGB"
    images = (require("PIL.Image").new(mode, (64, 64), colour) for colour in ("black", "white"))
    black, white = (_prepared(processor, image).flatten(1).median(1).values for image in images)
    mean, std = (
        [float(f"{value:.6g}") for value in (each / (white - black)).tolist()]
        for each in (0 - black, 1)
    )
    return mean, std


def _is_faithful(preprocessing: Preprocessing, processor: Any) -> bool:
    """On a square of smooth colours, which interpolations agree on."""
    down, across = np.mgrid[:256, :256]
    pixels = np.stack([down, across, down * across // 256], -1).astype(np.uint8)
    image = require("PIL.Image").fromarray(pixels)
    ours = preprocessing(image)
    theirs = _prepared(processor, image.convert("L") if len(ours) == 1 else image)
    return ours.shape == theirs.shape and bool((ours - theirs).abs().mean() < 0.05 * theirs.std())


def _preprocessing(processor: Any) -> Preprocessing:
    """Images of one size make batches, so those that it would keep whole get a centre crop."""

    def wanted(step: str) -> bool:
        return bool(getattr(processor, f"do_{step}", False))

    def sides(size: Any) -> tuple[int, int]:
        if not size or not ((shortest := size.get("shortest_edge")) or size.get("height")):
            raise ValueError("it gives images no set size")
        return int(size.get("height") or shortest), int(size.get("width") or shortest)

    resized = sides(processor.size if wanted("resize") else processor.crop_size)
    height, width = sides(processor.crop_size) if wanted("center_crop") else resized
    # timm floors the size that it derives.
    share = 1.0 if height == resized[0] else height / (resized[0] + 1e-6)
    keeps_shape = bool(processor.size.get("shortest_edge"))
    if getattr(processor, "crop_pct", None):  # ConvNeXt's rule, and ResNet's
        share, keeps_shape = (processor.crop_pct, True) if height < 384 else (1.0, False)
    mean, std = _normalization(processor)
    interpolation = _INTERPOLATIONS[int(processor.resample)]
    mode = "center" if keeps_shape else "squash"
    bgr = wanted("flip_channel_order")
    return Preprocessing((len(mean), height, width), interpolation, mean, std, share, mode, bgr)


def image_facts(name: str) -> Facts:
    """What its image processor does, in timm's terms."""
    try:
        with _opening(f"the image processor of {name}") as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            if not _is_faithful(preprocessing := _preprocessing(processor), processor):
                say(
                    f"Warning: images get {preprocessing}, which is not quite what the image "
                    f"processor of {name} does. That may cost accuracy; from Python it would not."
                )
            return preprocessing.facts()
    except ValueError as error:
        say(f"Warning: {error}")
        return {}
