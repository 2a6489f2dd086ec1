"""Tells whether a rebuilt model is the one that its owner has, who may have changed it."""

from inspect import isfunction
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

_MODULE_INTERNALS = vars(nn.Module()).keys()
# Where a model came from, how it is trained, and what it remembers of its last input.
_INCIDENTAL = {
    *("pretrained_cfg", "default_cfg", "_model_args", "pretrained_model_args"),
    *("name_or_path", "gradient_checkpointing"),
    *("_is_hf_initialized", "all_tied_weights_keys", "rope_deltas", "scales", "map_levels"),
}


def _plain(value: Any) -> Any:
    """What can be compared of a setting."""
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    is_helper = type(value).__module__ == "torchvision.models.detection._utils"
    return _plain(vars(value)) if is_helper else getattr(value, "__qualname__", type(value))


def _tensors(model: nn.Module) -> dict[str, Any]:
    """Each one's shape, and the first name of those that it is tied to."""
    first: dict[int, str] = {}
    return {
        name: (getattr(tensor, "shape", None), first.setdefault(id(tensor), name))
        for name, tensor in model.state_dict(keep_vars=True).items()
    }


def _types(model: nn.Module) -> list[tuple[str, type]]:
    """Each parametrized module has a class of its own."""
    return [(name, type_before_parametrizations(m)) for name, m in model.named_modules()]


def is_alike(model: nn.Module, rebuilt: nn.Module) -> bool:
    """In its modules' types, methods and settings, and in its tensors' shapes and ties."""
    if _types(model) != _types(rebuilt):
        return False
    given, built = dict(model.named_modules()), dict(rebuilt.named_modules())
    for name, module in built.items():
        added = vars(given[name]).keys() - vars(module).keys()
        if any(isfunction(getattr(type(module), key, None)) for key in added):  # replaced methods
            return False
        for key in vars(module).keys() - _MODULE_INTERNALS - _INCIDENTAL:
            if _plain(vars(given[name]).get(key)) != _plain(vars(module)[key]):
                return False
    return _tensors(model) == _tensors(rebuilt)


def is_patched(model: nn.Module) -> bool:
    """Whether it has hooks of its owner's. transformers adds some of its own."""
    for module in model.modules():
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        origins = (str(getattr(hook, "__module__", "")) for hook in hooks)
        if not all(origin.startswith(("transformers.", "torch.nn.")) for origin in origins):
            return True
    return False
