"""Each side's cheapest way to samples within one 8-bit level, or as close as a student's, and its images a second."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import fmengine
import jpegs
from baselines import Setting
from fmengine.flow import JumpField
from fmengine.ode import Integrator, SolverFitter
from fmengine.precision import full_float32
from fmengine.store.models import Student, TrainedField
from fmengine.training import train
from fmengine.training.distill import student_config
from harness import DEVICE, Row
from solving import networks
from solving.libraries import Field

ONE_LEVEL = 2 / 255  # RMS, with pixels from −1 to 1
MOST_STEPS = 64
TORCHDIFFEQ_FIXED = ("midpoint", "heun2", "heun3", "rk4", "explicit_adams", "euler")
TORCHDIFFEQ_ADAPTIVE = ("bosh3", "dopri5")
TOLERANCES = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)

_COSINE = ", cosine grid"

Solve = Callable[[Tensor], tuple[Tensor, int]]  # from noise to samples, and the evaluations that each cost


def train_small_model(folder: Path, steps: int) -> Path:
    """`tiny` on patches of photographs. Random weights would not do: error depends on how a trained field bends."""
    data, run = folder / "patches.npy", folder / "patches"
    if not data.exists():
        np.save(data, _patches(jpegs.find_or_make(folder)[0]))
    quiet = ["eval.held_out_images=0", f"train.log_every={steps}", "kernels=reference", "precision=fp32"]
    train(fmengine.load_config("tiny", [f"data.path={data}", f"output_dir={run}", f"train.steps={steps}", *quiet]))
    return run


def _patches(folder: Path, count: int = 8192, side: int = 16, from_side: int = 48) -> np.ndarray:
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))[:128]
    images = [np.asarray(Image.open(file).convert("RGB").resize((from_side, from_side))) for file in files]
    places = np.random.default_rng(0).integers((len(images), from_side - side, from_side - side), size=(count, 3))
    return np.stack([images[which][top : top + side, left : left + side] for which, top, left in places])


def distil(run: Path, folder: Path, steps: int) -> Path:
    quiet = ["eval.held_out_images=0", f"train.log_every={steps}", "kernels=reference", "precision=fp32"]
    train(student_config(run, folder / "student", [f"train.steps={steps}", *quiet]))
    return folder / "student"


class Found(NamedTuple):
    """A way to sample, as plain data, with what it costs and its RMS error."""

    solver: str
    effort: Any
    """Steps, a tolerance, or a fitted solver."""
    nfe: int
    error: float

    def row(self, library: str) -> Row:
        return {"library": library, "solver": self.solver, "nfe": self.nfe, "error": self.error}


def search(run: Path, student: Path, samples: int) -> list[tuple[Found, Found]]:
    """Ours and flow_matching's cheapest: within one level, and then at each of the student's errors."""
    field, jumper = fmengine.load(run, DEVICE), fmengine.load(student, DEVICE)
    if jumper.config.distill.teacher_checksum != field.checksum:
        raise ValueError(f"{student} is not a student of {run}")
    x0, x0_to_fit = _noise(field, 5 * samples).split([samples, 4 * samples])
    with full_float32(), torch.no_grad():
        contest = Contest(field, x0, x0_to_fit)
        pairs = [(contest.ours(ONE_LEVEL), contest.theirs(ONE_LEVEL))]
        for nfe in (count for count in (1, 2, 4) if count <= jumper.config.distill.most_nfe):
            found = contest.judge(_ours, "student", nfe, jumper)
            pairs.append((found, contest.theirs(found.error)))
    return pairs


def timed(
    run: Path, student: Path, pairs: Sequence[Sequence[Found]], samples: int, repeats: int, compiled: bool
) -> list[Row]:
    """flow_matching runs on torchcfm's U-Net, and also on ours, which leaves only the evaluations that are saved."""
    field, jumper = fmengine.load(run, DEVICE), fmengine.load(student, DEVICE)
    setting = Setting(field.config, "sample", "fp32")  # torchcfm's are only timed: their weights are random
    unets = {"eager": networks.build("eager", setting), "our_unet": field}
    unets |= {"compiled": networks.build("compiled whole", setting)} if compiled else {}
    x0, rows = _noise(field, samples), [pairs[0][0].row("ours"), pairs[0][1].row("torchdiffeq")]
    for ours, theirs in pairs:
        contenders = {"ours": (ours.nfe, _ours(jumper if ours.solver == "student" else field, *ours[:2]))}
        contenders |= {name: (theirs.nfe, _theirs(unet, *theirs[:2])) for name, unet in unets.items()}
        rates = dict.fromkeys(contenders, 0.0)
        for _, (name, (nfe, solve)) in itertools.product(range(repeats), contenders.items()):
            with full_float32(), torch.no_grad():
                began = _clock()
                _, calls = solve(x0)  # on random weights, an adaptive solver makes another number of them
                rates[name] = max(rates[name], samples * calls / nfe / (_clock() - began))
        row: Row = {"ours": ours.solver, "nfe": ours.nfe, "rms": ours.error}
        row |= {"flow_matching": theirs.solver, "their_nfe": theirs.nfe, "their_rms": theirs.error}
        best = max(rates["eager"], rates.get("compiled", 0))
        row |= {"img_s": rates["ours"], "their_img_s": best, "speedup": rates["ours"] / best}
        rows.append(row | {f"over_{name}": rates["ours"] / rates[name] for name in unets})
    return rows


