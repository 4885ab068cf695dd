"""Samples by number: sample i's noise follows from the seed and i alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmengine import rng
from fmengine.config import Config
from fmengine.data import Batch, Dataset, read_batches
from fmengine.data.matching import open_in_space
from fmengine.errors import FmengineError
from fmengine.evaluation.runtime import DEFAULT_TOLERANCE, Report, default_batch_size, device_of, spread
from fmengine.flow import JumpField
from fmengine.ode import ADAPTIVE_SOLVERS, Integrator, Options, Solution
from fmengine.store import TrainedField
from fmengine.store.guides import guided
from fmengine.store.models import Student

_BATCHES_A_CHUNK = 4  # so that an adaptive solver has samples waiting to refill its slots
_FEWEST_CHUNKS = 32  # but not at the price of leaving a cluster's GPUs idle


@dataclass(frozen=True)
class Setting:
    """A solver with its evaluations or its tolerance."""

    options: Options
    fitted: dict[str, Any] | None = None
    """A grid and coefficients, which take the place of `options.solver`."""
    jumps: bool = False
    """Whether its steps are a student's jumps."""

    @classmethod
    def choose(
        cls, name: str | None = None, nfe: int | None = None, tolerance: float | None = None, shift: float = 1.0
    ) -> "Setting":
        """Fill in what the user left out."""
        name = name or ("dopri5" if nfe is None else "multistep")
        if name in ADAPTIVE_SOLVERS:
            tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
            return cls(Options(solver=name, nfe=nfe, atol=tolerance, rtol=tolerance, shift=shift))
        options = Options(solver=name, nfe=40 if nfe is None else nfe, shift=shift)
        if tolerance is not None:
            raise FmengineError(f"{name} takes fixed steps, so it has no tolerance. Give --nfe or --tol, not both.")
        return cls(options)

    @classmethod
    def for_model(
        cls,
        config: Config,
        name: str | None = None,
        nfe: int | None = None,
        tolerance: float | None = None,
        shift: float = 1.0,
    ) -> "Setting":
        """As `choose`, but a student takes its own jumps, by default as many as it can."""
        if not config.is_student:
            return cls.choose(name, nfe, tolerance, shift)
        if name not in (None, "student") or tolerance is not None or shift != 1:
            raise FmengineError("A student makes its own jumps, so it takes only --nfe: no --solver, --tol or --shift.")
        return cls(Options(solver="euler", nfe=config.distill.most_nfe if nfe is None else nfe), jumps=True)

    @property
    def name(self) -> str:
        return "student" if self.jumps else "fitted" if self.fitted else self.options.solver

    @property
    def tolerance(self) -> float | None:
        return self.options.atol if self.options.adaptive else None

    def __str__(self) -> str:
        return f"{self.name} at " + (f"tolerance {self.tolerance:g}" if self.tolerance else f"{self.options.nfe} NFE")


@dataclass(frozen=True)
class Request:
    """Which samples are wanted, whatever solves for them."""

    seed: int = 0
    label: str | int | None = None
    """A class's name. By default the classes take turns."""
    guidance: float = 1.0
    guidance_interval: tuple[float, float] = (0.0, 1.0)
    conditions: Any = None
    """A source of vectors or images, which take turns."""
    originals: Any = None
    """For super-resolution, in place of `conditions`: a source of full-sized images to shrink."""
    guide: TrainedField | None = None
    """A worse model to guide away from, in place of this one without its condition."""

    @property
    def guiding(self) -> object:
        """Equal for requests that guide a model alike."""
        return self.guidance != 1 and (self.guidance, *self.guidance_interval, self.guide and self.guide.checksum)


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
    """In the data's own units, laid out as in a batch."""
    labels: Tensor | None
    nfe: Tensor
    failed: list[int]
    log_prob: Tensor | None = None


