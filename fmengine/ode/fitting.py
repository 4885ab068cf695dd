"""Fits a time grid and multistep weights to one model, for sampling in few steps.

The family is that of Shaul et al.'s bespoke non-stationary solvers: each step may use x0 and every slope so far. An
image's bands get weights of their own. The fit needs no gradient. Step by step, least squares picks the weights that
bring the solver's own states nearest to reference trajectories, so each step also makes up for the errors before it.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.ode import samples
from fmengine.ode.bands import Bands, Basis
from fmengine.ode.field import Field, Flow, evaluations_per_call
from fmengine.ode.fitted import FittedSolver
from fmengine.ode.options import Options, Span, require_count
from fmengine.ode.samples import OnProgress, Samples
from fmengine.ode.solve import Integrator

_MOST_STEPS = 64  # every slope is kept, and beyond this a general solver is as good
_FRAMES = 33
_WATCHED_ELEMENTS = 4096  # of each sample. Plenty to settle a few dozen weights, whatever the image's size
_REFERENCE_ELEMENTS = 2**22  # in a batch of references, each of which holds all its frames
_SEARCH_ELEMENTS = 2**14  # on which grids are compared, but never fewer than:
_SEARCH_SAMPLES = 32
_FEWEST_PLACES = 16  # watched in a ring that has them
_RINGS_AN_OCTAVE = 3
_NUMBERS_A_WEIGHT = 16  # a ring with fewer is joined to the next, or its weights would suit these samples alone
_MOST_CHANNELS, _LONGEST_SIDE = 256, 2048  # beyond these, the matrices of the bands would be a cost


class _Design(NamedTuple):
    """All but the weights."""

    ends: int = 3
    """0 to 4: how much the times crowd towards both ends."""
    tilt: int = 0
    """Each unit moves them a little towards the noise."""
    leaps: bool = True
    """Whether the first slope is taken after a move. At pure noise it says little that x0 does not."""
    banded: bool = False
    """Cosines suit photographs, and not all that has their shape."""

    def grid(self, span: Span, steps: int) -> np.ndarray:
        times = span.grid(steps + self.leaps, shift=1.25**self.tilt, cosine=self.ends / 4)
        return times if self.leaps else np.append(span.start, times)

    def neighbours(self, has_bands: bool) -> list["_Design"]:
        ends = [self._replace(ends=ends) for ends in (self.ends - 1, self.ends + 1) if 0 <= ends <= 4]
        tilts = [self._replace(tilt=tilt) for tilt in (self.tilt - 1, self.tilt + 1) if abs(tilt) <= 10]
        return [*ends, *tilts, self._replace(leaps=not self.leaps), self._replace(banded=has_bands != self.banded)]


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
        self._watched = watched = _Watched(x0)
        rows = {"x": x0} if cond is None else {"x": x0, "cond": cond}

        size = min(self._batch_size, len(x0), math.ceil(_REFERENCE_ELEMENTS / x0[0].numel()))
        batches = (Samples(**samples.window(rows, first, first + size)) for first in range(0, len(x0), size))
        solutions = Integrator(field, trajectory=True, frames=_FRAMES).stream(batches, progress)
        paths = (each.trajectory for each in solutions if each.trajectory is not None)
        frames = torch.cat([torch.stack([watched(x) for x in path]) for path in paths], dim=1)
        solved = frames[-1].flatten(1).isfinite().all(1)
        if not solved.any():
            raise FmengineError("dopri5 solved none of the samples, so there is nothing to fit to. Check the field.")
        self._frames = frames[:, solved]  # [frames, N, channels, watched places]
        self._rows = {name: tensor[solved] for name, tensor in rows.items()}

    def fit(self, nfe: int) -> dict[str, Any]:
        """Plain data, ready for JSON, which `solve` and `Integrator` take as their solver."""
        steps = fitted_steps(self._flow.field, nfe)
        with self._flow.scope():
            solver, _ = self._fit(self._best_design(steps), steps, samples.count(self._rows))
        if solver is None:
            raise FmengineError(f"In {steps} steps the samples stray to where the field is not finite. Raise nfe.")
        return solver.model_dump()

    def _best_design(self, steps: int) -> _Design:
        """Climb from one to the next, fitting each to a few of the samples."""
        count, has_bands = max(_SEARCH_SAMPLES, _SEARCH_ELEMENTS // self._frames[0, 0].numel()), self._watched.is_image

        @functools.cache
        def error(design: _Design) -> float:
            return self._fit(design, steps, count)[1]

        best, previous = _Design(banded=has_bands), None
        while best != previous:
            previous, best = best, min([best, *best.neighbours(has_bands)], key=error)
        return best

    def _fit(self, design: _Design, steps: int, count: int) -> tuple[FittedSolver | None, float]:
        """On the first `count` samples, with their RMS error at the end."""
        rows, watched, data = samples.window(self._rows, 0, count), self._watched, self._frames[-1, :count]
        grid, x = design.grid(self._span, steps), rows["x"].clone()
        basis = Basis(bands := watched.bands(data, weights=steps + 1) if design.banded else None, x)
        if bands:
            colours, band = basis.colours, basis.band[:, watched.places]
        else:
            colours, band = torch.eye(data.shape[1]).to(x.device, torch.float64), torch.zeros_like(data[0]).long()
        terms, seen = x.new_empty(steps + 1, len(x), *basis.band.shape), []
        weights: list[list[list[float]]] = []
        for move, (t, t_next) in enumerate(zip(grid[:-1].clip(*self._span.bounds(x.dtype)), grid[1:], strict=True)):
            term = self._slopes(rows | {"x": x}, t) if move else x
            if not term.isfinite().all():
                return None, math.inf
            terms[move] = basis.split(term)
            seen.append(colours @ watched(term).double())
            gap = colours @ (self._reference(t_next, count) - watched(x)).double()
            weights.append(_least_squares(torch.stack([*seen, gap]), band, basis.count))
            x += basis.weigh(terms[: move + 1], x.new_tensor(weights[-1]))
        nfe = steps * evaluations_per_call(self._flow.field)
        solver = FittedSolver(version=2, nfe=nfe, grid=grid.tolist(), weights=weights, bands=bands)
        return solver, (data - watched(x)).square().mean().sqrt().item()

    def _slopes(self, rows: samples.Rows, t: float) -> Tensor:
        slopes = torch.empty_like(rows["x"])
        for first in range(0, len(slopes), self._batch_size):
            batch = samples.window(rows | {"slope": slopes}, first, first + self._batch_size)
            x = batch["x"].clone(memory_format=torch.contiguous_format)
            batch["slope"].copy_(self._flow.velocity(x, x.new_full((len(x),), t), batch.get("cond")))
        return slopes

    def _reference(self, t: float, count: int) -> Tensor:
        """The cubic through the four nearest frames."""
        place = (t - self._span.start) / self._span.length * (_FRAMES - 1)
        first = min(max(int(place) - 1, 0), _FRAMES - 4)
        shares = np.linalg.solve(np.vander(np.arange(first, first + 4) - place, increasing=True).T, [1, 0, 0, 0])
        return (self._frames.new_tensor(shares).view(4, 1, 1, 1) * self._frames[first : first + 4, :count]).sum(0)


class _Watched:
    """The places that a fit looks at. Rings give equally many, if they can, and each stands for those left out."""

    def __init__(self, x0: Tensor) -> None:
        channels, *sides = x0.shape[1:] or [1]
        bands, self._edges = None, []
        self.is_image = len(sides) == 2 and channels <= _MOST_CHANNELS and max(sides) <= _LONGEST_SIDE
        if self.is_image:
            octaves = np.arange(0.5, _RINGS_AN_OCTAVE * math.log2(max(sides) + 1)) / _RINGS_AN_OCTAVE
            self._edges = ((2**octaves - 1) / max(sides)).tolist()
            bands = Bands(colours=np.eye(channels).tolist(), edges=self._edges)
        self._basis = Basis(bands, x0)
        rings = self._basis.band[0].cpu()
        order = torch.randperm(len(rings), generator=torch.Generator().manual_seed(0))
        each = max(_WATCHED_ELEMENTS // len(self._basis.band) // len(rings.unique()), _FEWEST_PLACES)
        places = torch.cat([order[rings[order] == ring][:each] for ring in rings.unique()])
        self._places_in_rings = rings[places].bincount(minlength=len(self._edges) + 1)
        self._scale = (rings.bincount()[rings[places]] / self._places_in_rings[rings[places]]).sqrt().to(x0)
        self.places = places.to(x0.device)

    def __call__(self, x: Tensor) -> Tensor:
        """[N, channels, watched places]"""
        return self._basis.split(x)[..., self.places] * self._scale

    def bands(self, data: Tensor, weights: int) -> Bands:
        """As many as these watched samples can settle so many weights for."""
        edges: list[float] = []
        waiting = 0
        for places, edge in zip(self._places_in_rings.tolist(), [*self._edges, math.inf], strict=True):
            waiting += places * len(data)
            if waiting >= _NUMBERS_A_WEIGHT * weights:
                edges, waiting = [*edges, edge], 0
        channels = data.transpose(0, 1).flatten(1).double()
        axes = np.linalg.eigh((channels @ channels.T).cpu().numpy()).eigenvectors.T[::-1]
        return Bands(colours=axes.tolist(), edges=edges[:-1])  # the last ring takes whatever still waits


def fit_solver(
    field: Field, x0: Tensor, nfe: int, cond: Tensor | None = None, batch_size: int | None = None
) -> dict[str, Any]:
    """A solver of `nfe` evaluations for this field, fitted on the noise x0. Pass it to `solve` as the solver."""
    fitted_steps(field, nfe)  # refuse a bad budget before the references are paid for
    return SolverFitter(field, x0, cond, batch_size).fit(nfe)


def fitted_steps(field: Field, nfe: int) -> int:
    steps = Options("multistep", nfe=nfe).grid_steps(evaluations_per_call(field))
    if steps > _MOST_STEPS:
        raise FmengineError(f"A fitted solver takes at most {_MOST_STEPS} steps, not {steps}. Use multistep instead.")
    return int(steps)  # nfe may be one of NumPy's


def _least_squares(numbers: Tensor, band: Tensor, bands: int) -> list[list[float]]:
    """[terms, bands], from [the terms and then the target, N, colours, places].

    Successive slopes are nearly parallel. What tells them apart only at the level of rounding is left unused.
    """
    weights = np.zeros((len(numbers) - 1, bands))
    for number in band.unique().tolist():
        rows = numbers[:, :, band == number].flatten(1)
        gram, products = np.split((rows[:-1] @ rows.T).cpu().numpy(), [-1], axis=1)
        norms = np.sqrt(gram.diagonal()).clip(min=1e-100)
        scaled = np.linalg.lstsq(gram / norms / norms[:, None], products[:, 0] / norms, rcond=1e-10)[0]
        weights[:, number] = scaled / norms
    return weights.tolist()
