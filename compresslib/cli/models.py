"""The forms that name a model on the command line."""

import json
import pickle
import pkgutil
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from ..storage.architectures import Facts, configured, fingerprint
from ..storage.extras import require
from .images import Preprocessing
from .pretrained import image_facts, main_input, open_pretrained

_FACTORY = re.compile(r"[\w.]+:[\w.]+")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FORMS = "a timm or transformers model's id or folder, torchvision/NAME, or package.module:factory"


@dataclass
class Source:
    model: nn.Module
    facts: Facts  # for the file
    location: str | None = None  # a transformers model's id or folder


def _from_config(name: str, place: str, config: Path, pretrained: bool) -> Source:
    """`place` is timm's word for where `name` is."""
    try:
        settings = dict(json.loads(config.read_text("utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{config} is not a JSON object: {error}") from None
    if "architecture" in settings:
        model = require("timm").create_model(f"{place}:{name}", pretrained=pretrained)
        return Source(model, configured(model))
    if "model_type" not in settings:
        raise ValueError(f"{name} is not a timm or transformers model")
    model = open_pretrained(name)
    return Source(model, image_facts(name) if main_input(model) == "pixel_values" else {}, name)


def _from_hub(name: str, pretrained: bool) -> Source:
    try:
        config = require("huggingface_hub", "vision,transformers").hf_hub_download(
            name, "config.json"
        )
    except OSError as error:
        raise OSError(f"cannot fetch {name} from Hugging Face: {error}") from None
    return _from_config(name, "hf-hub", Path(config), pretrained)


def _torchvision(name: str, weights: dict[str, Any] | None) -> Source:
    models = require("torchvision.models")
    if name not in models.list_models(models):
        raise ValueError(f"torchvision has no image classifier named {name!r}")
    default = models.get_model_weights(name).DEFAULT
    classes = 1000
    if weights:  # the last tensor is the classifier's, which fine-tuning may have resized
        last = list(models.get_model(name).state_dict())[-1]
        classes = next(
            (len(t) for key, t in weights.items() if key.removeprefix("module.") == last), classes
        )
    model = models.get_model(
        name, weights=default if weights is None else None, num_classes=classes
    )
    recipe = default.transforms()
    crop = recipe.crop_size[0]
    preprocessing = Preprocessing(
        (3, crop, crop),
        recipe.interpolation.value,
        recipe.mean,
        recipe.std,
        crop / (recipe.resize_size[0] + 1e-6),  # timm floors the size that it derives
    )
    return Source(model, preprocessing.facts())


def _from_factory(name: str) -> Source:
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` would
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {name}: {error}") from None
    try:
        model = factory()
    except TypeError as error:
        raise ValueError(f"cannot call {name} without arguments: {error}") from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module")
    return Source(model, configured(model))


def _read_weights(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        state = torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError):
        state = None
    for key in "state_dict", "model_state_dict", "model":  # a training checkpoint
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if not (isinstance(state, dict) and state and all(map(torch.is_tensor, state.values()))):
        raise ValueError(
            f"{path} is not a state dict of plain tensors, in safetensors or torch.save form"
        )
    return state


def _load_weights(model: nn.Module, state: dict[str, Any], path: Path) -> None:
    if state.keys() != model.state_dict().keys():  # saved from DistributedDataParallel, perhaps
        nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit the model: {error}") from None


def is_published(name: str) -> bool:
    """Whether it names public weights, which can be fetched without running other code."""
    return bool(_HUB_ID.fullmatch(name))


def open_published(name: str, state: dict[str, Any] | None = None) -> Source:
    if name.startswith("torchvision/"):
        return _torchvision(name.removeprefix("torchvision/"), state)
    return _from_hub(name, state is None)


def open_model(name: str, weights: Path | None) -> Source:
    state = _read_weights(weights) if weights else None
    if Path(name).is_dir():
        source = _from_config(name, "local-dir", Path(name, "config.json"), state is None)
    elif _FACTORY.fullmatch(name):
        source = _from_factory(name)
    elif is_published(name) and not Path(name).exists():
        source = open_published(name, state)
        if state is None:
            source.facts["origin"] = name
    else:
        raise ValueError(f"{name!r} is not {FORMS}")
    if weights and state:
        _load_weights(source.model, state, weights)
    source.model.eval()
    return source


def open_dense(facts: Facts, name: str | None, weights: Path | None) -> Source | None:
    """The model that the options name, or else the public one that a file's facts name."""
    if name:
        return open_model(name, weights)
    if weights:
        raise ValueError("--weights needs --model")
    return open_published(facts["origin"]) if is_published(facts.get("origin", "")) else None


def unnamed_dense(file: Path) -> ValueError:
    return ValueError(
        f"{file} does not name its dense model; pass --model, and --weights if it needs them"
    )


def check_made_from(file: Path, facts: Facts, source: Source) -> None:
    if facts.get("dense", actual := fingerprint(source.model)) != actual:
        raise ValueError(f"{file} was made from other dense weights; check --model and --weights")
