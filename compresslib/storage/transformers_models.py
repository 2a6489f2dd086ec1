"""transformers' models, by a class that it exports and a configuration."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .extras import require
from .likeness import is_alike
from .rations import rationed_tensors
from .transformers_configs import config_from, parts_of, settings_of

# Any other may be a kernel on Hugging Face, or fall back on one.
_IMPLEMENTATIONS = {
    "attn": (None, "eager", "sdpa", "flex_attention"),
    "experts": (None, "auto", "eager", "grouped_mm", "batched_mm"),
}
_BUFFER_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}
_MOST_BUFFER_BYTES = 256 << 20
_offline_lock = threading.Lock()


def model_class(name: str) -> Any:
    transformers = require("transformers", "transformers")
    kind = getattr(transformers, name, None) if name[:1].isupper() else None
    if not (
        isinstance(kind, type)
        and issubclass(kind, transformers.PreTrainedModel)
        and kind.__module__.startswith("transformers.models.")
    ):
        raise ValueError(f"transformers {transformers.__version__} has no model {name!r}")
    return kind


class _TrueInThisThread:
    def __init__(self, elsewhere: bool) -> None:
        self._thread, self._elsewhere = threading.get_ident(), elsewhere

    def __bool__(self) -> bool:
        return self._elsewhere or threading.get_ident() == self._thread


@contextmanager
def _offline() -> Iterator[None]:
    """Against downloads that `check_settings` does not know of. Other threads keep theirs."""
    hub = require("huggingface_hub.constants", "transformers")
    with _offline_lock:
        before, hub.HF_HUB_OFFLINE = hub.HF_HUB_OFFLINE, _TrueInThisThread(hub.HF_HUB_OFFLINE)
        try:
            yield
        finally:
            hub.HF_HUB_OFFLINE = before


def _computed_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that a state dict, and so a file, leaves out."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name in module._non_persistent_buffers_set
    }


def _compute_buffers(model: Any, dtypes: dict[str, str]) -> None:
    """As `from_pretrained` does. The weights stay on the meta device."""
    if not (buffers := _computed_buffers(model)):
        return
    if sum(buffer.nbytes for buffer in buffers.values()) > _MOST_BUFFER_BYTES:
        raise ValueError(f"its buffers are beyond the limit of {_MOST_BUFFER_BYTES >> 20} MiB")
    for name, buffer in buffers.items():
        module, _, own = name.rpartition(".")
        dtype = _BUFFER_DTYPES[dtypes[name]] if name in dtypes else buffer.dtype
        model.get_submodule(module)._buffers[own] = torch.zeros(buffer.shape, dtype=dtype)
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    model.initialize_weights()


def _config(kind: Any, architecture: dict[str, Any]) -> Any:
    config = config_from(kind.config_class, architecture["config"])
    for path, part in parts_of(config):
        for subject, allowed in _IMPLEMENTATIONS.items():
            if (choice := architecture["implementations"].get(f"{path}.{subject}")) not in allowed:
                raise ValueError(f"the implementation {choice!r} would choose other code to run")
            setattr(part, f"_{subject}_implementation_internal", choice)
    return config


def _values_in(model: nn.Module) -> int:
    return sum(tensor.numel() for tensor in set(model.state_dict(keep_vars=True).values()))


def build(architecture: dict[str, Any], tensors: int, values: int) -> nn.Module:
    """The model with what a file holds on the meta device, and the rest computed."""
    kind = model_class(architecture["name"])
    with _checked():
        config = _config(kind, architecture)
        with torch.device("meta"), rationed_tensors(tensors):
            model: Any = kind(config)
        if _values_in(model) > values:
            raise ValueError("it has more weights than the file")
        if "generation" in architecture:
            generation = type(model.generation_config)
            model.generation_config = config_from(generation, architecture["generation"])
        _compute_buffers(model, architecture["buffers"])
    return model


@contextmanager
def _checked() -> Iterator[None]:
    """A constructor may raise anything at a configuration that it did not expect."""
    try:
        with _offline():
            yield
    except (ValueError, ModuleNotFoundError):
        raise
    except Exception as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error


def description_of(model: Any) -> dict[str, Any] | None:
    """The model's class and settings as they are now, if a file can hold them."""
    with suppress(ValueError, TypeError):
        if model_class(type(model).__name__) is not type(model):
            return None
        generation = getattr(model, "generation_config", None)
        return {
            "library": "transformers",
            "name": type(model).__name__,
            "config": settings_of(model.config),
            **({} if generation is None else {"generation": settings_of(generation)}),
            "implementations": {
                f"{path}.{subject}": choice
                for path, part in parts_of(model.config)
                for subject in _IMPLEMENTATIONS
                if (choice := getattr(part, f"_{subject}_implementation", None))
            },
            "buffers": {
                name: str(buffer.dtype).removeprefix("torch.")
                for name, buffer in _computed_buffers(model).items()
                if buffer.is_floating_point()
            },
        }
    return None


def _has_buffers_of(model: nn.Module, rebuilt: nn.Module) -> bool:
    given, built = _computed_buffers(model), _computed_buffers(rebuilt)
    loose = (value for module in rebuilt.modules() for value in vars(module).values())
    if given.keys() != built.keys() or any(isinstance(v, Tensor) and v.is_meta for v in loose):
        return False
    # A GPU may have computed them, and rounds otherwise.
    return all(
        (buffer.shape, buffer.dtype) == (built[name].shape, built[name].dtype)
        and torch.allclose(buffer.cpu(), built[name], rtol=1e-6, atol=0)
        for name, buffer in given.items()
    )


def architecture_of(model: nn.Module) -> dict[str, Any] | None:
    if architecture := description_of(model):
        with suppress(ValueError, ModuleNotFoundError):
            rebuilt = build(architecture, len(model.state_dict()), _values_in(model))
            if is_alike(model, rebuilt) and _has_buffers_of(model, rebuilt):
                return architecture
    return None
