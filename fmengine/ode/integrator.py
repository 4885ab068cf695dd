"""Sampling: `solve`, and the object behind it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmengine.ode.driver import Driver, fit_batch_size
from fmengine.ode.dynamics import Field, Flow
from fmengine.ode.options import Options
from fmengine.ode.samples import Progress, Samples, Status
from fmengine.ode.span import Span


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

    def __init__(self, field: Field, solver: str = "dopri5", **options: Any) -> None:
        settings = Options.from_keywords(solver=solver, **options)
        super().__init__(Flow(field), Span.of(field, settings.time_range), settings)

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
    solver: str = "dopri5",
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
