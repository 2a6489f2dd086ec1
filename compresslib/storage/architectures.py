"""Models that a file can name. The name is looked up in a registry, and never imported."""

import sys
from importlib import import_module
from typing import Any

import torch
from torch import nn

Architecture = dict[str, Any]


def require(module: str, extra: str = "vision") -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}: in compresslib's folder, run pip install '.[{extra}]'"
        ) from error


def build(architecture: Architecture) -> nn.Module:
    """An untrained model."""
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


def rebuilds(architecture: Architecture, model: nn.Module) -> bool:
    """Whether `build` gives this very model; its owner may have changed it since."""
    try:
        return _outline(build(architecture)) == _outline(model)
    except ValueError:
        return False


def identify(model: nn.Module) -> Architecture | None:
    """The architecture of a timm model, which knows its own name."""
    config = getattr(model, "pretrained_cfg", None)
    if "timm" not in sys.modules or not isinstance(config, dict):
        return None
    classes = getattr(model, "num_classes", 0)
    architecture = {"library": "timm", "name": config.get("architecture"), "classes": classes}
    return architecture if rebuilds(architecture, model) else None
