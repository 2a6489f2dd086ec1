"""The inspect command."""

from pathlib import Path
from typing import Annotated

import typer

from ..pipeline.report import report_of
from ..storage import container
from ..train.progress import say
from .display import show
from .options import AsJson
from .plot import plot_report


def inspect(
    file: Annotated[Path, typer.Argument(help="A compressed model.")],
    as_json: AsJson = False,
    plot: Annotated[
        Path | None,
        typer.Option(help="Draw each layer's bytes and error: .png, .svg or .pdf."),
    ] = None,
) -> None:
    """Show each layer's method, bytes and error. Needs no model code."""
    report = report_of(container.read(file)[0], file.stat().st_size)
    if plot:
        plot_report(report, file.name, plot)
        say(f"Wrote {plot}")
    show(report, as_json=as_json)
