"""`fmengine sweep`, the paper's Fig. 7: what each solver's error costs in evaluations and in time."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fmengine.config.schema import MOST_BATCH, MOST_NFE, MOST_SAMPLES
from fmengine.errors import FmengineError
from fmengine.evaluation import plots, scan
from fmengine.evaluation.fitted import DEFAULT_NFE, MOST_FITTED_SAMPLES, fit_and_store, fitted_settings
from fmengine.evaluation.runtime import (
    Kernels,
    Report,
    Tensors,
    cached,
    digest,
    open_field,
    require_counts,
    require_some_solved,
    spread,
)
from fmengine.evaluation.sampler import Request, Sampler, Setting, Start
from fmengine.evaluation.scores import Scoring
from fmengine.evaluation.statistics import Mean
from fmengine.evaluation.students import find_teacher, student_settings, teacher_sampler
from fmengine.files import refuse_existing, replacing
from fmengine.flow import DerivedField
from fmengine.ode import ADAPTIVE_SOLVERS, Integrator
from fmengine.ode.field import evaluations_per_call
from fmengine.ranks import joined
from fmengine.store import read_model
from fmengine.store.guides import open_guide
from fmengine.store.models import no_velocity

SOLVER_NAMES = ("euler", "midpoint", "rk4", "multistep", "dopri5")
NFES = (4, 8, 12, 20, 40, 100)
TOLERANCES = (1e-2, 1e-3, 1e-5)
REFERENCE_NFE = 1000
_SAMPLES_SHOWN = 3
_REFERENCE_BYTES_HELD = 2**30


@dataclass(frozen=True)
class Point:
    setting: Setting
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
        named = {"setting": str(self.setting), "solver": self.setting.name, "tolerance": self.setting.tolerance}
        return named | measured | self.scores


@dataclass(frozen=True)
class Sweep:
    """One model's."""

    points: list[Point]
    straightness: float
    shown: Tensor
    """The reference solutions of the first few samples."""

    def cheapest(self, mse: float) -> Point | None:
        good = [point for point in self.points if point.mse is not None and point.mse <= mse and not point.failed]
        return min(good, key=lambda point: (point.nfe, point.mse), default=None)

    def to_json(self, target_mse: float) -> dict[str, Any]:
        best, points = self.cheapest(target_mse), [point.to_json() for point in self.points]
        return {"straightness": self.straightness, "cheapest": best and best.to_json(), "points": points}


