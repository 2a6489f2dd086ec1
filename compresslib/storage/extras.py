"""Imports a package that one of the distribution's extras installs."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str = "vision") -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}: in compresslib's folder, run pip install '.[{extra}]'"
        ) from error
