"""torchdiffeq's other methods, under the same rules as ours. They run eagerly."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmengine.ode import samples
from fmengine.ode.dynamics import Flow
from fmengine.ode.options import Options
from fmengine.ode.samples import Progress, Rows, Status
from fmengine.ode.span import Span

# torchdiffeq reports a failed solve by an assertion whose message begins so.
_FAILURES = {
    "underflow in dt": Status.STEP_TOO_SMALL,
    "max_num_steps": Status.OUT_OF_STEPS,
    "non-finite": Status.NON_FINITE,
}


class _NonFinite(Exception):
    """Stops SciPy, which would otherwise go on shrinking its step."""


class ExternalStepper:
    """torchdiffeq judges a batch by one error norm, so a method that looks at errors gets one sample at a time."""

    def __init__(self, flow: Flow, span: Span, options: Options, grid: np.ndarray) -> None:
        self._flow = flow
        self._span = span
        self._options = options
        self._grid = grid

    def run(self, pieces: Iterable[Rows], progress: Progress | None) -> Iterator[Rows]:
        solved = 0
        for piece in pieces:
            size = 1 if self._options.iterates else samples.count(piece)
            results = []
            for first in range(0, samples.count(piece), size):
                results.append(self._solve(samples.window(piece, first, first + size)))
                solved += size
                if progress:
                    progress(solved)
            yield samples.concatenate(results)

    def _solve(self, rows: Rows) -> Rows:
        from torchdiffeq import odeint

        x, options = rows["x"], self._options
        low, high = self._span.bounds(x.dtype)
        calls, finite = 0, True

        def derivative(t: Tensor, states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            nonlocal calls, finite
            calls += 1
            slopes = tuple(x.new_empty(state.shape) for state in states)
            t = t.to(x).nan_to_num().clamp(low, high).repeat(len(x))
            self._flow.write_slopes(states[0].to(x, copy=True), t, rows, slopes)
            finite = not options.iterates or all(slope.isfinite().all() for slope in slopes)
            if not finite and options.solver == "scipy_solver":
                raise _NonFinite
            return slopes

        states = tuple(rows[part] for part in self._flow.parts)
        times = torch.from_numpy(self._output_times()).to(x.device)
        settings = {"atol": options.atol, "rtol": options.rtol, "options": self._method_options(times)}
        paths, status = [state.expand(len(times), *state.shape) for state in states], Status.OK
        try:
            paths = odeint(derivative, states, times, method=options.solver, **settings)
        except _NonFinite:
            status = Status.NON_FINITE
        except AssertionError as error:
            known = [status for message, status in _FAILURES.items() if str(error).startswith(message)]
            if not known:
                raise
            status = known[0] if finite else Status.NON_FINITE
        results = {part: path[-1].clone() for part, path in zip(self._flow.parts, paths, strict=True)}
        results |= {
            name: torch.full((len(x),), n, device=x.device) for name, n in (("calls", calls), ("status", status))
        }
        return results | ({"trajectory": paths[0].transpose(0, 1).clone()} if options.trajectory else {})

    def _output_times(self) -> np.ndarray:
        return self._grid if self._options.trajectory else self._grid[[0, -1]]

    def _method_options(self, times: Tensor) -> dict[str, Any]:
        if not self._options.adaptive:
            return {"grid_constructor": lambda *_: torch.from_numpy(self._grid).to(times)}
        if self._options.solver == "scipy_solver":
            return {}
        return {"step_t": times[-1:], "max_num_steps": self._options.max_steps}  # land on the end, never pass it
