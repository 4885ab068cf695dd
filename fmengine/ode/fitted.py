"""Fits a time grid and multistep weights to one model, for sampling in few steps.

The family is that of Shaul et al.'s bespoke non-stationary solvers: each step may use x0 and every slope so far. The
fit needs no gradient. Step by step, least squares picks the weights that bring the solver's own states nearest to
reference trajectories, so each step also makes up for the errors of those before it.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.ode import samples
from fmengine.ode.field import Field, Flow, evaluations_per_call
from fmengine.ode.fixed import FittedSolver
from fmengine.ode.options import Options, Span, require_count
from fmengine.ode.samples import OnProgress, Samples
from fmengine.ode.solve import Integrator

_MOST_STEPS = 64  # every slope is kept, and beyond this a general solver is as good
_FRAMES = 33
_WATCHED_ELEMENTS = 4096  # of each sample. Plenty to settle a few dozen weights, whatever the image's size
_REFERENCE_ELEMENTS = 2**22  # in a batch of references, each of which holds all its frames
_SEARCH_ELEMENTS = 2**14  # on which grids are compared, but never fewer than:
_SEARCH_SAMPLES = 32


class SolverFitter:
    """Solves x0 [N, ...] accurately once, and then fits a solver for any budget. 128 samples are enough for images."""

    def __init__(
        self,
        field: Field,
        x0: Tensor,
        cond: Tensor | None = None,
        batch_size: int | None = None,
        progress: OnProgress | None = None,
    ) -> None:
        x0, cond, _ = samples.as_samples(Samples(x0, cond))
        require_count("The number of samples to fit to", len(x0))
        self._span = Span.of(field)
        self._flow = Flow(field, self._span)
        self._batch_size = Options(batch_size=batch_size).batch_size or len(x0)
        width = x0[0].numel()
        self._watched = torch.randperm(width, generator=torch.Generator().manual_seed(0))[:_WATCHED_ELEMENTS].to(
            x0.device
        )
        rows = {"x": x0} if cond is None else {"x": x0, "cond": cond}

        size = min(self._batch_size, len(x0), math.ceil(_REFERENCE_ELEMENTS / width))
        batches = (Samples(**samples.window(rows, first, first + size)) for first in range(0, len(x0), size))
        solutions = Integrator(field, trajectory=True, frames=_FRAMES).stream(batches, progress)
        frames = torch.cat(
            [self._watch(each.trajectory, 2) for each in solutions if each.trajectory is not None], dim=1
        )
        solved = frames[-1].isfinite().all(1)
        if not solved.any():
            raise FmengineError("dopri5 solved none of the samples, so there is nothing to fit to. Check the field.")
        self._frames = frames[:, solved]  # [frames, N, watched elements]
        self._rows = {name: tensor[solved] for name, tensor in rows.items()}

    def fit(self, nfe: int) -> dict[str, Any]:
        """Plain data, ready for JSON, which `solve` and `Integrator` take as their solver."""
        steps = _steps(self._flow.field, nfe)
        with self._flow.scope():
            grid = self._best_grid(steps)
            weights, error = self._fit_weights(grid, samples.count(self._rows))
        if error == math.inf:
            raise FmengineError(f"In {steps} steps the samples stray to where the field is not finite. Raise nfe.")
        return FittedSolver(version=1, nfe=int(nfe), grid=grid.tolist(), weights=weights).model_dump()

    def _best_grid(self, steps: int) -> np.ndarray:
        """Climb through a family of two parameters, fitting each member to a few of the samples."""
        count = max(_SEARCH_SAMPLES, _SEARCH_ELEMENTS // len(self._watched))

        @functools.cache
        def error(member: tuple[int, int]) -> float:
            return self._fit_weights(_grid(self._span, steps, *member), count)[1]

        best, previous = (2, 0), None
        while best != previous:
            ends, tilt = previous = best
            near = [(ends - 1, tilt), (ends + 1, tilt), (ends, tilt - 1), (ends, tilt + 1)]
            best = min([best, *((ends, tilt) for ends, tilt in near if 0 <= ends <= 4 and abs(tilt) <= 10)], key=error)
        return _grid(self._span, steps, *best)

    def _fit_weights(self, grid: np.ndarray, count: int) -> tuple[list[list[float]], float]:
        """The weights for this grid on the first `count` samples, and their RMS error at the end."""
        rows = samples.window(self._rows, 0, count)
        x = rows["x"].clone()
        terms = [rows["x"]]
        weights: list[list[float]] = []
        for t, t_next in zip(grid[:-1].clip(*self._span.bounds(x.dtype)), grid[1:], strict=True):
            terms.append(self._slopes(rows | {"x": x}, t))
            if not terms[-1].isfinite().all():
                return weights, math.inf
            gap = self._reference(t_next)[:count] - self._watch(x)
            weights.append(_least_squares(torch.stack([self._watch(term).flatten() for term in terms]), gap.flatten()))
            for term, weight in zip(terms, weights[-1], strict=True):
                x.add_(term, alpha=weight)
        return weights, (self._frames[-1, :count] - self._watch(x)).square().mean().sqrt().item()

    def _slopes(self, rows: samples.Rows, t: float) -> Tensor:
        slopes = torch.empty_like(rows["x"])
        for first in range(0, len(slopes), self._batch_size):
            batch = samples.window(rows | {"slope": slopes}, first, first + self._batch_size)
            x = batch["x"].clone(memory_format=torch.contiguous_format)
            batch["slope"].copy_(self._flow.velocity(x, x.new_full((len(x),), t), batch.get("cond")))
        return slopes

    def _reference(self, t: float) -> Tensor:
        """The cubic through the four nearest frames."""
        place = (t - self._span.start) / self._span.length * (_FRAMES - 1)
        first = min(max(int(place) - 1, 0), _FRAMES - 4)
        shares = np.linalg.solve(np.vander(np.arange(first, first + 4) - place, increasing=True).T, [1, 0, 0, 0])
        return (self._frames.new_tensor(shares)[:, None, None] * self._frames[first : first + 4]).sum(0)

    def _watch(self, x: Tensor, leading_axes: int = 1) -> Tensor:
        return x.reshape(*x.shape[:leading_axes], -1)[..., self._watched]


def fit_solver(
    field: Field, x0: Tensor, nfe: int, cond: Tensor | None = None, batch_size: int | None = None
) -> dict[str, Any]:
    """A solver of `nfe` evaluations for this field, fitted on the noise x0. Pass it to `solve` as the solver."""
    _steps(field, nfe)  # refuse a bad budget before the references are paid for
    return SolverFitter(field, x0, cond, batch_size).fit(nfe)


def _steps(field: Field, nfe: int) -> int:
    steps = Options("multistep", nfe=nfe).grid_steps(evaluations_per_call(field))
    if steps > _MOST_STEPS:
        raise FmengineError(f"A fitted solver takes at most {_MOST_STEPS} steps, not {steps}. Use multistep instead.")
    return steps


def _grid(span: Span, steps: int, ends: int, tilt: int) -> np.ndarray:
    """`ends`, 0 to 4, crowds the times towards both ends; each unit of `tilt` moves them a little towards the noise."""
    return span.grid(steps, shift=1.25**tilt, cosine=ends / 4)


def _least_squares(terms: Tensor, target: Tensor) -> list[float]:
    """Successive slopes are nearly parallel. What tells them apart only at the level of rounding is left unused."""
    terms = terms.double()
    gram, products = (terms @ terms.T).cpu().numpy(), (terms @ target.double()).cpu().numpy()
    norms = np.sqrt(gram.diagonal()).clip(min=1e-100)
    return (np.linalg.lstsq(gram / norms / norms[:, None], products / norms, rcond=1e-10)[0] / norms).tolist()