def sweep(
    runs: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    n: int = 256,
    solver: str | Sequence[str] | None = None,
    nfe: int | Sequence[int] | None = None,
    tol: float | Sequence[float] | None = None,
    error: float = 1e-4,
    reference_nfe: int = REFERENCE_NFE,
    score_against: Any = None,
    features: str = "inception",
    score_n: int = 10_000,
    fit: bool = False,
    fit_n: int = 256,
    seed: int = 0,
    condition: Any = None,
    guide: str | Path | None = None,
    guidance: float | Sequence[float] | None = None,
    guidance_interval: tuple[float, float] = (0.0, 1.0),
    precision: str = "auto",
    kernels: Kernels = "auto",
    batch_size: int | None = None,
    overwrite: bool = False,
    network: nn.Module | None = None,
) -> dict[str, Any]:
    """What the command does, with its options. Gives the content of sweep.json; `out` also gets the pictures.

    With several weights as `guidance`, it scores each of them, and measures no solver's error.
    """
    require_counts(MOST_SAMPLES, n=n, score_n=score_n)
    require_counts(MOST_FITTED_SAMPLES, fit_n=fit_n)
    require_counts(MOST_NFE, 2, reference_nfe=reference_nfe)
    require_counts(MOST_BATCH, batch_size=batch_size)
    runs, tolerances = _several(runs), _several(tol) or TOLERANCES
    names, nfes = _several(solver), sorted(set(_several(nfe)))
    if unasked := {"fitted", "student"}.intersection(names):
        raise FmengineError(f"Fitted solvers and students are swept unasked. Leave out --solver {min(unasked)}.")
    weights = sorted(set(_several(guidance))) or [1.0]
    if is_scan := len(weights) > 1:
        if score_against is None or fit:
            raise FmengineError(
                "Several --guidance weights are compared by a score: give --score-against, and no --fit."
            )
        names, nfes = names or [*scan.SOLVER_NAMES], nfes or [*scan.NFES]
    chosen = settings(names or SOLVER_NAMES, nfes or NFES, tolerances, weights != [1], strict=bool(names))
    folder, results, scans = out and Path(out).expanduser(), {}, {}
    with joined() as ranks:
        if folder:
            ranks.on_first_rank(lambda: refuse_existing(folder, overwrite))
        # Read now: a misspelt last run must not cost the sweeps before it. Only some runs may be of the user's network.
        models = dict(zip(run_names(runs), map(read_model, runs), strict=True))
        students = {name: model for name, model in models.items() if model.config.is_student}
        if students and (is_scan or (fit and len(students) == len(runs))):
            raise no_velocity([*students.values()][0].folder, "A scan of guidance" if is_scan else "--fit")
        teachers = {name: find_teacher(model, [*models.values()]) for name, model in students.items()}
        flows: dict[object, str] = {}  # the run that solves each, by its weights and guidance
        drawn_with: dict[str, str | None] = {}
        for (name, model), run in sorted(zip(models.items(), runs, strict=True), key=lambda one: one[0][0] in students):
            module = network if len(runs) == 1 or model.config.model.kind == "own" else None
            field = open_field(run, precision, min(tolerances), kernels, module)
            worse = None if name in students else open_guide(guide, field, weights != [1], module)
            request = Request(seed, None, weights[0], guidance_interval, condition, guide=worse)
            sampler = Sampler(field, request, batch_size)
            scoring = None if score_against is None else Scoring.of_model(field, score_against, features)
            if is_scan and scoring:
                scans[name] = scan.scan_guidance(field, request, weights, chosen, scoring, score_n, batch_size)
                report: dict[str, Any] = {"n": score_n, "seed": seed, "precision": field.precision, "guidance": weights}
                report |= {"guide": guide and str(guide), "runs": scans}
                if folder and ranks.is_first:
                    _write_report(report, folder)
                    scan.plot_scans(scans, folder / "sweep.png")
                continue
            if name in students:
                every, exact = student_settings(field.config, nfes), teacher_sampler(sampler, teachers[name], module)
            else:
                if fit:
                    fit_and_store(run, sampler, nfes or [DEFAULT_NFE], fit_n)
                every, exact = [*chosen, *fitted_settings(sampler)], sampler
            results[name] = measure(sampler, every, n, reference_nfe, scoring, score_n, exact)
            flow = exact.field.checksum, exact.request.guiding
            if name in students:
                drawn_with[name] = flows.get(flow)
            else:
                flows.setdefault(flow, name)
            report = {"n": n, "seed": seed, "reference_nfe": reference_nfe}
            report |= {"precision": field.precision, "guidance": weights[0], "guide": guide and str(guide)}
            report |= {"device": str(ranks.device), "target_mse": error}
            report["runs"] = {name: result.to_json(error) for name, result in results.items()}
            for student, teacher in drawn_with.items():
                report["runs"][student] |= {"teacher": teacher, "guidance": students[student].config.distill.guidance}
            if folder and ranks.is_first:
                _write_report(report, folder)
                plots.plot_sweeps(report["runs"], folder / "sweep.png")
                first = drawn_with.get(name) or name
                family = {each: results[each] for each in results if first in (each, drawn_with.get(each))}
                plots.plot_run(first, sampler, family, folder)
    return report


def _write_report(report: dict[str, Any], folder: Path) -> None:
    with replacing(folder / "sweep.json") as draft:
        draft.write_text(json.dumps(report, indent=1))


