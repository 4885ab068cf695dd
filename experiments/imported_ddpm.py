"""A published DDPM, imported: our solvers beside diffusers' own, and our likelihood beside torchdiffeq's.

The references use diffusers' network and torchdiffeq, and nothing of ours but the noise. Each result is kept, so the
study can be stopped and resumed.
"""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor
from torchdiffeq import odeint

import fmengine
from fmengine import rng
from fmengine.data import open_dataset, read_batches
from fmengine.evaluation.fitted import fit_and_store, fitted_settings
from fmengine.evaluation.likelihood import BitsPerDim, choose_positions
from fmengine.evaluation.sampler import Request, Sampler
from fmengine.files import replacing
from study import print_table

MODEL, SHAPE = "google/ddpm-cifar10-32", (3, 32, 32)
TOLERANCE, REFERENCE_TOLERANCE = 1e-4, 1e-5  # for a likelihood, and for samples, which are far more sensitive
UNIPC, MULTISTEP, SINGLESTEP = "UniPCMultistep", "DPMSolverMultistep", "DPMSolverSinglestep"
TRAILING = {"timestep_spacing": "trailing"}
# UniPC as it comes, then leaders of a search on a linearised copy of the model, and two neighbours of the best.
SCHEDULERS: list[tuple[str, dict[str, Any]]] = [
    (UNIPC, {"final_sigmas_type": "zero"}),
    (UNIPC, TRAILING),
    (UNIPC, TRAILING | {"solver_order": 3}),
    (UNIPC, {"use_karras_sigmas": True, "solver_type": "bh1", "predict_x0": False}),
    (MULTISTEP, TRAILING),
    (SINGLESTEP, {"use_karras_sigmas": True, "solver_order": 3, "lower_order_final": True}),
    (UNIPC, {"use_karras_sigmas": True, "predict_x0": False}),
    (UNIPC, {"use_karras_sigmas": True, "predict_x0": False, "solver_order": 3, "solver_type": "bh1"}),
]


@functools.cache
def network() -> torch.nn.Module:
    unet = diffusers.UNet2DModel.from_pretrained(MODEL, low_cpu_mem_usage=False)
    return unet.eval().requires_grad_(False).to(memory_format=torch.channels_last)


@functools.cache
def levels() -> Tensor:
    """Each step's z, where α² = exp(−z²)."""
    return (-diffusers.DDPMScheduler.from_pretrained(MODEL).alphas_cumprod.double().log()).sqrt()


def velocity(z: Tensor, x: Tensor) -> Tensor:
    """dx/dz of the probability flow."""
    step, sigma = np.interp(z.item() ** 2, levels() ** 2, range(len(levels()))), (-math.expm1(-(z.item() ** 2))) ** 0.5
    return z.item() * (network()(x, torch.tensor(float(step))).sample / sigma - x)


def integrate(slope: Callable[..., Any], start: Any, ends: Tensor, tolerance: float = TOLERANCE) -> Any:
    return odeint(slope, start, ends, atol=tolerance, rtol=tolerance, options={"step_t": ends[1:]})


def by_diffusers(name: str, settings: dict[str, Any], x: Tensor, nfe: int) -> Tensor:
    """It ends at step 0 as the reference does, unless told otherwise."""
    scheduler_class = getattr(diffusers, f"{name}Scheduler")
    scheduler = scheduler_class.from_pretrained(MODEL, **{"final_sigmas_type": "sigma_min"} | settings)
    scheduler.set_timesteps(nfe)
    for step in scheduler.timesteps:
        x = scheduler.step(network()(x, step).sample, step, x).prev_sample
    return x


def by_us(model: Path, solver: str, x: Tensor, nfe: int, fit_n: int) -> Tensor:
    field = fmengine.load(model, "cpu")
    if solver != "fitted":
        return fmengine.solve(field, x, solver=solver, nfe=nfe).x
    sampler = Sampler(field, Request())
    fit_and_store(model, sampler, [nfe], fit_n)  # as `sweep --fit` does
    (setting,) = (one for one in fitted_settings(sampler) if one.options.nfe == nfe)
    return sampler.integrator(setting, len(x))(x).x


