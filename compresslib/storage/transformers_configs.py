"""What a file holds of a transformers configuration, and what it may not ask for."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .extras import require

Settings = dict[str, Any]
# These choose code to import, compile or fetch, or a file to read.
_CHOOSING_CODE = {
    *("auto_map", "custom_pipelines", "quantization_config", "kernel_config", "fusion_config"),
    *("attn_implementation", "experts_implementation", "compile_config", "cache_config"),
    *("model_args", "backbone_kwargs"),
}
_IDLE_IF_PUBLISHED = {"auto_map", "custom_pipelines", "backbone_kwargs"}
_BUILT_IN: tuple[Any, ...] = None, {}, "eager", "sdpa"
_FETCHING_KERNELS = "mra", "rwkv", "sam3_video", "yoso"
_LABELS = "id2label", "label2id"
# Text that transformers reads from any configuration, whether or not its class declares it.
_UNDECLARED = "model_type", "layer_types", "rope_parameters", "language", "task"
# Configurations make Python lists of these lengths, which the meta device does not prevent.
_COUNTS = re.compile("layer|label|depth|block|stage|repeat|types")
_LARGEST_COUNT = 1 << 16


def _leaves(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value
    nested = isinstance(value, dict | list | tuple)
    return [leaf for item in items for leaf in _leaves(item)] if nested else [value]


def parts_of(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A configuration and those inside it."""
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, require("transformers", "transformers").PreTrainedConfig):
            yield from parts_of(value, f"{path}.{key}")


def _is_public(config: Any, key: str, value: Any) -> bool:
    """Paths are not, nor is text that the owner has added."""
    if key in (*_LABELS, "stop_strings"):  # which may look like paths, as "</answer>" does
        return True
    if re.search(r"/|\\\\", json.dumps(value, default=str)):  # in a mapping's keys too
        return False
    if not any(isinstance(leaf, str) for leaf in _leaves(value)):
        return True
    is_dataclass = hasattr(config, "__dataclass_fields__")
    declared = config.__dataclass_fields__ if is_dataclass else vars(type(config)())
    return key in declared or key in _UNDECLARED or hasattr(type(config), key)


def _kept(config: Any, settings: Settings) -> Settings:
    inner = {id(part) for _, part in parts_of(config)}
    kept: Settings = {}
    for key, value in settings.items():
        if id(part := vars(config).get(key)) in inner:
            kept[key] = _kept(part, value)
        elif key not in ("auto_map", "transformers_version") and _is_public(config, key, value):
            kept[key] = value
    # It would double the room that a thousand names take.
    if kept.get("id2label") and kept.get("label2id") == _inverse(kept["id2label"]):
        kept["label2id"] = None
    return {key: value for key, value in kept.items() if not key.startswith("_")}


def _inverse(names: dict[Any, str]) -> dict[str, int]:
    return {name: int(index) for index, name in names.items()}


def settings_of(config: Any) -> Settings:
    """Of a model's or a generation configuration, as JSON gives them back."""
    settings: Settings = json.loads(json.dumps(_kept(config, config.to_dict())))
    return settings


def config_from(kind: Any, settings: Settings) -> Any:
    check_settings(settings)
    config = kind.from_dict(json.loads(json.dumps(settings)))  # it changes what it is given
    for _, part in parts_of(config):
        if getattr(part, "id2label", None) and not part.label2id:
            part.label2id = _inverse(part.id2label)
    return config


def _check_timm_name(name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[\w.]+", name)):
        raise ValueError(f"{name!r} is not the name of a timm model")
    if not require("timm").is_model(name):
        raise ValueError(f"this timm has no model {name!r}")


def check_settings(settings: Any, owner: str = "") -> None:
    """Refuses what would run other code, reach the network or take memory without limit."""
    if isinstance(settings, list):
        for item in settings:
            check_settings(item)
    if not isinstance(settings, dict):
        return
    for key, value in settings.items():
        if key in _LABELS or value is None or value == {}:
            continue
        if (
            key in _CHOOSING_CODE
            or key.startswith("_")
            or (key == "model_type" and value in _FETCHING_KERNELS)
            or (key == "cache_implementation" and value in ("quantized", "paged"))
        ):
            raise ValueError(f"its {key} would choose other code to run")
        if key in ("backbone", "architecture"):
            _check_timm_name(value)
        # Anywhere else, transformers would first look for the name on Hugging Face.
        in_place = (owner, settings.get("model_type")) == ("backbone_config", "timm_backbone")
        if key == "backbone" and not in_place:
            raise ValueError("its backbone would be fetched")
        counts = (leaf for leaf in _leaves(value) if isinstance(leaf, int | float))
        if _COUNTS.search(key) and max(counts, default=0) > _LARGEST_COUNT:
            raise ValueError(f"its {key} is beyond the limit of {_LARGEST_COUNT}")
        check_settings(value, key)


def check_published(settings: Any) -> None:
    """For a repository's config.json, which a file may name as its origin."""
    nested = settings.items() if isinstance(settings, dict) else ()
    for key, value in nested:
        subject = key.strip("_").removesuffix("_internal")
        if subject in _CHOOSING_CODE - _IDLE_IF_PUBLISHED and value not in _BUILT_IN:
            raise ValueError(f"its {key} would choose other code to run")
        if key not in _LABELS:
            check_published(value)
