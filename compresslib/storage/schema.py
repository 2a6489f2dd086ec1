"""Checks that values read from JSON have the types that their annotations give."""

import functools
import types
from collections.abc import Mapping
from typing import Any, get_args, get_origin, get_type_hints

_LARGEST_INTEGER = 1 << 62
_hints = functools.cache(get_type_hints)


def _conforms(value: Any, hint: Any) -> bool:
    if hint is int:
        return type(value) is int and 0 <= value <= _LARGEST_INTEGER
    if hint is Any or type(value) is hint:
        return True
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is types.UnionType:
        return any(_conforms(value, option) for option in arguments)
    if type(value) is not origin:
        return False
    items = value.values() if origin is dict else value
    return all(_conforms(item, arguments[-1]) for item in items)


def check(value: Any, hint: Any, name: str) -> None:
    """No integer in a manifest is negative, so `int` excludes those."""
    if not _conforms(value, hint):
        raise ValueError(f"{name} cannot be {value!r:.80}")


def check_known(fields: Mapping[str, Any], hints: Mapping[str, Any]) -> None:
    for name in fields.keys() & hints.keys():
        check(fields[name], hints[name], name)


def build[T](kind: type[T], fields: Mapping[str, Any]) -> T:
    """A dataclass from its fields. One that is missing or unknown raises TypeError."""
    check_known(fields, _hints(kind))  # type: ignore[arg-type]
    return kind(**fields)
