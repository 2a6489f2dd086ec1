"""Results that print as tables."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from io import StringIO
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)
) -> Table:
    """Columns are aligned right, but for those in `left`. Cells are text, never markup."""
    columns = (
        Column(header, justify="left" if place in left else "right", overflow="fold")
        for place, header in enumerate(headers)
    )
    result = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        result.add_row(*map(Text, row))
    return result


@dataclass(repr=False)
class Printable:
    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def __repr__(self) -> str:
        text = StringIO()
        Console(file=text, width=200, force_terminal=False, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
