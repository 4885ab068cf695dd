"""A long job as chunks shared among the ranks, with a progress bar."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from fmengine.evaluation.progress import progress_bar
from fmengine.ranks import Ranks

T = TypeVar("T")
Report = Callable[[float], object]
"""Told how many items of the current chunk are done."""


def spread(work: Callable[[range, Report], T], count: int, chunk_size: int, label: str | None = None) -> Iterator[T]:
    """Yield `work(chunk, report)` for consecutive chunks of `range(count)`, in order, on every rank.

    The chunks are the same for any number of ranks, so the batches are, and so the results are.
    Results cross between ranks by value: keep them on the CPU.
    """
    ranks = Ranks.connected()
    with progress_bar(label if ranks.is_first else None) as update:

        def report(items: float) -> None:
            update(min(count, start + items * ranks.world_size), count)

        for start in range(0, count, chunk_size * ranks.world_size):
            report(0)
            mine = range(count)[start + ranks.rank * chunk_size :][:chunk_size]
            for results in ranks.gather([work(mine, report)] if mine else []):
                yield from results
