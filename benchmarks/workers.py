"""Cases measured in a process that is replaced when one fails, after idle cores have compiled what they need."""

import math
import multiprocessing
import os
import pickle
import queue
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar

import torch
import triton

import harness
from harness import FAILED, OUT_OF_TIME, Report, Row

Job = Callable[[], object]
Listing = Callable[[], Sequence[Job]]  # lists jobs, which can take seconds itself

MOST_WORKERS = 16  # each holds half a gigabyte of the GPU
MOST_LEAKED_BYTES = 2**30  # of the GPU, which the next case would lack
AHEAD_SHARE = 0.4  # of the time that is left
CASE_SECONDS = 200  # so that a case that hangs leaves time for the next


class Case(Protocol):
    """It is pickled, and known by its `str`."""

    @property
    def needs(self) -> Sequence[str]:
        """Modules without which it is left out."""

    def ahead(self) -> Sequence[Listing]:
        """Work that only fills caches on disk."""

    def measure(self) -> list[Row]: ...


C = TypeVar("C", bound=Case)


class NoResult(Exception):
    """Says why."""


class Worker:
    """A CUDA error spoils all later work in its process, and a kernel that hangs ends only with it."""

    def __init__(self) -> None:
        self._process: Any = None

    def start(self) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(far_end,))
            self._process.start()
            far_end.close()

    def run(self, job: Job, seconds: float = math.inf) -> Any:
        if seconds <= 0:
            raise NoResult(OUT_OF_TIME)
        self.start()
        try:
            self._pipe.send_bytes(pickle.dumps(job))
            answered = self._pipe.poll(None if seconds == math.inf else seconds)
            result, reusable = pickle.loads(self._pipe.recv_bytes()) if answered else (NoResult(OUT_OF_TIME), False)
        except (EOFError, ConnectionError):
            self._process.join()
            result, reusable = NoResult(f"{FAILED} (its process ended with status {self._process.exitcode})"), False
        if not reusable:
            self.close()
        if isinstance(result, NoResult):
            raise result
        return result

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(0.1)  # if it is idle, enough to release its semaphores
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe: Connection) -> None:
    # Left unset, Inductor points it at a folder of its own, where our kernels would be compiled all over again.
    os.environ["TRITON_CACHE_DIR"] = triton.knobs.cache.dir
    with suppress(EOFError, KeyboardInterrupt):
        while job := pipe.recv_bytes():
            try:
                result = pickle.loads(job)()
                harness.release_memory()
                reusable = not harness.ON_GPU or torch.cuda.memory_allocated() < MOST_LEAKED_BYTES
            except Exception as error:
                traceback.print_exc()
                cause = " ".join(f"{type(error).__name__}: {error}".split())
                result, reusable = NoResult(f"{FAILED} ({cause:.200})"), False
            pipe.send_bytes(pickle.dumps((result, reusable)))


def run_ahead(listings: Sequence[Listing], workers: Sequence[Worker], seconds: float) -> int:
    """Run the listed jobs side by side, the first listing's first, and count those done. A case does the rest."""
    deadline = time.monotonic() + seconds
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        worker.start()
        idle.put(worker)

    def attempt(job: Job) -> list[Any]:
        worker = idle.get()
        try:
            return [worker.run(job, deadline - time.monotonic())]
        except NoResult:
            return []
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        listed = threads.map(attempt, listings)
        results = threads.map(attempt, (job for found in listed for jobs in found for job in jobs))
        return sum(map(len, results))


def measure_all(report: Report, groups: Sequence[Sequence[C]], slow: bool) -> Iterator[tuple[C, list[Row]]]:
    """Each case that gave rows, with them; the report notes the others. A group is compiled ahead together."""
    report.expect(case for group in groups for case in group)
    with closing(Worker()) as worker:
        for group in groups:
            cases = [case for case in group if _has_what_it_needs(case, report)]
            _prepare([listing for case in cases for listing in case.ahead()], worker, AHEAD_SHARE * report.seconds_left)
            for case in cases:
                began, limit = time.monotonic(), math.inf if slow else CASE_SECONDS
                try:
                    rows = worker.run(case.measure, min(limit, report.seconds_left))
                except NoResult as why:
                    report.left_out[str(case)] = str(why)
                else:
                    del report.left_out[str(case)]
                    yield case, rows
                report.save()
                print(f"{case}: {report.left_out.get(str(case), 'done')}, {time.monotonic() - began:.0f} s", flush=True)


def _has_what_it_needs(case: Case, report: Report) -> bool:
    if missing := [module for module in case.needs if not harness.installed(module)]:
        report.left_out[str(case)] = f"needs {', '.join(missing)}"
    return not missing


def _prepare(listings: Sequence[Listing], worker: Worker, seconds: float) -> None:
    """Nothing is timed meanwhile, and the helpers have ended before anything is."""
    if listings and seconds > 0:
        began = time.monotonic()
        count = min(MOST_WORKERS, len(os.sched_getaffinity(0))) if harness.ON_GPU else 0
        worker.start()
        with ExitStack() as stack:
            # On a GPU the worker itself takes no job: cuDNN would keep the algorithms that it had picked there untimed.
            helpers = [stack.enter_context(closing(Worker())) for _ in range(count)] or [worker]
            done = run_ahead(listings, helpers, seconds)
        print(f"Ahead: {done} jobs on {len(helpers)} cores, {time.monotonic() - began:.0f} s", flush=True)
