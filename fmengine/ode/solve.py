"""Sampling with `solve` and `Integrator`, and the `Driver` that they share with the likelihood."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.ode import samples
from fmengine.ode.dopri5 import Dopri5, SmallDopri5
from fmengine.ode.external import Torchdiffeq
from fmengine.ode.field import Field, Flow, evaluations_per_call
from fmengine.ode.fitted import FittedGrid, FittedSchedule, FittedSolver
from fmengine.ode.fixed import FixedGrid, Schedule, build_schedule
from fmengine.ode.gradients import explaining_backward
from fmengine.ode.graphs import Graphs
from fmengine.ode.options import Options, Span, require_count
from fmengine.ode.samples import OnProgress, Rows, Samples, Status, per_sample
from fmkernels.ode import compare_with_reference


@dataclass(frozen=True)
class Solution:
    x: Tensor  # [N, ...] at the end of the time range; NaN for a sample that failed
    nfe: Tensor  # int64 [N], rejected steps included
    status: Tensor  # int64 [N], values of `Status`
    trajectory: Tensor | None = None  # [T, N, ...], from x0 to x
    times: Tensor | None = None  # [T]
    log_prob: Tensor | None = None  # [N] in nats, from a `DensityIntegrator`

    @property
    def ok(self) -> Tensor:
        return self.status == Status.OK


class Driver:
    """Integrates one flow with one set of options, as often as asked, keeping its buffers and graphs."""

    def __init__(self, flow: Flow, options: Options, schedule: Schedule | None = None) -> None:
        self._flow = flow
        self.options = options
        self._evaluations_per_call: int = evaluations_per_call(flow.field)
        self._steps = options.frames - 1 if options.adaptive else options.grid_steps(self._evaluations_per_call)
        if schedule is None and options.method.runs_in == "fixed":
            schedule = build_schedule(
                options.method, flow.span, self._steps, options.shift, self._evaluations_per_call > 1
            )
        self._schedule = schedule
        self._built_for: object = None
        self._latest_stream: object = None
        self.graphs: Graphs | None = None
        """Tells how many graphs were captured and replayed, or why none is. None before the first solve."""

    def warm_up(self, x0: Tensor, cond: Tensor | None = None) -> None:
        """Capture every graph that a batch like this one can need, so that a timed call has none left to capture."""
        self._latest_stream = None
        with self._flow.scope():
            if piece := next(self._pieces([Samples(x0, cond)], deque()), None):
                assert self.graphs
                while not self.graphs.eager_reason:
                    self._loop.rehearse(piece)
                    if self.graphs.settled:
                        break

    @property
    def _grid(self) -> np.ndarray:
        """The times of a trajectory."""
        return self._schedule.grid if self._schedule else self._flow.span.grid(self._steps, self.options.shift)

    def _integrate(self, batches: Iterable[Samples | Tensor], progress: OnProgress | None) -> Iterator[Rows]:
        """One result for each batch, in order. The flow's scope is left before each is handed over."""
        self._latest_stream = this_stream = object()
        cuts: deque[Rows | int] = deque()  # for each batch read so far: its number of pieces, or its result if empty
        pieces = self._pieces(batches, cuts)
        results: Iterator[Rows] | None = None
        while self._latest_stream is this_stream:
            with self._flow.scope():
                if results is None and (first := next(pieces, None)):
                    results = self._loop.run(itertools.chain([first], pieces), progress)
                elif self.graphs:
                    self.graphs.forget_if_stale()
                gathered: list[Rows] = []
                for result in results or ():
                    gathered.append(self._finish(result))
                    if len(gathered) == next(cut for cut in cuts if isinstance(cut, int)):
                        break
            while cuts and isinstance(empty := cuts[0], dict):
                cuts.popleft()
                yield empty
            if not gathered:
                return
            cuts.popleft()
            yield samples.concatenate(gathered)
        raise FmengineError("A later solve has taken over this stream's buffers. Give each stream its own object.")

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
        """Get ready for samples like these, on the last call's buffers if they will do."""
        flow, options, x = self._flow, self.options, piece["x"]
        runs_in = options.method.runs_in
        if self.graphs and self._built_for == (samples.layout(piece), capacity):
            self.graphs.forget_if_stale()
            if self.graphs.eager_reason:  # or the watched call might be one that is being captured
                flow.watch_next_call(times_differ=runs_in == "dopri5")
            return
        _check_kernels(options.kernels, x.device, x.dtype)
        obstacle = f"{options.solver} runs in torchdiffeq" if runs_in == "torchdiffeq" else flow.capture_obstacle(piece)
        graphs = Graphs(flow.field, x.device, options.graphs, obstacle)
        self._loop: FixedGrid | Dopri5 | Torchdiffeq
        if isinstance(self._schedule, FittedSchedule):
            self._loop = FittedGrid(flow, self._schedule, options, piece, capacity, graphs)
        elif self._schedule:
            self._loop = FixedGrid(flow, self._schedule, options, piece, capacity, graphs)
        elif runs_in == "dopri5":
            small = SmallDopri5.suits(flow, options, x, capacity, graphs)
            self._loop = (SmallDopri5 if small else Dopri5)(flow, options, piece, capacity, graphs)
        else:
            self._loop = Torchdiffeq(flow, options, self._grid)
        self.graphs, self._built_for = graphs, (samples.layout(piece), capacity)
        flow.watch_next_call(times_differ=runs_in == "dopri5")

    def _finish(self, result: Rows) -> Rows:
        """Mark what is not finite, and make sure that no failed sample can pass for a result."""
        status, parts = result["status"], [result[part] for part in self._flow.parts]
        result["nfe"] = result.pop("calls")
        if self._evaluations_per_call != 1:
            result["nfe"] *= self._evaluations_per_call
        # Only on a CPU is it quicker to look first.
        if status.is_cpu and not status.numpy().any() and all(np.isfinite(part.numpy()).all() for part in parts):
            return result
        for part in parts:
            non_finite = (part - part).reshape(status.shape[0], -1).any(1)  # inf − inf is NaN, not 0
            status = torch.maximum(status, non_finite)  # NON_FINITE is 1, so another reason stands
        result["status"], failed = status, status.bool()
        for name in result.keys() - {"nfe", "status"}:
            result[name].masked_fill_(per_sample(failed, result[name]), math.nan)
        return result

    def _no_results(self, x: Tensor) -> Rows:
        counts = x.new_zeros(0, dtype=torch.int64)
        result = {part: x if part == "x" else x.new_zeros(0) for part in self._flow.parts}
        frames = {"trajectory": x.new_zeros(0, self._steps + 1, *x.shape[1:])} if self.options.trajectory else {}
        return result | frames | {"nfe": counts, "status": counts}


