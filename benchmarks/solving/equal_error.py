"""The fewest evaluations in which each side's solvers bring a trained model's samples within one 8-bit level."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import fmengine
import jpegs
from fmengine.ode import Integrator, SolverFitter
from fmengine.precision import full_float32
from fmengine.training import train
from harness import DEVICE, Row
from solving.libraries import Field

ONE_LEVEL = 2 / 255  # RMS, with pixels from −1 to 1
MOST_STEPS = 64
TORCHDIFFEQ_FIXED = ("midpoint", "heun2", "heun3", "rk4", "explicit_adams", "euler")
TORCHDIFFEQ_ADAPTIVE = ("bosh3", "dopri5")
TOLERANCES = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)

Attempt = Callable[[], tuple[Tensor, int]]  # the samples, and the evaluations that each cost
Ladder = Iterator[Attempt]  # one solver at ever higher effort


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


def compare_on(run: Path, samples: int) -> list[Row]:
    field = fmengine.load(run, DEVICE)
    noise = torch.randn(5 * samples, *field.config.sample_shape, generator=torch.Generator().manual_seed(0))
    x0, x0_to_fit = (field.prior_std * noise.to(DEVICE)).split([samples, 4 * samples])
    with full_float32():
        return compare(field, x0, x0_to_fit)


@torch.no_grad()
def compare(field: Field, x0: Tensor, x0_to_fit: Tensor, error: float = ONE_LEVEL) -> list[Row]:
    """For each side, its cheapest solver that is within `error` of an accurate solution."""
    start, end = getattr(field, "time_range", (0.0, 1.0))
    ends = x0.new_tensor([start, end])
    reference, _ = _torchdiffeq(field, x0, ends, "dopri5", atol=1e-5, rtol=1e-5)
    sides = {"ours": _our_ladders(field, x0, x0_to_fit), "torchdiffeq": _their_ladders(field, x0, ends)}
    return [{"library": side, **_cheapest(ladders, reference, error)} for side, ladders in sides.items()]


def _cheapest(ladders: dict[str, Ladder], reference: Tensor, most_error: float) -> Row:
    best: Row = {}
    for solver, ladder in ladders.items():
        for attempt in ladder:
            x, nfe = attempt()
            if nfe >= best.get("nfe", math.inf):
                break
            if (error := (x - reference).square().mean().sqrt().item()) <= most_error:
                best = {"solver": solver, "nfe": nfe, "error": error}
                break
    if not best:
        raise RuntimeError(f"none of {', '.join(ladders)} comes within {most_error:.2g}")
    return best


def _our_ladders(field: Field, x0: Tensor, x0_to_fit: Tensor) -> dict[str, Ladder]:
    fitter = cache(partial(SolverFitter, field, x0_to_fit))

    def attempt(solver: str, nfe: int) -> tuple[Tensor, int]:
        return Integrator(field, fitter().fit(nfe) if solver == "fitted" else solver, nfe=nfe)(x0).x, nfe

    def ladder(solver: str) -> Ladder:
        return (partial(attempt, solver, nfe) for nfe in range(2, MOST_STEPS + 1))

    return {solver: ladder(solver) for solver in ("multistep", "fitted")}


def _their_ladders(field: Field, x0: Tensor, ends: Tensor) -> dict[str, Ladder]:
    """flow_matching hands its solves to torchdiffeq. It takes any grid, so it gets our cosine one too."""

    def on_grids(method: str, cosine: bool) -> Ladder:
        for steps in range(2, MOST_STEPS + 1):
            shares = torch.linspace(0, 1, steps + 1).to(ends)
            times = torch.lerp(ends[0], ends[1], (1 - torch.cos(math.pi * shares)) / 2 if cosine else shares)
            yield partial(_torchdiffeq, field, x0, times, method)

    def at_tolerances(method: str) -> Ladder:
        return (partial(_torchdiffeq, field, x0, ends, method, atol=each, rtol=each) for each in TOLERANCES)

    fixed = {
        method + ", cosine grid" * cosine: on_grids(method, cosine)
        for method in TORCHDIFFEQ_FIXED
        for cosine in (False, True)
    }
    return fixed | {method: at_tolerances(method) for method in TORCHDIFFEQ_ADAPTIVE}


def _torchdiffeq(field: Field, x0: Tensor, times: Tensor, method: str, **tolerances: float) -> tuple[Tensor, int]:
    from torchdiffeq import odeint

    calls = 0

    def derivative(t: Tensor, x: Tensor) -> Tensor:
        nonlocal calls
        calls += 1
        return field(x, t.clamp(times.min(), times.max()).expand(len(x)))  # an adaptive step may pass the end

    return odeint(derivative, x0, times, method=method, **tolerances)[-1], calls
