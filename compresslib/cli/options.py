"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import torch
import typer

Weights = Annotated[Path | None, typer.Option(help="A state dict for the dense model.")]
MaxDrop = Annotated[
    float | None,
    typer.Option(min=0, help="Exit with status 1 if top-1 falls by more points than this."),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. The default is a GPU, if any.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


def device_named(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {name!r}: {error}") from None
