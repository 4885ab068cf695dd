from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fmengine
from fmengine.cli import options


def sweep(
    runs: Annotated[list[str], Argument(help="Run folders or exports. A student is drawn with its teacher.")],
    out: Annotated[Path, Option(help="The folder for sweep.json and the pictures.")],
    n: Annotated[int, Option(*options.COUNT_FLAGS, min=1, help="Samples that the error is measured on.")] = 256,
    solver: Annotated[
        list[str] | None, Option(help="Repeatable; euler, midpoint, rk4, multistep and dopri5 by default.")
    ] = None,
    nfe: Annotated[list[int] | None, Option(min=1, help="Repeatable; 4, 8, 12, 20, 40 and 100 by default.")] = None,
    tol: Annotated[list[float] | None, Option(help="Repeatable; 1e-2, 1e-3 and 1e-5 by default.")] = None,
    error: Annotated[float, Option(min=0, help="Name the cheapest setting under this mean squared error.")] = 1e-4,
    reference_nfe: Annotated[int, Option(min=2, help="Midpoint evaluations of the reference solution.")] = 1000,
    score_against: Annotated[str | None, Option(help="Real images: also give each setting's Fréchet distance.")] = None,
    features: Annotated[str, Option(help="As for `fmengine score`.")] = "inception",
    score_n: Annotated[int, Option(min=2, help="Samples in each Fréchet distance.")] = 10_000,
    fit: Annotated[
        bool, Option("--fit", help="First fit a solver for each --nfe (10 by default) and store it with the model.")
    ] = False,
    fit_n: Annotated[int, Option(min=1, help="Reference solutions to fit to.")] = 256,
    seed: options.Seed = 0,
    guide: options.Guide = None,
    guidance: Annotated[
        list[float] | None, Option(help="The weight of guidance. Repeat it to score each weight instead of solvers.")
    ] = None,
    guidance_interval: options.GuidanceInterval = (0.0, 1.0),
    condition: options.Condition = None,
    precision: options.Precision = "auto",
    kernels: options.Kernels = "auto",
    batch_size: options.BatchSize = None,
    overwrite: options.Overwrite = False,
    network: options.Network = None,
) -> None:
    """Measure the error and speed of solvers and students."""
    report = fmengine.sweep(**options.with_network(locals()))
    for name, run in report["runs"].items():
        options.say(_describe_scan(name, run) if "scan" in run else _describe(name, run, error))
    options.say(f"Wrote {out / 'sweep.json'} and its pictures.")


def _describe_scan(name: str, run: dict[str, Any]) -> str:
    metric, best = run["metric"], run["best"]
    lines = [f"  {one['setting']:<28}{one['guidance']:>10g}{one[metric]:>18.2f}" for one in run["scan"]]
    verdict = f"  Best: --guidance {best['guidance']:g}, with {best['setting']}"
    return "\n".join([f"{name}:", f"  {'setting':<28}{'guidance':>10}{metric:>18}", *lines, verdict])


def _describe(name: str, run: dict[str, Any], target_mse: float) -> str:
    scored = [key for key in ("fid", "frechet_distance") if any(key in point for point in run["points"])]
    lines = [
        f"{name}: "
        + ("a student, against its teacher" if "teacher" in run else f"straightness {run['straightness']:.3f}"),
        f"  {'setting':<28}{'NFE':>6}{'MSE':>10}{'img/s':>10}  " + "".join(scored),
    ]
    for point in run["points"]:
        mse = "failed" if point["mse"] is None else f"{point['mse']:.1e}"
        notes = [f"{point[key]:.2f}" for key in scored if key in point] + [f"{point['failed']} failed"] * bool(
            point["failed"]
        )
        lines.append(
            f"  {point['setting']:<28}{point['nfe']:>6.0f}{mse:>10}{point['images_per_second']:>10.1f}  "
            + ", ".join(notes)
        )
    cheapest = run["cheapest"]["setting"] if run["cheapest"] else "none of these"
    lines.append(f"  Cheapest under an MSE of {target_mse:g}: {cheapest}")
    return "\n".join(map(str.rstrip, lines))
