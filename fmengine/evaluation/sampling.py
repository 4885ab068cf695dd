"""Samples by number: sample i's noise follows from the seed and i alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmengine import rng
from fmengine.data import Batch, Dataset, read_batches
from fmengine.errors import FmengineError
from fmengine.evaluation.runtime import DEFAULT_TOLERANCE, default_batch_size, device_of
from fmengine.evaluation.spread import Report, spread
from fmengine.flow import GuidedField, condition
from fmengine.flow.pixels import dequantise, quantise
from fmengine.ode import ADAPTIVE_SOLVERS, Integrator, Options
from fmengine.store import TrainedField

_BATCHES_A_CHUNK = 4  # so that an adaptive solver has samples waiting to refill its slots


@dataclass(frozen=True)
class Solver:
    """A fixed-step solver with its evaluations, or an adaptive one with its tolerance."""

    name: str = "dopri5"
    nfe: int | None = None
    tolerance: float | None = DEFAULT_TOLERANCE
    shift: float = 1.0
    fitted: dict[str, Any] | None = None
    """The grid and coefficients, when `name` is "fitted"."""

    @classmethod
    def choose(
        cls, name: str | None = None, nfe: int | None = None, tolerance: float | None = None, shift: float = 1.0
    ) -> "Solver":
        """Fill in what the user left out, and refuse what does not go together."""
        name = name or ("dopri5" if nfe is None else "multistep")
        if name in ADAPTIVE_SOLVERS:
            solver = cls(name, nfe, DEFAULT_TOLERANCE if tolerance is None else tolerance, shift)
        else:
            solver = cls(name, 40 if nfe is None else nfe, None, shift)
        Options(name, **solver.options)
        if tolerance is not None and solver.tolerance is None:
            raise FmengineError(f"{name} takes fixed steps, so it has no tolerance. Give --nfe or --tol, not both.")
        return solver

    @property
    def options(self) -> dict[str, Any]:
        tolerances = {} if self.tolerance is None else {"atol": self.tolerance, "rtol": self.tolerance}
        return {"nfe": self.nfe, "shift": self.shift, **tolerances}

    def __str__(self) -> str:
        return (
            f"{self.name} at {self.nfe} NFE"
            if self.tolerance is None
            else f"{self.name} at tolerance {self.tolerance:g}"
        )


@dataclass(frozen=True)
class Request:
    """Which samples are wanted, whatever solves for them."""

    seed: int = 0
    label: int | None = None
    """By default the classes take turns."""
    guidance: float = 1.0
    guidance_interval: tuple[float, float] = (0.0, 1.0)
    images: Dataset | None = None
    """For super-resolution: sample i enlarges image i, which is first shrunk if it is full-sized."""


@dataclass(frozen=True)
class Start:
    indices: Tensor
    x0: Tensor
    cond: Tensor | None


@dataclass(frozen=True)
class Drawn:
    """The samples of a chunk that were solved, on the CPU."""

    indices: Tensor
    x: Tensor
    """uint8 NHWC images, or float32 points."""
    labels: Tensor | None
    nfe: Tensor
    failed: list[int]


class Sampler:
    def __init__(self, field: TrainedField, request: Request, batch_size: int | None = None) -> None:
        _check(field, request)
        self.field, self.request, self.config, self.device = field, request, field.config, device_of(field)
        self.batch_size = batch_size or default_batch_size(self.config, self.device)
        self.velocity: TrainedField | GuidedField = field
        if self.config.model.num_classes and request.guidance != 1:
            self.velocity = GuidedField(field, field.condition, request.guidance, request.guidance_interval)

    def available(self, count: int) -> int:
        """There are no more enlargements than images to enlarge."""
        return min(count, len(self.request.images)) if self.request.images else count

    def start(self, chunk: range, stream: str = "sample") -> Start:
        """The noise and condition of each sample; fewer of them if a file to enlarge is unreadable."""
        indices, cond = torch.arange(chunk.start, chunk.stop, device=self.device), None
        if self.request.images is not None:
            indices, cond = self._small_images(self.request.images, indices)
        elif classes := self.config.model.num_classes:
            cond = indices % classes if self.request.label is None else torch.full_like(indices, self.request.label)
        noise = rng.normal(rng.keys(self.request.seed, stream, 0, indices), self.config.sample_shape)
        return Start(indices, noise * self.field.prior_std, cond)

    def integrator(self, solver: Solver, count: int) -> Integrator:
        return Integrator(
            self.velocity, solver.fitted or solver.name, batch_size=min(self.batch_size, count), **solver.options
        )

    def draw(self, solver: Solver, count: int, label: str | None = "Sampling") -> Iterator[Drawn]:
        """Samples 0 to count − 1, in order, on every rank."""
        integrator = self.integrator(solver, count)
        return spread(
            lambda chunk, report: self.solve(integrator, chunk, report), count, self.chunk_size(solver), label
        )

    def chunk_size(self, solver: Solver) -> int:
        return self.batch_size * (1 if solver.tolerance is None else _BATCHES_A_CHUNK)

    def solve(self, integrator: Integrator, chunk: range, report: Report | None = None) -> Drawn:
        start = self.start(chunk)
        solution = integrator(start.x0, start.cond, report)
        ok, x = solution.ok, solution.x[solution.ok]
        labels = start.cond[ok].cpu() if start.cond is not None and self.config.model.num_classes else None
        stored = quantise(x) if x.ndim == 4 else x
        return Drawn(start.indices[ok].cpu(), stored.cpu(), labels, solution.nfe[ok].cpu(), start.indices[~ok].tolist())

    def _small_images(self, images: Dataset, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        batch = read_all(images, indices, self.device)
        is_small = images.sample_shape[-1] == self.config.model.low_resolution_size
        return batch.indices, dequantise(batch.x) if is_small else condition(self.config, batch)


def read_all(dataset: Dataset, positions: Tensor, device: torch.device) -> Batch:
    """The readable samples at `positions`, as one batch."""
    for batch in read_batches(dataset, positions, len(positions), device):
        return batch
    channels, *sides = dataset.sample_shape
    none = torch.empty(0, dtype=torch.int64, device=device)
    return Batch(torch.empty(0, *sides, channels, dtype=torch.uint8, device=device), none, none, step=0)


def _check(field: TrainedField, request: Request) -> None:
    model, (start, end) = field.config.model, request.guidance_interval
    if bool(model.low_resolution_size) != (request.images is not None):
        enlarges = "This model enlarges images: give some with --images."
        raise FmengineError(enlarges if model.low_resolution_size else "--images is for super-resolution models.")
    if not model.num_classes and (request.label is not None or request.guidance != 1):
        raise FmengineError("--label and --guidance need a model trained with model.num_classes.")
    if model.num_classes and not 0 <= (request.label or 0) < model.num_classes:
        raise FmengineError(f"--label must be from 0 to {model.num_classes - 1}, not {request.label}.")
    if not (math.isfinite(request.guidance) and 0 <= start < end <= 1):
        raise FmengineError("--guidance must be finite, and --guidance-interval two rising times from 0 to 1.")
    if request.guidance != 1 and not field.config.train.label_dropout:
        raise FmengineError("This model was trained with train.label_dropout=0, so it cannot be guided.")
