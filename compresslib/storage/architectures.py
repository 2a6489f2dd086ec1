"""Models that a file can name. The name is looked up in a registry, and never imported."""

import sys
import zlib
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from . import schema, torchvision_models, transformers_models
from .extras import require
from .likeness import is_alike, is_patched
from .rations import rationed_values

Facts = dict[str, Any]  # what a file says about its model as a whole
_FACTS = {
    **dict.fromkeys(("samples", "offered"), int),
    **dict.fromkeys(("dense", "origin"), str),
    **dict.fromkeys(("architecture", "preprocessing"), dict),
    "labels": list,
}
_PREPROCESSING = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")


def check_facts(facts: Facts) -> None:
    """For those read from a file."""
    schema.check_known(facts, _FACTS)
    if (architecture := facts.get("architecture")) is not None:
        hints: dict[str, Any] = {"library": str, "name": str}
        if architecture.get("library") == "transformers":
            texts = dict[str, str]
            hints |= {"config": dict, "implementations": texts, "buffers": texts}
        else:
            hints["classes"] = int
        for key, hint in hints.items():
            schema.check(architecture.get(key), hint, f"the architecture's {key}")


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _PREPROCESSING if config.get(key)}


def _timm_model(facts: Facts) -> nn.Module:
    timm, name = require("timm"), facts["architecture"]["name"]
    if name not in timm.list_models():
        raise ValueError(f"this timm has no model {name!r}")
    model: nn.Module = timm.create_model(name, num_classes=int(facts["architecture"]["classes"]))
    vars(model)["pretrained_cfg"].update(_settings(facts.get("preprocessing", {})))
    return model


def build(facts: Facts, tensors: int, values: int) -> nn.Module:
    """An untrained model, for a file whose `tensors` stand for at most so many `values`."""
    architecture = facts["architecture"]
    library = architecture["library"]
    with torch.random.fork_rng(devices=[]):
        if library == "transformers":
            return transformers_models.build(architecture, tensors, values)
        # Not on the meta device: a file lacks the buffers that a constructor computes.
        with rationed_values(values):
            if library == "timm":
                return _timm_model(facts)
            if library == "torchvision":
                return torchvision_models.build(architecture)
    raise ValueError(f"there are no models from {library!r}")


def configured(model: nn.Module) -> Facts:
    """The preprocessing and class names that a timm model carries."""
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict):
        return {}
    names = config.get("label_names")
    return {"preprocessing": _settings(config)} | ({"labels": list(names)} if names else {})


def _library(model: nn.Module) -> str:
    return type(model).__module__.partition(".models.")[0]


def _architecture_of(model: Any) -> dict[str, Any] | None:
    if is_patched(model):
        return None
    if configured(model) and "timm" in sys.modules:
        name, classes = model.pretrained_cfg.get("architecture"), getattr(model, "num_classes", 0)
        architecture = {"library": "timm", "name": name, "classes": classes}
        with suppress(ValueError):
            if is_alike(model, _timm_model({"architecture": architecture})):
                return architecture
    if _library(model) == "transformers":
        return transformers_models.architecture_of(model)
    if _library(model) == "torchvision":
        return torchvision_models.architecture_of(model)
    return None


def identify(model: nn.Module) -> Facts:
    """The same, with the architecture if that builds this very model."""
    with torch.random.fork_rng(devices=[]):
        architecture = _architecture_of(model)
    return configured(model) | ({"architecture": architecture} if architecture else {})


def up_to_date(facts: Facts, model: nn.Module) -> Facts:
    """Since `compress`, its owner may have cast the model or changed its settings."""
    architecture = facts.get("architecture")
    if not architecture or architecture["library"] != _library(model):
        return facts
    if architecture["library"] == "transformers":
        architecture = transformers_models.description_of(model)
    elif "rcnn" in architecture["name"]:
        architecture = torchvision_models.with_settings_of(model, architecture)
    if architecture:
        return facts | {"architecture": architecture}
    return {key: value for key, value in facts.items() if key != "architecture"}


def fingerprint(model: nn.Module) -> str:
    """Tells one set of weights from another, by the first row of each matrix."""
    checksum = 0
    for weight in (p for p in model.parameters() if p.dim() > 1 and p.is_floating_point()):
        checksum = zlib.crc32(weight.detach()[:1].float().cpu().numpy().tobytes(), checksum)
    return f"{checksum:08x}"
