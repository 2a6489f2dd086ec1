"""Shows how far a job has come, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

type Callback = Callable[[str, float], None]
RESUMING = "Resuming"
_BAR_SECONDS, _LOG_SECONDS = 0.2, 15  # between updates


def say(message: str) -> None:
    Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True).print(message)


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
    start = shown = time.monotonic()
    skipped, interval = 0.0, _BAR_SECONDS if console.is_terminal else _LOG_SECONDS
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task("Starting", total=1)

        def update(stage: str, done: float) -> None:
            nonlocal start, shown, skipped
            now = time.monotonic()
            if stage == RESUMING:  # that part took no time here, so it says nothing of the pace
                start, skipped = now, done
            if now - shown < interval:
                return
            shown = now
            if done - skipped > 0.02 or (done > skipped and now - start > _LOG_SECONDS):
                left = (now - start) * (1 - done) / (done - skipped)
                stage = f"{timedelta(seconds=round(left))} left  {stage}"
            bar.update(task, description=stage, completed=done)
            if not console.is_terminal:
                say(f"{done:4.0%}  {stage}")

        yield update


def reporting(
    progress: Callback | bool | None, leads: bool
) -> AbstractContextManager[Callback | None]:
    """A `progress` argument as a callback. Of several processes, only the leader draws a bar."""
    if progress is True and leads:
        return progress_bar()
    return nullcontext(progress if callable(progress) else None)
