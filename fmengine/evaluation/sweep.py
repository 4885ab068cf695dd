"""The paper's Fig. 7 for one model: what each solver's error costs in evaluations and in time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.evaluation.features import Features
from fmengine.evaluation.reference import REFERENCE_NFE, Reference
from fmengine.evaluation.runtime import require_some_solved
from fmengine.evaluation.sampling import Sampler, Solver
from fmengine.evaluation.scores import open_reference, score_model
from fmengine.evaluation.spread import Report, spread
from fmengine.evaluation.statistics import Gaussian, Mean
from fmengine.ode import ADAPTIVE_SOLVERS, Options

SOLVER_NAMES = ("euler", "midpoint", "rk4", "multistep", "dopri5")
NFES = (4, 8, 12, 20, 40, 100)
TOLERANCES = (1e-2, 1e-3, 1e-5)
_SAMPLES_SHOWN = 3


@dataclass(frozen=True)
class Scoring:
    features: Features
    target: Gaussian
    count: int

    @classmethod
    def open(cls, sampler: Sampler, reference: str, features_name: str, count: int) -> "Scoring":
        if sampler.config.data.kind != "images":
            raise FmengineError("A Fréchet distance needs a model of images. Leave out --score-against.")
        return cls(*open_reference(reference, sampler.config.data.image_size, features_name, sampler.device), count)


@dataclass(frozen=True)
class Point:
    solver: Solver
    nfe: float
    mse: float | None
    """Per element, in the flow's units (pixels span −1 to 1). None if every solve failed."""
    failed: int
    images_per_second: float
    """Of one device."""
    scores: dict[str, float]
    shown: Tensor

    def to_json(self) -> dict[str, Any]:
        measured = {key: getattr(self, key) for key in ("nfe", "mse", "failed", "images_per_second")}
        return {"solver": self.solver.name, "tolerance": self.solver.tolerance} | measured | self.scores


@dataclass(frozen=True)
class Sweep:
    points: list[Point]
    straightness: float
    shown: Tensor
    """The reference solutions of the first few samples."""

    def cheapest(self, mse: float) -> Point | None:
        good = [point for point in self.points if point.mse is not None and point.mse <= mse and not point.failed]
        return min(good, key=lambda point: (point.nfe, point.mse), default=None)


def settings(
    names: Sequence[str], nfes: Sequence[int], tolerances: Sequence[float], guided: bool = False, strict: bool = True
) -> list[Solver]:
    """Each solver at each budget that it can spend exactly. If `strict`, each must have one."""
    chosen = []
    for name in names:
        if name in ADAPTIVE_SOLVERS:
            chosen += [Solver.choose(name, tolerance=tolerance) for tolerance in tolerances]
            continue
        candidates = [Solver.choose(name, nfe) for nfe in sorted(nfes)]
        usable = [solver for solver in candidates if _can_spend(solver, 2 if guided else 1)]
        if strict and not usable:
            raise FmengineError(f"{name} can spend none of {list(nfes)} evaluations exactly. Change --nfe or --solver.")
        chosen += usable
    return chosen


def _can_spend(solver: Solver, evaluations_per_call: int) -> bool:
    try:
        Options(solver.name, nfe=solver.nfe).grid_steps(evaluations_per_call)
    except FmengineError:
        return False
    return True


def sweep(
    sampler: Sampler,
    solvers: Sequence[Solver],
    count: int,
    reference_nfe: int = REFERENCE_NFE,
    scoring: Scoring | None = None,
) -> Sweep:
    reference, count = Reference(sampler, reference_nfe), sampler.available(count)
    straightness, shown = Mean(), None
    for exact in spread(
        lambda chunk, report: reference.solve(sampler.start(chunk), report), count, sampler.batch_size, "Reference"
    ):
        straightness.add(exact["straightness"][exact["straightness"].isfinite()])
        shown = exact["x"][:_SAMPLES_SHOWN] if shown is None else shown
    require_some_solved(straightness.count)
    assert shown is not None
    return Sweep(
        [_measure(sampler, solver, count, reference, scoring) for solver in solvers], straightness.value, shown
    )


def _measure(sampler: Sampler, solver: Solver, count: int, reference: Reference, scoring: Scoring | None) -> Point:
    integrator = sampler.integrator(solver, count)
    if sampler.device.type == "cuda":  # capture the graphs before the clock starts
        warm_up = sampler.start(range(min(count, sampler.batch_size)))
        # A graph is captured at its third step, and an adaptive solver's last ones in its second call.
        for _ in range(2 if solver.nfe is None else math.ceil(24 / solver.nfe)):
            integrator(warm_up.x0, warm_up.cond)

    def work(chunk: range, report: Report) -> tuple[Tensor, Tensor, Tensor, float]:
        start = sampler.start(chunk)
        began = time.perf_counter()
        solution = integrator(start.x0, start.cond, report)
        x = solution.x.cpu()
        seconds = time.perf_counter() - began
        errors = (x - reference.solve(start)["x"]).square().flatten(1).mean(1)
        return errors, solution.nfe.cpu(), x[:_SAMPLES_SHOWN].clone(), seconds

    error, nfe, shown, total_seconds = Mean(), Mean(), torch.empty(0), 0.0
    for errors, evaluations, x, seconds in spread(work, count, sampler.batch_size, str(solver)):
        error.add(errors[errors.isfinite()])
        nfe.add(evaluations)
        shown = shown if len(shown) else x
        total_seconds += seconds
    scores = {}
    if scoring and error.count:
        metric = scoring.features.metric
        scores[metric] = score_model(sampler, solver, scoring.count, scoring.features, scoring.target)[metric]
    mse = error.value if error.count else None
    return Point(solver, nfe.value, mse, nfe.count - error.count, nfe.count / total_seconds, scores, shown)
