"""Gathers the commands, and turns bad input into a message."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..pipeline.report import report_of
from ..storage import container
from .compress import compress
from .display import say, show
from .doctor import doctor
from .evaluate import evaluate
from .options import AsJson


def inspect(
    file: Annotated[Path, typer.Argument(help="A compressed model.")], as_json: AsJson = False
) -> None:
    """Show each layer's method, bytes and error. Needs no model code."""
    show(report_of(container.read(file)[0], file.stat().st_size), as_json=as_json)


app = typer.Typer(
    help="Make trained networks 10 to 40 times smaller.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in compress, evaluate, inspect, doctor:
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="compresslib")
    except (ValueError, OSError, ModuleNotFoundError) as error:
        say(f"Error: {error}")
        sys.exit(2)
