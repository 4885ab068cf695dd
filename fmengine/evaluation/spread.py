"""A long job as chunks shared among the ranks, with a progress bar."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fmengine.ranks import Ranks

T = TypeVar("T")


def spread(work: Callable[[range], T], count: int, chunk_size: int, label: str | None = None) -> Iterator[T]:
    """Yield `work(chunk)` for consecutive chunks of `range(count)`, in order, on every rank.

    The chunks are the same for any number of ranks, so the batches are, and so the results are.
    Results cross between ranks by value: keep them on the CPU.
    """
    ranks = Ranks.connected()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    hidden = label is None or not ranks.is_first
    with Progress(*columns, console=console, disable=hidden or not console.is_terminal, transient=True) as progress:
        task = progress.add_task(label or "", total=count)
        tenths_logged = 0
        for start in range(0, count, chunk_size * ranks.world_size):
            mine = range(count)[start + ranks.rank * chunk_size :][:chunk_size]
            for results in ranks.gather([work(mine)] if mine else []):
                yield from results
            done = min(count, start + chunk_size * ranks.world_size)
            progress.update(task, completed=done)
            # A log file cannot redraw a bar, so it gets a line for each tenth.
            if not (hidden or console.is_terminal) and done < count and 10 * done // count > tenths_logged:
                tenths_logged = 10 * done // count
                console.out(f"{label}: {done}/{count}", highlight=False)
