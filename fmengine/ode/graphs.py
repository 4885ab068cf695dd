"""Runs a stepper's work eagerly until it is known to be safe to capture, and from then on as CUDA graphs."""

import functools
import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from fmengine.errors import FmengineError
from fmengine.ode.audit import Audit
from fmengine.ode.introspection import fingerprint

Work = Callable[[], None]  # reads and writes static buffers, and leaves nothing else behind


class Recorder(Protocol):
    def warm_up(self, work: Work) -> None:
        """Run the work, so that what it sets up on first use is not set up during capture."""

    def capture(self, work: Work) -> Work:
        """Record the work without running it, and return its replay."""

    def crowded(self) -> bool:
        """Whether an eager run might not fit in memory beside the graphs."""


class CudaRecorder:
    """All graphs share one memory pool. Any order of replay is safe, since none keeps a result in it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _capture_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> None:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                work()
        finally:
            current.wait_stream(self._stream)

    def capture(self, work: Work) -> Work:
        # Destroying any graph frees its stream's cuBLAS workspace, though other graphs still use it (PyTorch #193402).
        # Freed now, it is allocated again during the capture, in our pool, which lasts as long as our graphs.
        self._record_and_discard()
        try:
            return self._record(work, self._pool).replay
        except Exception:
            self._record_and_discard()  # the random generator leaves capture mode only when a capture succeeds
            raise

    def crowded(self) -> bool:
        free, _ = torch.cuda.mem_get_info(self._device)
        return free < torch.cuda.memory_reserved(self._device)

    def _record_and_discard(self) -> None:
        self._record(lambda: torch.zeros(1, device=self._device), None).reset()

    def _record(self, work: Callable[[], object], pool: "torch.cuda._POOL_HANDLE | None") -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph restores the current stream only on success, and waits only for the current device.
        # "thread_local" lets a data loader's threads go on using the GPU meanwhile.
        with (
            _collector_paused(),
            torch.cuda.device(self._device),
            torch.cuda.stream(torch.cuda.current_stream(self._device)),
            torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            work()
        return graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold a graph or a DALI pipeline, whose destructor makes CUDA calls that would void a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process: cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class Graphs:
    """The captured graphs of one field on one set of buffers.

    Warm-ups and the audit are real steps of the solve, so no evaluation is thrown away.
    """

    def __init__(self, field: object, device: torch.device, wanted: bool | None, obstacle: str | None = None) -> None:
        self._field = field
        self._device = device
        self._wanted = wanted
        self._obstacle = "graphs=False" if wanted is False else obstacle
        self._state: object = None
        self.captures = 0
        self.replays = 0
        self._reset()

    def _drop_graphs(self) -> None:
        self._graphs: dict[Hashable, Work] = {}
        self._recorder = recorder_for(self._device)  # a new pool: torch cannot reuse one whose graphs are all gone

    def _reset(self) -> None:
        self._drop_graphs()
        self._warm: set[Hashable] = set()
        self._audited = False
        self.eager_reason: str | None = None
        if self._obstacle or self._recorder is None:
            self._give_up(self._obstacle or f"the samples are on {self._device}")

    def forget_if_stale(self) -> None:
        """A graph holds addresses and Python values as they were at capture. Call this when they may have changed."""
        if self._recorder is not None and self._audited and self._snapshot() != self._state:
            self._reset()

    def _snapshot(self) -> object:
        autocast = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        precision = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        return fingerprint(self._field), autocast, precision

    def run(self, key: Hashable, work: Work) -> None:
        """`key` must tell apart all work that differs in its buffers or shapes."""
        if self._recorder is None:
            work()
        elif key in self._graphs:
            self._graphs[key]()
            self.replays += 1
        elif self._audited and key in self._warm:
            self._capture(self._recorder, key, work)
            self.run(key, work)
        else:
            self._warm_up(self._recorder, key, work)

    def _warm_up(self, recorder: Recorder, key: Hashable, work: Work) -> None:
        if self._graphs and recorder.crowded():
            self._drop_graphs()  # eager work cannot borrow their pool. Those still needed will be captured again
        # The very first run may compile or fill a cache, which an audit would hold against the field.
        audit = self._warm and not self._audited
        recorder.warm_up(functools.partial(self._audit, work) if audit else work)
        self._warm.add(key)

    def _audit(self, work: Work) -> None:
        self._state = self._snapshot()
        with Audit(self._device) as audit:
            work()
        self._audited = True
        if audit.obstacle:
            self._give_up(audit.obstacle)
        elif self._snapshot() != self._state:
            self._give_up("calling the field changes its variables, which a replay would not do")

    def _capture(self, recorder: Recorder, key: Hashable, work: Work) -> None:
        try:
            self._graphs[key] = recorder.capture(work)
            self.captures += 1
        except Exception as error:  # a fault of the field's own will come again when the work runs eagerly
            self._give_up(f"capture failed: {error}")

    def _give_up(self, reason: str) -> None:
        if self._wanted:
            self._audited = False
            raise FmengineError(f"graphs=True, but no CUDA graph can be used: {reason}. Leave it out to run eagerly.")
        self._recorder, self._graphs, self.eager_reason = None, {}, reason