class Integrator(Driver):
    """Solves dx/dt = field(x, t) again and again on the same buffers and CUDA graphs. `Options` has the keywords."""

    def __init__(self, field: Field, solver: str | Mapping[str, Any] = "dopri5", **options: Any) -> None:
        schedule = None
        if isinstance(solver, Mapping):
            fitted = FittedSolver.read(solver)
            solver, schedule, options = "multistep", fitted.schedule(), _options_for(fitted, field, options)
        settings = Options.for_field(field, solver=solver, **options)
        super().__init__(Flow(field, Span.of(field, settings.time_range)), settings, schedule)

    def __call__(self, x0: Tensor, cond: Tensor | None = None, progress: OnProgress | None = None) -> Solution:
        return next(self.stream([Samples(x0, cond)], progress))

    def stream(self, batches: Iterable[Samples | Tensor], progress: OnProgress | None = None) -> Iterator[Solution]:
        """One solution for each batch, in order. Batches are read as slots fall free, so memory stays flat."""
        for rows in self._integrate(batches, progress):
            frames = rows.get("trajectory")
            path = () if frames is None else (frames.transpose(0, 1).contiguous(), torch.tensor(self._grid).to(frames))
            yield Solution(rows["x"], rows["nfe"], rows["status"], *path)


def solve(
    field: Field,
    x0: Tensor,
    solver: str | Mapping[str, Any] = "dopri5",
    atol: float = Options.atol,
    rtol: float = Options.rtol,
    nfe: int | None = None,
    cond: Tensor | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> Solution:
    """Carry x0 [N, ...] along `field(x, t)`, or `field(x, t, cond)`, from noise to data. t is [N], in x0's dtype.

    `solver` is a name, or what `fit_solver` returned. An adaptive solver takes `atol` and `rtol`, and a fixed-step one
    `nfe`. `Options` lists the other keywords. The result carries no gradient, and says how to get one if asked.
    """
    integrator = Integrator(field, solver, atol=atol, rtol=rtol, nfe=nfe, **fit_batch_size(options, x0))
    solution = integrator(x0, cond, progress)
    x, frames = (y if y is None else explaining_backward(y, field, x0, cond) for y in (solution.x, solution.trajectory))
    return solution if x is solution.x else replace(solution, x=x, trajectory=frames)  # type: ignore[arg-type]


def _options_for(fitted: FittedSolver, field: Field, options: dict[str, Any]) -> dict[str, Any]:
    """A fitted solver settles the budget and the grid, so the caller and the field can only agree or be wrong."""
    span, steps = Span.of(field, options.get("time_range")), fitted.steps
    settled = {"nfe": fitted.nfe, "steps": steps, "shift": 1, "time_range": (fitted.grid[0], fitted.grid[-1])}
    asked = options | {"time_range": (span.start, span.end)}
    for name, value in settled.items():
        if asked.get(name) not in (None, value):
            raise FmengineError(f"This solver was fitted with {name}={value}, not {asked[name]}. Fit another for that.")
    if steps * evaluations_per_call(field) != fitted.nfe:
        raise FmengineError("This solver was fitted to a field with another evaluations_per_call. Fit it again.")
    return options | {"nfe": fitted.nfe, "steps": None}


def fit_batch_size(options: dict[str, object], x: Tensor) -> dict[str, object]:
    """For a single call: no more slots than samples, since a graph would evaluate the spare ones too."""
    batch_size = options.get("batch_size")
    if isinstance(batch_size, int) and isinstance(x, Tensor) and x.ndim and batch_size > len(x):
        require_count("batch_size", batch_size)
        return options | {"batch_size": None}
    return options


@functools.cache
def _check_kernels(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    """Once a process, if they pass."""
    if fault := compare_with_reference(backend, device, dtype):
        raise FmengineError(
            f'{fault}. To solve without Triton, pass kernels="reference" in Python or --kernels reference to a command.'
        )
