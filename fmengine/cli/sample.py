from pathlib import Path
from typing import Annotated

from typer import Option

from fmengine.cli import options
from fmengine.errors import FmengineError


def sample(
    run: options.Run,
    out: Annotated[Path, Option(help="X.png for a grid, X.npz, or a folder of PNGs.")],
    n: Annotated[
        int | None, Option(*options.COUNT_FLAGS, min=1, help="64 by default, or every image to enlarge.")
    ] = None,
    solver: Annotated[
        str | None, Option(help="dopri5 by default. With --nfe, the model's fitted solver or multistep.")
    ] = None,
    nfe: Annotated[int | None, Option(min=1, help="Evaluations a sample, for a fixed-step solver.")] = None,
    tol: Annotated[float | None, Option(help="An adaptive solver's tolerance; 1e-5 by default.")] = None,
    shift: Annotated[float, Option(help="Above 1, a fixed grid is finer near the noise.")] = 1.0,
    seed: options.Seed = 0,
    label: Annotated[int | None, Option(help="The class to draw; by default they take turns.")] = None,
    guidance: options.Guidance = 1.0,
    guidance_interval: options.GuidanceInterval = (0.0, 1.0),
    images: options.Images = None,
    originals: Annotated[
        Path | None, Option(help="Super-resolution: shrink these, enlarge them, give PSNR and SSIM.")
    ] = None,
    precision: options.Precision = "auto",
    kernels: options.Kernels = "auto",
    batch_size: options.BatchSize = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw samples from a trained model."""
    from fmengine.evaluation.fitted import fitted_solver
    from fmengine.evaluation.generate import generate, open_images_to_enlarge
    from fmengine.evaluation.runtime import open_field
    from fmengine.evaluation.sampling import Request, Sampler, Solver
    from fmengine.ranks import joined

    if images and originals:
        raise FmengineError("Give --images or --originals, not both.")
    method = Solver.choose(None if solver == "fitted" else solver, nfe, tol, shift)
    with joined():
        field, precision_used = open_field(run, precision, method.tolerance, kernels)
        source = images or originals
        small = open_images_to_enlarge(field.config, source, bool(originals)) if source else None
        sampler = Sampler(field, Request(seed, label, guidance, guidance_interval, small), batch_size)
        if solver == "fitted" or (solver is None and shift == 1):
            method = fitted_solver(sampler, nfe, required=solver == "fitted") or method
        count = sampler.available(n or (len(small) if small else 64))
        result = generate(sampler, method, count, out, overwrite)
    options.say(
        f"Wrote {result.nfe.count:,} samples to {out} in {result.seconds:.1f} s "
        f"({method.name}, {result.nfe.value:.0f} NFE, {precision_used})."
    )
    if result.psnr.count:
        options.say(f"PSNR {result.psnr.value:.2f} dB, SSIM {result.ssim.value:.4f}")
    options.raise_if_failed(result.failed, "samples")
