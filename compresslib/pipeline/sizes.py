"""Numbers of bytes, as people write them."""

import math
import re

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmg", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_size(size: int | float | str, name: str = "size") -> int:
    """Bytes, from a number or from text such as "1.54MiB" (2^20) or "5 MB" (10^6)."""
    match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)\s*", str(size).lower())
    count = float(match[1]) * _UNITS.get(match[2], 0) if match else 0
    if not 1 <= count < math.inf:
        raise ValueError(
            f"{name} must be a positive number of bytes, or text such as '1.54MiB' with a unit of "
            f"B, KB, KiB, MB, MiB, GB or GiB; got {size!r}"
        )
    return int(count)


def format_size(count: int) -> str:
    for unit in "GiB", "MiB", "KiB":
        if count >= _UNITS[unit.lower()]:
            return f"{count / _UNITS[unit.lower()]:.2f} {unit}"
    return f"{count} B"