def _noise(field: TrainedField, count: int) -> Tensor:
    noise = torch.randn(count, *field.config.sample_shape, generator=torch.Generator().manual_seed(0))
    return field.prior_std * noise.to(DEVICE)


def _clock() -> float:
    """One thread's work is timed by its CPU seconds, which other jobs do not add to."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.process_time() if DEVICE.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


@torch.no_grad()
def compare(field: Field, x0: Tensor, x0_to_fit: Tensor, error: float = ONE_LEVEL) -> list[Row]:
    """For each side, its cheapest solver that is within `error` of an accurate solution."""
    contest = Contest(field, x0, x0_to_fit)
    return [contest.ours(error).row("ours"), contest.theirs(error).row("torchdiffeq")]


class Contest:
    """Each solver is a ladder of ever higher effort, climbed until it is close enough or dearer than the best."""

    def __init__(self, field: Field, x0: Tensor, x0_to_fit: Tensor) -> None:
        self._field, self._x0, self._x0_to_fit = field, x0, x0_to_fit
        self._reference, _ = _theirs(field, "dopri5", 1e-5)(x0)
        self._try_theirs = cache(partial(self.judge, _theirs))

    def judge(self, build: Callable[..., Solve], solver: str, effort: Any, field: Field | None = None) -> Found:
        x, nfe = build(field or self._field, solver, effort)(self._x0)
        return Found(solver, effort, nfe, (x - self._reference).square().mean().sqrt().item())

    def ours(self, error: float) -> Found:
        steps, fitter = range(2, MOST_STEPS + 1), SolverFitter(self._field, self._x0_to_fit)
        return _cheapest({"multistep": steps, "fitted": map(fitter.fit, steps)}, partial(self.judge, _ours), error)

    def theirs(self, error: float) -> Found:
        """flow_matching hands its solves to torchdiffeq. It takes any grid, so it gets our cosine one too."""
        grids = {"": range(1, MOST_STEPS + 1), _COSINE: range(3, MOST_STEPS + 1)}  # up to two steps they are the same
        fixed = {method + grid: steps for method in TORCHDIFFEQ_FIXED for grid, steps in grids.items()}
        return _cheapest({**fixed, **dict.fromkeys(TORCHDIFFEQ_ADAPTIVE, TOLERANCES)}, self._try_theirs, error)


def _cheapest(ladders: Mapping[str, Iterable[Any]], judge: Callable[[str, Any], Found], most_error: float) -> Found:
    best = None
    for solver, ladder in ladders.items():
        for effort in ladder:
            found = judge(solver, effort)
            if best and found.nfe >= best.nfe:
                break
            if found.error <= most_error:
                best = found
                break
    if not best:
        raise RuntimeError(f"none of {', '.join(ladders)} comes within {most_error:.2g}")
    return best


def _ours(field: Field, solver: str, effort: Any) -> Solve:
    nfe = effort["nfe"] if solver == "fitted" else effort
    if isinstance(field, Student):
        field, solver = JumpField(field, field.jumps(DEVICE), nfe), "euler"
    integrator = Integrator(field, effort if solver == "fitted" else solver, nfe=nfe)
    return lambda x0: (integrator(x0).x, nfe)


def _theirs(field: Field, solver: str, effort: float) -> Solve:
    from flow_matching.solver import ODESolver

    start, end = getattr(field, "time_range", (0.0, 1.0))
    options = {"atol": effort, "rtol": effort} if solver in TORCHDIFFEQ_ADAPTIVE else {}
    shares = torch.linspace(0, 1, 2 if options else int(effort) + 1)
    times = start + (end - start) * ((1 - torch.cos(math.pi * shares)) / 2 if solver.endswith(_COSINE) else shares)

    def solve(x0: Tensor) -> tuple[Tensor, int]:
        calls = 0

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            nonlocal calls
            calls += 1
            return field(x, t.clamp(start, end).expand(len(x)))  # an adaptive step may pass the end

        method = solver.removesuffix(_COSINE)
        return ODESolver(velocity).sample(x0, step_size=None, method=method, time_grid=times, **options), calls

    return solve
