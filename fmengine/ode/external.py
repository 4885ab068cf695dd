"""torchdiffeq's other methods, under the same rules as ours. They run eagerly."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmengine.ode import samples
from fmengine.ode.field import Flow
from fmengine.ode.options import Options
from fmengine.ode.samples import OnProgress, Rows, Status


class _Failure(Exception):
    def __init__(self, status: Status) -> None:
        self.status = status


class _Derivative:
    """The flow as torchdiffeq calls it. It keeps t in range, counts, and ends a solve that has failed."""

    def __init__(self, flow: Flow, rows: Rows, options: Options) -> None:
        self._flow = flow
        self._rows = rows
        self._bounds = flow.span.bounds(rows["x"].dtype)
        self._options = options
        self._steps = 0
        self.calls = 0
        if options.adaptive and options.solver != "scipy_solver":  # SciPy does not say when it takes a step
            self.callback_step = self._before_step

    def __call__(self, t: Tensor, states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = self._rows["x"]
        t = t.to(x).clamp(*self._bounds).repeat(len(x))
        slopes = tuple(slope.clone() for slope in self._flow.slopes(states[0].to(x, copy=True), t, self._rows))
        self.calls += 1
        self.require_finite(slopes)
        return slopes

    def require_finite(self, parts: tuple[Tensor, ...]) -> None:
        """Only an adaptive method needs stopping; on a fixed grid a NaN just stays in its sample."""
        if self._options.adaptive and not all(part.isfinite().all() for part in parts):
            raise _Failure(Status.NON_FINITE)

    def _before_step(self, t: Tensor, states: tuple[Tensor, ...], size: Tensor) -> None:
        self.require_finite(states)
        if self._steps == self._options.max_steps:
            raise _Failure(Status.OUT_OF_STEPS)
        if t + size == t:
            raise _Failure(Status.STEP_TOO_SMALL)
        self._steps += 1


class Torchdiffeq:
    """torchdiffeq judges a batch by one error norm, so a method that looks at errors gets one sample at a time."""

    def __init__(self, flow: Flow, options: Options, grid: np.ndarray) -> None:
        self._flow = flow
        self._options = options
        self._grid = grid

    def run(self, pieces: Iterable[Rows], progress: OnProgress | None) -> Iterator[Rows]:
        solved = 0
        for piece in pieces:
            size = 1 if self._options.method.iterates else samples.count(piece)
            results = []
            for first in range(0, samples.count(piece), size):
                results.append(self._solve(samples.window(piece, first, first + size)))
                solved += size
                if progress:
                    progress(solved)
            yield samples.concatenate(results)

    def rehearse(self, piece: Rows) -> None:
        """There is no graph to run."""

    def _solve(self, rows: Rows) -> Rows:
        from torchdiffeq import odeint

        x, options = rows["x"], self._options
        derivative = _Derivative(self._flow, rows, options)
        states = tuple(rows[part] for part in self._flow.parts)
        times = torch.from_numpy(self._grid if options.trajectory else self._grid[[0, -1]]).to(x.device)
        settings = {"atol": options.atol, "rtol": options.rtol, "options": self._method_options(times)}
        try:
            derivative.require_finite(states)
            paths, status = odeint(derivative, states, times, method=options.solver, **settings), Status.OK
        except _Failure as failure:
            paths, status = [state.expand(len(times), *state.shape) for state in states], failure.status
        counts = {"calls": derivative.calls, "status": status.value}
        results = {part: path[-1].clone() for part, path in zip(self._flow.parts, paths, strict=True)}
        results |= {name: torch.full((len(x),), count, device=x.device) for name, count in counts.items()}
        return results | ({"trajectory": paths[0].transpose(0, 1).clone()} if options.trajectory else {})

    def _method_options(self, times: Tensor) -> dict[str, Any]:
        if not self._options.adaptive:
            return {"grid_constructor": lambda *_: torch.from_numpy(self._grid).to(times)}
        return {} if self._options.solver == "scipy_solver" else {"step_t": times[-1:]}  # land on the end, not past it
