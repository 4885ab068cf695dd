"""Sampling: `solve`, and the object behind it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.ode.driver import Driver, fit_batch_size
from fmengine.ode.dynamics import Field, Flow, evaluations_per_call
from fmengine.ode.fitted import FittedSolver
from fmengine.ode.options import Options
from fmengine.ode.samples import Progress, Samples, Status
from fmengine.ode.span import Span

Solver = str | Mapping[str, Any]  # a name, or what `fit_solver` returned


@dataclass(frozen=True)
class Solution:
    x: Tensor  # [N, ...] at the end of the time range; NaN for a sample that failed
    nfe: Tensor  # int64 [N], rejected steps included
    status: Tensor  # int64 [N], values of `Status`
    trajectory: Tensor | None = None  # [T, N, ...], from x0 to x
    times: Tensor | None = None  # [T]

    @property
    def ok(self) -> Tensor:
        return self.status == Status.OK


class Integrator(Driver):
    """Solves dx/dt = field(x, t) again and again on the same buffers and CUDA graphs. `Options` has the keywords."""

    def __init__(self, field: Field, solver: Solver = "dopri5", **options: Any) -> None:
        schedule = None
        if isinstance(solver, Mapping):
            fitted = FittedSolver.read(solver)
            solver, schedule, options = "multistep", fitted.schedule(), _options_for(fitted, field, options)
        settings = Options.from_keywords(solver=solver, **options)
        super().__init__(Flow(field), Span.of(field, settings.time_range), settings, schedule)

    def __call__(self, x0: Tensor, cond: Tensor | None = None, progress: Progress | None = None) -> Solution:
        return next(self.stream([Samples(x0, cond)], progress))

    def stream(self, batches: Iterable[Samples | Tensor], progress: Progress | None = None) -> Iterator[Solution]:
        """One solution for each batch, in order. Batches are read as slots fall free, so memory stays flat."""
        for rows in self._integrate(batches, progress):
            frames = rows.get("trajectory")
            path = () if frames is None else (frames.transpose(0, 1).contiguous(), torch.tensor(self._grid).to(frames))
            yield Solution(rows["x"], rows["nfe"], rows["status"], *path)


def solve(
    field: Field,
    x0: Tensor,
    solver: Solver = "dopri5",
    atol: float = Options.atol,
    rtol: float = Options.rtol,
    nfe: int | None = None,
    cond: Tensor | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Solution:
    """Carry x0 [N, ...] along `field(x, t)`, or `field(x, t, cond)`, from noise to data. t is [N], in x0's dtype.

    An adaptive solver takes `atol` and `rtol`, and a fixed-step one `nfe`. `Options` lists the other keywords.
    The result carries no gradient.
    """
    return Integrator(field, solver, atol=atol, rtol=rtol, nfe=nfe, **fit_batch_size(options, x0))(x0, cond, progress)


def _options_for(fitted: FittedSolver, field: Field, options: dict[str, Any]) -> dict[str, Any]:
    """A fitted solver settles the budget and the grid, so the caller and the field can only agree or be wrong."""
    span, steps = Span.of(field, options.get("time_range")), len(fitted.weights)
    settled = {"nfe": fitted.nfe, "steps": steps, "shift": 1, "time_range": (fitted.grid[0], fitted.grid[-1])}
    asked = options | {"time_range": (span.start, span.end)}
    for name, value in settled.items():
        if asked.get(name) not in (None, value):
            raise FmengineError(f"This solver was fitted with {name}={value}, not {asked[name]}. Fit another for that.")
    if steps * evaluations_per_call(field) != fitted.nfe:
        raise FmengineError("This solver was fitted to a field with another evaluations_per_call. Fit it again.")
    return options | {"nfe": fitted.nfe, "steps": None}
