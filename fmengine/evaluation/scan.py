"""`fmengine sweep` with several guidance weights: a score for each, from the same noise."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmengine.evaluation.sampler import Request, Sampler, Setting
from fmengine.evaluation.scores import Scoring
from fmengine.pictures import as_text, panels, save
from fmengine.store import TrainedField

SOLVER_NAMES, NFES = ("multistep",), (40,)


def scan_guidance(
    field: TrainedField,
    request: Request,
    weights: Sequence[float],
    chosen: Sequence[Setting],
    scoring: Scoring,
    count: int,
    batch_size: int | None,
) -> dict[str, Any]:
    """At equal NFE, so that a weight of 1, which needs no guide, takes twice the steps."""
    samplers = {weight: Sampler(field, replace(request, guidance=weight), batch_size) for weight in weights}
    metric = scoring.features.metric
    points = [
        {"setting": str(setting), "guidance": weight, metric: scoring.of_samples(sampler, setting, count)[metric]}
        for setting in chosen
        for weight, sampler in samplers.items()
    ]
    return {"metric": metric, "scan": points, "best": min(points, key=lambda point: point[metric])}


def plot_scans(scans: Mapping[str, Any], file: Path) -> None:
    figure, (axes,) = panels(1, 1, 6.0, 3.8)
    for name, scan in scans.items():
        for setting in dict.fromkeys(point["setting"] for point in scan["scan"]):
            line = [(one["guidance"], one[scan["metric"]]) for one in scan["scan"] if one["setting"] == setting]
            axes.plot(*zip(*line, strict=True), "o-", markersize=4, label=as_text(f"{name}, {setting}"))
        axes.set(xlabel="guidance weight", ylabel="FID" if scan["metric"] == "fid" else "Fréchet distance")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    save(figure, file)