def _several(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers are no JSON
    return [] if value is None else [value] if isinstance(value, str | Path | int | float) else list(value)


def run_names(runs: Sequence[str | Path]) -> list[str]:
    """For each run, the shortest end of its path that tells all of them apart."""
    parts = [Path(run).resolve().parts[1:] for run in runs]
    for depth in range(1, max(map(len, parts), default=0) + 1):
        names = ["-".join(path[-depth:]) for path in parts]
        if len(set(names)) == len(names):
            return names
    raise FmengineError("Give at least one run, and each of them once.")


def settings(
    names: Sequence[str], nfes: Sequence[int], tolerances: Sequence[float], guided: bool = False, strict: bool = True
) -> list[Setting]:
    """Each solver at each budget that it can spend exactly. If `strict`, each must have one."""
    chosen = []
    for name in names:
        if name in ADAPTIVE_SOLVERS:
            chosen += [Setting.choose(name, tolerance=tolerance) for tolerance in tolerances]
            continue
        candidates = [Setting.choose(name, nfe) for nfe in sorted(nfes)]
        usable = [setting for setting in candidates if _can_spend(setting, 2 if guided else 1)]
        if strict and not usable:
            raise FmengineError(f"{name} can spend none of {list(nfes)} evaluations exactly. Change --nfe or --solver.")
        chosen += usable
    return chosen


def _can_spend(setting: Setting, evaluations_per_call: int) -> bool:
    try:
        setting.options.grid_steps(evaluations_per_call)
    except FmengineError:
        return False
    return True


def measure(
    sampler: Sampler,
    chosen: Sequence[Setting],
    count: int,
    reference_nfe: int = REFERENCE_NFE,
    scoring: Scoring | None = None,
    score_count: int = 0,
    teacher: Sampler | None = None,
) -> Sweep:
    """A student's errors are from its `teacher`'s solutions."""
    reference, count = Reference(teacher or sampler, reference_nfe), sampler.available(count)
    straightness, shown = Mean(), None
    for exact in spread(
        lambda chunk, report: reference.solve(sampler.start(chunk), report), count, sampler.batch_size, "Reference"
    ):
        straightness.add(exact["straightness"][exact["straightness"].isfinite()])
        shown = exact["x"][:_SAMPLES_SHOWN] if shown is None else shown
    require_some_solved(straightness.count)
    assert shown is not None
    firsts = _first_batches(sampler, count)
    one_step = sampler.integrator(Setting.for_model(sampler.config, nfe=evaluations_per_call(sampler.velocity)), count)
    for first in firsts:
        one_step(first.x0, first.cond)  # the network's first call is slow, and is no solver's cost
    points = [_measure_one(sampler, setting, count, reference, firsts) for setting in chosen]
    for point in points if scoring else ():
        if scoring and point.mse is not None:
            metric = scoring.features.metric
            point.scores[metric] = scoring.of_samples(sampler, point.setting, score_count)[metric]
    return Sweep(points, straightness.value, shown)


def _first_batches(sampler: Sampler, count: int) -> list[Start]:
    """One of each size that `count` samples come in. Each has its own kernels to compile or choose, and own graph."""
    return [sampler.start(range(size)) for size in {min(count, sampler.batch_size), count % sampler.batch_size} - {0}]


def _measure_one(sampler: Sampler, setting: Setting, count: int, reference: "Reference", firsts: list[Start]) -> Point:
    integrator = sampler.integrator(setting, count)
    for first in firsts:
        integrator.warm_up(first.x0, first.cond)  # before the clock starts

    def work(chunk: range, report: Report) -> tuple[Tensor, Tensor, Tensor, float]:
        start = sampler.start(chunk)
        began = time.perf_counter()
        solution = integrator(start.x0, start.cond, report)
        x = solution.x.cpu()
        seconds = time.perf_counter() - began
        errors = (x - reference.solve(start)["x"]).square().flatten(1).mean(1)
        return errors, solution.nfe.cpu(), x[:_SAMPLES_SHOWN].clone(), seconds

    error, nfe, shown, total_seconds = Mean(), Mean(), torch.empty(0), 0.0
    for errors, evaluations, x, seconds in spread(work, count, sampler.batch_size, str(setting)):
        error.add(errors[errors.isfinite()])
        nfe.add(evaluations)
        shown = shown if len(shown) else x
        total_seconds += seconds
    mse = error.value if error.count else None
    return Point(setting, nfe.value, mse, nfe.count - error.count, nfe.count / total_seconds, {}, shown)


class _WithOdometer(DerivedField):
    """The field on flat samples with one more coordinate, the distance travelled. No trajectory need be kept."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler.velocity)
        self.shape = sampler.config.sample_shape

    def forward(self, state: Tensor, t: Tensor, *cond: Tensor) -> Tensor:
        v = self.field(state[:, :-1].unflatten(1, self.shape), t, *cond).flatten(1)
        return torch.cat([v, v.norm(dim=1, keepdim=True)], dim=1)


class Reference:
    """The near-exact midpoint solutions that solvers are judged against, kept on disk a batch at a time."""

    def __init__(self, sampler: Sampler, nfe: int = REFERENCE_NFE) -> None:
        self._integrator = Integrator(_WithOdometer(sampler), "midpoint", nfe=nfe)
        field, request, one = sampler.field, sampler.request, sampler.start(range(1))
        # Weights do not tell of a user's code, which one velocity does.
        models, t = [field, *filter(None, [request.guide])], one.x0.new_full(one.indices.shape, 0.5)
        velocity = torch.cat([model(one.x0, t, one.cond) for model in models])
        identity = digest(sampler.velocity.state_dict() | {"velocity": velocity}), field.config.model, field.config.flow
        self._key = identity, field.precision, field.kernels, request.guidance, request.guidance_interval, nfe
        self._held: dict[str, Tensors] = {}  # where no cache can be written, each setting would solve them all again

    def solve(self, start: Start, report: Report | None = None) -> Tensors:
        """`x` at the data end, and `straightness`: the distance from start to end over the distance travelled."""

        def compute() -> Tensors:
            x0 = start.x0.flatten(1)
            end = self._integrator(nn.functional.pad(x0, (0, 1)), start.cond, report).x
            x, travelled = end[:, :-1], end[:, -1]
            straightness = ((x - x0).norm(dim=1) / travelled).where(travelled != 0, 1.0)
            return {"x": x.reshape(start.x0.shape).cpu().contiguous(), "straightness": straightness.cpu()}

        inputs = {"x0": start.x0} | ({} if start.cond is None else {"cond": start.cond})
        name = digest(inputs)
        solved = self._held.get(name) or cached("reference", (self._key, start.x0.shape, name), compute)
        if len(self._held) * start.x0.nbytes < _REFERENCE_BYTES_HELD:
            self._held[name] = solved
        return solved
