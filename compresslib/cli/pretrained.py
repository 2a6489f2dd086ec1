"""Opens transformers' models, with their image settings and tokenizers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn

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


def open_pretrained(name: str, settings: dict[str, Any], weights: bool) -> nn.Module:
    """`settings` are those of its config.json. A repository's own code is never run."""
    with _opening(name) as transformers:
        check_published(settings)
        if settings["model_type"] not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers has no {settings['model_type']!r} model")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        names = config.architectures or [transformers.MODEL_MAPPING[type(config)].__name__]
        kind = model_class(names[0])
        model: nn.Module = kind.from_pretrained(name, config=config) if weights else kind(config)
    return model


def open_tokenizer(name: str) -> Any:
    with _opening(f"the tokenizer of {name}") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Without its files, transformers makes one that knows the special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError("it has no vocabulary; save the tokenizer beside the model")
    return tokenizer


def _preprocessing(processor: Any) -> Preprocessing:
    """Images of one size make batches, so those that it would keep whole get a centre crop."""

    def wanted(step: str) -> bool:
        return bool(getattr(processor, f"do_{step}", False))

    def sides(size: Any) -> tuple[int, int]:
        shortest = size.get("shortest_edge")
        return int(size.get("height") or shortest), int(size.get("width") or shortest)

    resized = sides(processor.size if wanted("resize") else processor.crop_size)
    height, width = sides(processor.crop_size) if wanted("center_crop") else resized
    share = height / (resized[0] + 1e-6)  # timm floors the size that it derives
    if getattr(processor, "crop_pct", None) and height < 384:  # ConvNeXt's rule, and ResNet's
        share = processor.crop_pct
    # timm's transforms divide by 255, whatever the model expects.
    unit = 255 * (processor.rescale_factor if wanted("rescale") else 1)
    given = (processor.image_mean, processor.image_std) if wanted("normalize") else (0, 1)
    mean, std = (
        np.round(np.divide(each if np.ndim(each) else [each] * 3, unit), 9).tolist()
        for each in given
    )
    keeps_shape = processor.size.get("shortest_edge") and not (
        getattr(processor, "crop_pct", None) and height >= 384
    )
    interpolation = _INTERPOLATIONS[int(processor.resample)]
    mode = "center" if keeps_shape else "squash"
    return Preprocessing((len(mean), height, width), interpolation, mean, std, share, mode)


def image_facts(name: str) -> Facts:
    """What its image processor does, in timm's terms."""
    try:
        with _opening(f"the image processor of {name}") as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            return {"preprocessing": asdict(_preprocessing(processor))}
    except ValueError as error:
        say(f"Warning: {error}")
        return {}
