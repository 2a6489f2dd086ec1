"""Gathers the commands, and turns bad input into a message."""

import sys

import typer

from ..train.progress import say
from .compress import compress
from .distill import distill
from .doctor import doctor
from .evaluate import evaluate
from .export import export
from .inspect import inspect

app = typer.Typer(
    help="Make trained networks 10 to 40 times smaller.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in compress, distill, evaluate, inspect, export, doctor:
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="compresslib")
    except (ValueError, FloatingPointError, OSError, ModuleNotFoundError) as error:
        say(f"Error: {error}")
        sys.exit(2)
