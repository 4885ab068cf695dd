"""A sweep's folder: its numbers and its pictures."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fmengine.errors import FmengineError
from fmengine.evaluation.plane import draw_plane
from fmengine.evaluation.plots import plot_strip, plot_sweeps
from fmengine.evaluation.sampling import Sampler
from fmengine.evaluation.sweep import Sweep
from fmengine.files import replacing


def run_names(runs: Sequence[str]) -> list[str]:
    """For each run, the shortest end of its path that tells all of them apart."""
    parts = [Path(run).resolve().parts[1:] for run in runs]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["-".join(path[-depth:]) for path in parts]
        if len(set(names)) == len(names):
            return names
    raise FmengineError("A run is named twice. Give each once.")


def draw_run(name: str, sampler: Sampler, sweep: Sweep, out: Path) -> None:
    if sampler.config.data.kind == "checkerboard":
        draw_plane(sampler, out / f"plane-{name}.png")
    else:
        plot_strip(sweep, out / f"strip-{name}.png")


def write_report(sweeps: Mapping[str, Sweep], settings: dict[str, Any], target_mse: float, out: Path) -> None:
    runs = {
        name: {
            "straightness": sweep.straightness,
            "cheapest": best.to_json() if (best := sweep.cheapest(target_mse)) else None,
            "points": [point.to_json() for point in sweep.points],
        }
        for name, sweep in sweeps.items()
    }
    with replacing(out / "sweep.json") as draft:
        draft.write_text(json.dumps({**settings, "target_mse": target_mse, "runs": runs}, indent=1))
    plot_sweeps(sweeps, out / "sweep.png")


def describe_sweep(name: str, sweep: Sweep, target_mse: float) -> str:
    scored = list(sweep.points[0].scores)
    lines = [
        f"{name}: straightness {sweep.straightness:.3f}",
        f"  {'setting':<28}{'NFE':>6}{'MSE':>10}{'img/s':>10}  " + "".join(scored),
    ]
    for point in sweep.points:
        mse = "failed" if point.mse is None else f"{point.mse:.1e}"
        notes = [f"{score:.2f}" for score in point.scores.values()] + [f"{point.failed} failed"] * bool(point.failed)
        lines.append(
            f"  {point.solver!s:<28}{point.nfe:>6.0f}{mse:>10}{point.images_per_second:>10.1f}  " + ", ".join(notes)
        )
    best = sweep.cheapest(target_mse)
    lines.append(f"  Cheapest under an MSE of {target_mse:g}: {best.solver if best else 'none of these'}")
    return "\n".join(map(str.rstrip, lines))