def bpd_by_us(model: Path, data: Path, count: int) -> float:
    result = fmengine.likelihood(model, data, n=count, tol=TOLERANCE)
    assert isinstance(result, BitsPerDim)
    return result.bpd


def bpd_by_torchdiffeq(data: Path, count: int) -> Tensor:
    """On the images, the dequantising noise and the probes that `fmengine likelihood` draws."""
    dataset = open_dataset(data, 32, 3, held_out=True)
    (batch,) = read_batches(dataset, choose_positions(dataset, count, 0), count, torch.device("cpu"))
    within = rng.uniform(rng.keys(0, "likelihood", 0, batch.indices), batch.x.shape[1:]) - 0.5
    x = ((batch.x + within) / 127.5 - 1).permute(0, 3, 1, 2)
    probe = rng.signs(rng.keys(0, "probe", 0, batch.indices), SHAPE).float()

    def slope(z: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x = state[0].detach().requires_grad_()
        v = velocity(z, x)
        return v.detach(), (torch.autograd.grad(v, x, probe)[0] * probe).mean((1, 2, 3))

    path, volumes = integrate(slope, (x, torch.zeros(count)), levels()[[0, -1]])
    nats = (path[-1].square().mean((1, 2, 3)) + math.log(2 * math.pi)) / 2 - volumes[-1]
    return (nats + math.log(127.5)) / math.log(2)


def kept(file: Path, make: Callable[..., Any], *arguments: Any) -> Any:
    if not file.exists():
        result = make(*arguments)
        with replacing(file) as draft:
            torch.save(result, draft)
    return torch.load(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="lossless CIFAR-10, for the likelihood")
    parser.add_argument("--images", type=int, default=2, help="how many of them to use")
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--nfe", type=int, default=10)
    parser.add_argument("--solvers", nargs="*", default=["multistep", "fitted"], help="ours")
    parser.add_argument("--fit-n", type=int, default=32)
    parser.add_argument("--out", type=Path, default=Path("runs/study/imported_ddpm"), help="where results stay")
    arguments = parser.parse_args()
    out, nfe, seeds, count = arguments.out, arguments.nfe, arguments.seeds, arguments.images
    if not (model := out / "model").exists():
        fmengine.import_model(MODEL, model)

    noise = rng.normal(rng.keys(0, "sample", 0, torch.arange(seeds)), SHAPE)  # that of `fmengine sample`
    exact = kept(out / f"exact-{seeds}.pt", integrate, velocity, noise, levels()[[-1, 0]], REFERENCE_TOLERANCE)[-1]
    results = {}
    for index, (name, settings) in enumerate(SCHEDULERS):
        label = ", ".join([name, *(f"{key}={value}" for key, value in settings.items())])
        results[label] = kept(out / f"diffusers{index}-{nfe}-{seeds}.pt", by_diffusers, name, settings, noise, nfe)
    for solver in arguments.solvers:
        file = out / f"{solver}-{nfe}-{seeds}-{arguments.fit_n}.pt"
        results[f"ours, {solver}"] = kept(file, by_us, model, solver, noise, nfe, arguments.fit_n)
    errors = {label: (x - exact).square().mean((1, 2, 3)).sqrt() for label, x in results.items()}
    best = min(error.mean() for label, error in errors.items() if label.startswith(UNIPC))
    print_table(
        [f"Solver at {nfe} NFE", "RMS error", "Over UniPC's best", "For each seed"],
        (
            [label, f"{error.mean():.4f}", f"{error.mean() / best:.2f}", ", ".join(f"{one:.3f}" for one in error)]
            for label, error in errors.items()
        ),
    )
    if data := arguments.data:
        theirs = kept(out / f"bpd-torchdiffeq-{count}.pt", bpd_by_torchdiffeq, data, count).mean()
        ours = kept(out / f"bpd-{count}.pt", bpd_by_us, model, data, count)
        print(f"On {count} images: {ours:.4f} bits/dim, and {theirs:.4f} by torchdiffeq on diffusers' network.")
