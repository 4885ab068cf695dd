from pathlib import Path
from typing import Annotated

from typer import Option

import fmengine
from fmengine.cli import options


def sample(
    run: options.Run,
    out: Annotated[Path, Option(help="X.png for a picture, X.npz, or a folder.")],
    n: Annotated[
        int | None,
        Option(*options.COUNT_FLAGS, min=1, help="By default 64 images, 4,096 rows, or one for each condition."),
    ] = None,
    solver: Annotated[
        str | None, Option(help="dopri5 by default. With --nfe, the model's fitted solver or multistep.")
    ] = None,
    nfe: Annotated[
        int | None, Option(min=1, help="Evaluations a sample, for a fixed-step solver or a student.")
    ] = None,
    tol: Annotated[float | None, Option(help="An adaptive solver's tolerance; 1e-5 by default.")] = None,
    shift: Annotated[float, Option(help="Above 1, a fixed grid is finer near the noise.")] = 1.0,
    seed: options.Seed = 0,
    label: Annotated[str | None, Option(metavar="NAME", help="The class to draw; by default they take turns.")] = None,
    condition: options.Condition = None,
    originals: Annotated[
        str | None, Option(help="Super-resolution: shrink these, enlarge them, give PSNR and SSIM.")
    ] = None,
    inpaint: Annotated[str | None, Option(metavar="IMAGES", help="Repaint these where --mask is white.")] = None,
    mask: Annotated[str | None, Option(help="One picture for all the images, or one for each.")] = None,
    log_prob: Annotated[bool, Option("--log-prob", help="Add each sample's log p to the .npz.")] = False,
    guide: options.Guide = None,
    guidance: options.Guidance = 1.0,
    guidance_interval: options.GuidanceInterval = (0.0, 1.0),
    precision: options.Precision = "auto",
    kernels: options.Kernels = "auto",
    batch_size: options.BatchSize = None,
    overwrite: options.Overwrite = False,
    network: options.Network = None,
) -> None:
    """Draw samples from a trained model."""
    result = fmengine.sample(**options.with_network(locals()))
    options.say(
        f"Wrote {result.n:,} samples to {out} in {result.seconds:.1f} s "
        f"({result.solver}, {result.nfe:.0f} NFE, {result.precision})."
    )
    if result.psnr is not None:
        options.say(f"PSNR {result.psnr:.2f} dB" + ("" if result.ssim is None else f", SSIM {result.ssim:.4f}"))
    options.raise_if_failed(result.failed, "samples")
