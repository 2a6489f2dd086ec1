"""Results go to standard output; progress and messages to standard error."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from ..pipeline.progress import Callback
from ..pipeline.tables import Printable

_LOG_SECONDS = 15


def say(message: str) -> None:
    Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True).print(message)


def show(*results: Printable, as_json: bool) -> None:
    """Tables, or one JSON object, in which results after the first go under their own names."""
    if as_json:
        others = {type(result).__name__.lower(): result.to_dict() for result in results[1:]}
        print(json.dumps(results[0].to_dict() | others, indent=1))
        return
    console = Console()
    for result in results:
        (console.print if console.is_terminal else print)(result)


@contextmanager
def progress_bar() -> Iterator[Callback]:
    """A bar with the time remaining; in a log, an occasional line."""
    console = Console(stderr=True)
    columns = (
        BarColumn(20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    start = logged = time.monotonic()
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task("Starting", total=1)

        def update(stage: str, done: float) -> None:
            nonlocal logged
            now = time.monotonic()
            if done > 0.02:
                stage = (
                    f"{timedelta(seconds=round((now - start) * (1 - done) / done))} left  {stage}"
                )
            bar.update(task, description=stage, completed=done)
            if not console.is_terminal and now - logged > _LOG_SECONDS:
                logged = now
                say(f"{done:4.0%}  {stage}")

        yield update
