"""What sampling and likelihood share: cutting batches into pieces, choosing a stepper, and keeping it across calls."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.ode import samples
from fmengine.ode.adaptive import AdaptiveStepper
from fmengine.ode.dynamics import Flow, evaluations_per_call
from fmengine.ode.external import ExternalStepper
from fmengine.ode.fixed import FixedStepper
from fmengine.ode.graphs import Graphs
from fmengine.ode.options import FIXED_SOLVERS, Options
from fmengine.ode.samples import Progress, Rows, Samples, per_sample
from fmengine.ode.schedules import Schedule, build_schedule
from fmengine.ode.slots import Slots
from fmengine.ode.span import Span


class Stepper(Protocol):
    def run(self, pieces: Iterable[Rows], progress: Progress | None) -> Iterator[Rows]:
        """For each piece in turn: its parts at the end of the span, "calls", "status" and perhaps "trajectory"."""


class Driver:
    """Integrates one flow with one set of options, as often as asked."""

    def __init__(self, flow: Flow, span: Span, options: Options, schedule: Schedule | None = None) -> None:
        self._flow = flow
        self._span = span
        self.options = options
        self._evaluations_per_call: int = evaluations_per_call(flow.field)
        self._steps = options.frames - 1 if options.adaptive else options.grid_steps(self._evaluations_per_call)
        if schedule is None and options.solver in FIXED_SOLVERS:
            schedule = build_schedule(options.solver, span, self._steps, options.shift)
        self._schedule = schedule
        self._built_for: object = None
        self._latest_stream: object = None
        self.graphs: Graphs | None = None
        """Tells how many graphs were captured and replayed, or why none is. None before the first solve."""

    @property
    def _grid(self) -> np.ndarray:
        """The times of a trajectory."""
        return self._schedule.grid if self._schedule else self._span.grid(self._steps, self.options.shift)

    def _integrate(self, batches: Iterable[Samples | Tensor], progress: Progress | None) -> Iterator[Rows]:
        """One result for each batch, in order. The scope is left before each is handed over."""
        results = self._results(batches, progress)
        self._latest_stream = this_stream = object()
        while self._latest_stream is this_stream:
            with self._scope():
                result = next(results, None)
            if result is None:
                return
            yield result
        raise FmengineError("A later solve has taken over this stream's buffers. Give each stream its own object.")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        # Buffers made in inference mode could be neither differentiated nor reused outside it.
        # Autocast's cached copies of weights would be freed while a graph still reads them.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with torch.inference_mode(False), torch.no_grad(), self._flow.scope():
                if self.graphs:
                    self.graphs.forget_if_stale()
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)

    def _results(self, batches: Iterable[Samples | Tensor], progress: Progress | None) -> Iterator[Rows]:
        cuts: deque[Rows | int] = deque()  # for each batch read so far: its number of pieces, or its result if empty
        pieces = self._pieces(batches, cuts)
        first = next(pieces, None)
        gathered: list[Rows] = []
        for result in self._stepper.run(itertools.chain([first], pieces), progress) if first else ():
            while isinstance(empty := cuts[0], dict):
                cuts.popleft()
                yield empty
            gathered.append(self._finish(result))
            if len(gathered) == cuts[0]:
                cuts.popleft()
                yield samples.concatenate(gathered)
                gathered = []
        yield from (cut for cut in cuts if isinstance(cut, dict))

    def _pieces(self, batches: Iterable[Samples | Tensor], cuts: deque[Rows | int]) -> Iterator[Rows]:
        capacity, seen, expected = 0, 0, None
        for batch in batches:
            rows = self._rows(samples.as_samples(batch), seen)
            size = samples.count(rows)
            if not size:
                cuts.append(self._no_results(rows["x"]))
                continue
            expected = expected or samples.layout(rows)
            if samples.layout(rows) != expected:
                raise FmengineError(f"A stream's batches must be alike, but {samples.layout(rows)} follows {expected}.")
            capacity = capacity or self.options.batch_size or size
            cuts.append(math.ceil(size / capacity))
            for first in range(0, size, capacity):
                piece = self._flow.prepare(samples.window(rows, first, first + capacity))
                if seen == first == 0:
                    self._build(piece, capacity)
                yield piece
            seen += size

    def _rows(self, batch: Samples, seen: int) -> Rows:
        return {"x": batch.x} if batch.cond is None else {"x": batch.x, "cond": batch.cond}

    def _build(self, piece: Rows, capacity: int) -> None:
        """Make buffers for samples like these, unless those of the last call will do."""
        if self._built_for == (wanted := (samples.layout(piece), capacity)):
            return
        flow, span, options = self._flow, self._span, self.options
        ours = options.solver in (*FIXED_SOLVERS, "dopri5")
        obstacle = flow.capture_obstacle(piece) if ours else f"{options.solver} runs in torchdiffeq"
        graphs = Graphs(flow.field, piece["x"].device, options.graphs, obstacle)
        like = samples.empty_like(piece, 0)
        if options.solver == "dopri5":
            self._stepper: Stepper = Slots(AdaptiveStepper(flow, span, options, like, capacity), span, capacity, graphs)
        elif self._schedule:
            self._stepper = FixedStepper(flow, self._schedule, span, options, like, capacity, graphs)
        else:
            self._stepper = ExternalStepper(flow, span, options, self._grid)
        self.graphs, self._built_for = graphs, wanted

    def _finish(self, result: Rows) -> Rows:
        """Mark what is not finite, and make sure that no failed sample can pass for a result."""
        status = result["status"]
        for part in self._flow.parts:
            non_finite = (result[part] - result[part]).reshape(status.shape[0], -1).any(1)  # inf − inf is NaN, not 0
            status = torch.maximum(status, non_finite)  # NON_FINITE is 1, so another reason stands
        result["status"], failed = status, status.bool()
        for name in result.keys() - {"calls", "status"}:
            result[name].masked_fill_(per_sample(failed, result[name]), math.nan)
        result["nfe"] = result.pop("calls").mul_(self._evaluations_per_call)
        return result

    def _no_results(self, x: Tensor) -> Rows:
        counts = x.new_zeros(0, dtype=torch.int64)
        result = {part: x if part == "x" else x.new_zeros(0) for part in self._flow.parts}
        frames = {"trajectory": x.new_zeros(0, self._steps + 1, *x.shape[1:])} if self.options.trajectory else {}
        return result | frames | {"nfe": counts, "status": counts}


def fit_batch_size(options: dict[str, object], x: Tensor) -> dict[str, object]:
    """For a single call: no more slots than samples, since a graph would evaluate the spare ones too."""
    batch_size = options.get("batch_size")
    if isinstance(batch_size, int) and isinstance(x, Tensor) and x.ndim and batch_size > len(x):
        return options | {"batch_size": None}
    return options
