"""Prints results, which alone go to standard output."""

import json

from rich.console import Console

from ..pipeline.tables import Printable


def show(*results: Printable, as_json: bool) -> None:
    """Tables, or one JSON object, in which results after the first go under their own names."""
    if as_json:
        others = {type(result).__name__.lower(): result.to_dict() for result in results[1:]}
        print(json.dumps(results[0].to_dict() | others, indent=1))
        return
    console = Console()
    for result in results:
        (console.print if console.is_terminal else print)(result)
