"""torchvision's classifiers and R-CNNs, by the names in its registry."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from . import schema
from .extras import require
from .likeness import is_alike

# What users of an R-CNN choose, and its published weights set, without changing a tensor.
_SETTINGS = {
    **dict.fromkeys(("eps", "score_thresh", "nms_thresh"), float | int),
    **dict.fromkeys(("max_size", "detections_per_img"), int),
    **dict.fromkeys(("_pre_nms_top_n", "_post_nms_top_n"), dict[str, int]),
    "min_size": list[int],
    "transform_input": bool,
}


def _names() -> list[str]:
    models = require("torchvision.models")
    return [*models.list_models(models), *models.list_models(models.detection, "*rcnn*")]


def _freeze_norms(backbone: nn.Module) -> None:
    """As torchvision does when a detector is given trained weights."""
    for parent in list(backbone.modules()):
        for name, norm in parent.named_children():
            if isinstance(norm, nn.BatchNorm2d):
                setattr(
                    parent, name, require("torchvision.ops").FrozenBatchNorm2d(norm.num_features)
                )


def _settings_of(model: nn.Module) -> dict[str, Any]:
    return {
        f"{name}.{key}": list(value) if isinstance(value, tuple) else value
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if key in _SETTINGS
    }


def _apply(settings: Any, model: nn.Module) -> None:
    schema.check(settings, dict, "the architecture's settings")
    if unknown := settings.keys() - _settings_of(model):
        raise ValueError(f"{min(unknown)!r} is not a setting")
    for name, value in settings.items():
        module, _, key = name.rpartition(".")
        schema.check(value, _SETTINGS[key], name)
        setattr(model.get_submodule(module), key, tuple(value) if key == "min_size" else value)


def build(architecture: dict[str, Any]) -> nn.Module:
    name = architecture["name"]
    if name not in _names():
        raise ValueError(f"this torchvision has no classifier or R-CNN named {name!r}")
    options: dict[str, Any] = {"weights_backbone": None} if "rcnn" in name else {}
    if name in ("googlenet", "inception_v3"):  # whose own is slow, and warns that it will change
        options["init_weights"] = False
    model: nn.Module = require("torchvision.models").get_model(
        name, num_classes=architecture["classes"], **options
    )
    if architecture.get("frozen"):
        _freeze_norms(model)
    _apply(architecture.get("settings", {}), model)
    return model


def _sketch(architecture: dict[str, Any]) -> nn.Module:
    with suppress(RuntimeError), torch.device("meta"):
        return build(architecture)
    return build(architecture)  # RegNet computes its widths in tensors


def with_settings_of(model: nn.Module, architecture: dict[str, Any]) -> dict[str, Any] | None:
    """With those that differ from the builder's, if a file can hold them."""
    plain = {key: value for key, value in architecture.items() if key != "settings"}
    with suppress(ValueError):
        usual, own = _settings_of(sketch := _sketch(plain)), _settings_of(model)
        if own.keys() == usual.keys():
            _apply(changed := {k: v for k, v in own.items() if v != usual[k]}, sketch)
            return plain | ({"settings": changed} if changed else {})
    return None


def architecture_of(model: Any) -> dict[str, Any] | None:
    """A model does not know its name, so each builder beside its class is tried."""
    models, family = require("torchvision.models"), type(model).__module__
    names = [n for n in _names() if models.get_model_builder(n).__module__ == family]
    found: dict[str, Any] = {"library": "torchvision"}
    with suppress(AttributeError, ValueError, TypeError), warnings.catch_warnings(action="ignore"):
        head = model.roi_heads.box_predictor.cls_score if "rcnn" in family else model
        found["classes"] = len([*head.state_dict().values()][-1])
        if require("torchvision.ops").FrozenBatchNorm2d in map(type, model.modules()):
            found["frozen"] = True
        for name in sorted(names, key=lambda name: _distance(name, model)):
            named = with_settings_of(model, found | {"name": name})
            if named and is_alike(model, _sketch(named)):
                return named
    return None


def _distance(name: str, model: nn.Module) -> int:
    """From the builder's published count of parameters, so that the likeliest is tried first."""
    published = require("torchvision.models").get_model_weights(name)
    counts = [weights.meta["num_params"] for weights in published] or [0]
    return int(abs(counts[0] - sum(p.numel() for p in model.parameters())))