class Sampler:
    takes_fitted_solvers = True

    def __init__(self, field: TrainedField, request: Request, batch_size: int | None = None) -> None:
        self.field, self.request, self.config, self.device = field, request, field.config, device_of(field)
        self.batch_size = batch_size or default_batch_size(self.config, self.device)
        self.given = _open_conditions(field, request)
        """The conditions or originals, if the model takes any."""
        self._turns = torch.tensor(field.condition.turns(request.label), device=self.device)
        self.velocity = guided(field, request.guidance, request.guidance_interval, request.guide)

    def available(self, count: int) -> int:
        """An image is enlarged once, where other conditions are used again."""
        return min(count, len(self.given)) if self.given and not self.field.condition.droppable else count

    def start(self, chunk: range, stream: str = "sample") -> Start:
        """The noise and condition of each sample; fewer of them if a condition's file is unreadable."""
        indices, cond = torch.arange(chunk.start, chunk.stop, device=self.device), None
        if self.given:
            batch, condition = read_all(self.given, indices % len(self.given), self.device), self.field.condition
            indices = indices[torch.isin(indices % len(self.given), batch.indices)]
            cond = condition.encode(batch.x) if self.request.originals is None else condition.read(batch)
        elif len(self._turns):
            cond = self._turns[indices % len(self._turns)]
        noise = rng.normal(rng.keys(self.request.seed, stream, 0, indices), self.config.sample_shape)
        return Start(indices, noise * self.field.prior_std, cond)

    def integrator(self, setting: Setting, count: int) -> Integrator:
        options = {name: getattr(setting.options, name) for name in ("nfe", "atol", "rtol", "shift")}
        velocity, solver = self.velocity, setting.fitted or setting.options.solver
        if setting.jumps and isinstance(velocity, Student):
            velocity = JumpField(velocity, velocity.jumps(self.device), options["nfe"])
        return Integrator(velocity, solver, batch_size=min(self.batch_size, count), **options)

    def draw(self, setting: Setting, count: int, label: str | None = "Sampling") -> Iterator[Drawn]:
        """Samples 0 to count − 1, in order, on every rank."""
        integrator, chunk_size = self.integrator(setting, count), self.chunk_size(setting, count)
        return spread(lambda chunk, report: self.solve(integrator, chunk, report), count, chunk_size, label)

    def chunk_size(self, setting: Setting, count: int) -> int:
        """The same for any number of ranks, so that the batches are, and so the samples are."""
        batches = min(_BATCHES_A_CHUNK, count // (_FEWEST_CHUNKS * self.batch_size)) if setting.tolerance else 1
        return self.batch_size * max(1, batches)

    def solve(self, integrator: Integrator, chunk: range, report: Report | None = None) -> Drawn:
        start = self.start(chunk)
        return self.drawn(start, integrator(start.x0, start.cond, report))

    def drawn(self, start: Start, solution: Solution) -> Drawn:
        ok, stored = solution.ok, self.field.space.decode(solution.x[solution.ok])
        labels = start.cond[ok].cpu() if start.cond is not None and len(self._turns) else None
        return Drawn(start.indices[ok].cpu(), stored.cpu(), labels, solution.nfe[ok].cpu(), start.indices[~ok].tolist())


def read_all(dataset: Dataset, positions: Tensor, device: torch.device) -> Batch:
    """The readable samples at `positions`, as one batch."""
    for batch in read_batches(dataset, positions, len(positions), device):
        return batch

    def nothing(like: Dataset) -> Tensor:
        return torch.empty(0, *like.sample_shape[1:], like.sample_shape[0], dtype=torch.uint8, device=device)

    none = torch.empty(0, dtype=torch.int64, device=device)
    return Batch(nothing(dataset), none, none, 0, condition=nothing(dataset.conditions) if dataset.conditions else None)


def _open_conditions(field: TrainedField, request: Request) -> Dataset | None:
    condition, has_originals = field.condition, request.originals is not None
    if has_originals and request.conditions is not None:
        raise FmengineError("Give --condition or --originals, not both.")
    if has_originals and (condition.droppable or not condition.source):
        raise FmengineError("--originals is for super-resolution models.")
    if has_originals:
        return open_in_space(field.config, request.originals, field.space)
    if condition.source and request.conditions is None:
        raise FmengineError(f"This model takes {condition.description}: give some with --condition.")
    if request.conditions is not None and not condition.source:
        raise FmengineError("--condition is for super-resolution, and for models trained with data.condition_path.")
    return open_in_space(field.config, request.conditions, condition.source) if condition.source else None
