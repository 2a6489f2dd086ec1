"""Models that a file can name. The name is looked up in a registry, and never imported."""

import sys
import zlib
from importlib import import_module
from typing import Any

import torch
from torch import nn

from . import schema

Facts = dict[str, Any]  # what a file says about its model as a whole
_FACTS = {
    **dict.fromkeys(("samples", "offered"), int),
    **dict.fromkeys(("dense", "origin"), str),
    **dict.fromkeys(("architecture", "preprocessing"), dict),
    "labels": list,
}
_ARCHITECTURE = {"library": str, "name": str, "classes": int}
_PREPROCESSING = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")


def check_facts(facts: Facts) -> None:
    """For those read from a file."""
    schema.check_known(facts, _FACTS)
    if "architecture" in facts:
        for key, hint in _ARCHITECTURE.items():
            schema.check(facts["architecture"].get(key), hint, f"the architecture's {key}")


def require(module: str, extra: str = "vision") -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}: in compresslib's folder, run pip install '.[{extra}]'"
        ) from error


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _PREPROCESSING if config.get(key)}


def build(facts: Facts) -> nn.Module:
    """An untrained model."""
    architecture = facts["architecture"]
    library, name = architecture["library"], str(architecture["name"])
    if library not in ("timm", "torchvision"):
        raise ValueError(f"cannot build a model from {library!r}; pass the model to load into")
    package = require(library)
    if name not in (package if library == "timm" else package.models).list_models():
        raise ValueError(f"this {library} has no model {name!r}; pass the model to load into")
    classes = int(architecture["classes"])
    # Not on the meta device: a file lacks the buffers that a constructor computes.
    with torch.random.fork_rng(devices=[]):
        if library == "timm":
            model: nn.Module = package.create_model(name, num_classes=classes)
            vars(model)["pretrained_cfg"].update(_settings(facts.get("preprocessing", {})))
            return model
        if name not in package.models.list_models(package.models):
            raise ValueError(f"{name!r} is not an image classifier; pass the model to load into")
        model = package.models.get_model(name, num_classes=classes)
        return model


def _outline(model: nn.Module) -> list[Any]:
    """Each module's type and plain settings."""
    plain = (bool, int, float, str, tuple)
    return [
        (
            name,
            type(module),
            {
                key: value
                for key, value in vars(module).items()
                if isinstance(value, plain) and key != "training"
            },
        )
        for name, module in model.named_modules()
    ]


def rebuilds(architecture: dict[str, Any], model: nn.Module) -> bool:
    """Whether `build` gives this very model; its owner may have changed it since."""
    try:
        return _outline(build({"architecture": architecture})) == _outline(model)
    except ValueError:
        return False


def configured(model: nn.Module) -> Facts:
    """The preprocessing and class names that a timm model carries."""
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict):
        return {}
    names = config.get("label_names")
    return {"preprocessing": _settings(config)} | ({"labels": list(names)} if names else {})


def identify(model: nn.Module) -> Facts:
    """The same, with the architecture if its name builds this very model."""
    facts = configured(model)
    if facts and "timm" in sys.modules:
        name, classes = (
            getattr(model, "pretrained_cfg", {}).get("architecture"),
            getattr(model, "num_classes", 0),
        )
        if rebuilds(architecture := {"library": "timm", "name": name, "classes": classes}, model):
            facts["architecture"] = architecture
    return facts


def fingerprint(model: nn.Module) -> str:
    """Tells one set of weights from another, by the first row of each matrix."""
    checksum = 0
    for weight in (p for p in model.parameters() if p.dim() > 1 and p.is_floating_point()):
        checksum = zlib.crc32(weight.detach()[:1].float().cpu().numpy().tobytes(), checksum)
    return f"{checksum:08x}"
