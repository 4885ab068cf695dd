"""A progress bar on a terminal, and a few lines in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 15


def bar_on(console: Console) -> Progress:
    """Not yet started. Each task shows its description, its count and the time left."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=not console.stderr,  # results printed under a bar on stderr must stay on stdout
        refresh_per_second=4,
        speed_estimate_period=600,
    )


@contextmanager
def progress_bar(label: str | None) -> Iterator[Callable[[float, int], None]]:
    """Gives `update(done, total)`. With no label it shows nothing."""
    console, last_line = Console(stderr=True), time.monotonic()
    bar = bar_on(console)
    task = bar.add_task(label or "", total=None)

    def update(done: float, total: int) -> None:
        nonlocal last_line
        bar.update(task, completed=done, total=total)
        if label and not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            console.out(f"{label}: {done:.0f}/{total}", highlight=False)

    if label and console.is_terminal:
        with bar:
            yield update
    else:
        yield update
