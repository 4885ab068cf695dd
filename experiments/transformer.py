"""The transformer beside the U-Net at 32 px, against FLOPs and against seconds; and velocity beside data."""

import json
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

import fmengine
from fmengine.data import open_dataset
from fmengine.evaluation.features import load_features
from fmengine.evaluation.sampler import Request, Sampler, Setting, read_all
from fmengine.evaluation.scores import Scoring, describe
from fmengine.pictures import panels, save
from fmengine.ranks import Ranks
from fmengine.store import RunFolder
from fmengine.training.plan import make_plan
from study import Run, Study, print_table

SEED = 1
"""The transformer was tuned on seed 0."""
SCORED = 256
"""Samples, and held-out images that they are compared with."""
LARGE_PATCH = ("model.patch_size=8", "train.steps=500")
VARIANTS = {
    "U-Net": ("tiny-fast",),
    "Transformer": ("tiny-transformer",),
    "Patch 8, velocity": ("tiny-transformer", *LARGE_PATCH, "model.patch_gains=false"),
    "Patch 8, data": ("tiny-transformer", *LARGE_PATCH, "model.patch_gains=false", "flow.prediction=data"),
    "Patch 8, velocity, with gains": ("tiny-transformer", *LARGE_PATCH),
}


class Point(NamedTuple):
    step: int
    tflop: float
    seconds: float
    loss: float
    distance: float | None


def train(study: Study, preset: str, *settings: str) -> Run:
    """The preset's own training. Beside each row of metrics goes the CPU time since the last, evaluation included."""
    folder = study.out / ",".join([preset, "32px", *settings])
    data = [f"data.path={study.data}", f"data.held_out_path={study.held_out}", "data.image_size=32"]
    common = [*data, f"seed={SEED}", "eval.every=250", "eval.grid_images=0", f"output_dir={folder}"]
    common += ["train.keep_checkpoints=100"]
    last = time.process_time()

    def note_time(row: dict[str, float]) -> None:
        nonlocal last
        before, last = last, time.process_time()
        with (folder / "seconds.jsonl").open("a") as file:
            print(json.dumps([row["step"], last - before]), file=file)

    if not (folder / "loss.png").exists():
        fmengine.fit(fmengine.load_config(preset, [*common, *settings]), callbacks=[note_time])
    return Run(folder, study.held_out)


@cache
def scoring(held_out: Path) -> Scoring:
    device, dataset = Ranks().device, open_dataset(held_out, 32)
    images = read_all(dataset, torch.arange(SCORED) * len(dataset) // SCORED, device).x.cpu()
    features = load_features("dinov2-small", device)
    return Scoring(features, describe(open_dataset(images), features))


def distance(run: Run, step: int) -> float:
    def measure() -> float:
        assert run.held_out
        sampler = Sampler(fmengine.load(RunFolder(run.folder).checkpoint(step)), Request())
        return scoring(run.held_out).of_samples(sampler, Setting.choose(nfe=20), SCORED)["frechet_distance"]

    return run.once(f"feature_distance_at_{step}", measure)


def curve(run: Run) -> list[Point]:
    """Every evaluation. The last checkpoint is scored, and the one nearest to halfway."""
    plan, saved = make_plan(fmengine.load_config(run.folder / "config.json")), RunFolder(run.folder).checkpoint_steps()
    seconds = dict(map(json.loads, (run.folder / "seconds.jsonl").read_text().splitlines()))
    scored = {plan.steps, min(saved, key=lambda step: abs(2 * step - plan.steps))}
    return [
        Point(
            step := int(row["step"]),
            step * plan.batch_size * plan.train_flops_per_image / 1e12,
            sum(taken for until, taken in seconds.items() if until <= step),
            row["held_out_loss"],
            distance(run, step) if step in scored else None,
        )
        for row in run.rows
        if "held_out_loss" in row
    ]


def draw(curves: dict[str, list[Point]], file: Path) -> None:
    figure, cells = panels(2, 2, 4.6, 3.2)
    costs = {"tflop": "training TFLOP", "seconds": "CPU seconds"}
    measures = {"loss": "held-out loss", "distance": "feature distance"}
    for axes, (measure, cost) in zip(cells, ((measure, cost) for measure in measures for cost in costs), strict=True):
        for name, points in curves.items():
            known = [(getattr(one, cost), getattr(one, measure)) for one in points if getattr(one, measure)]
            axes.plot(*zip(*known, strict=True), "o-", label=name, markersize=4)
        axes.set(xlabel=costs[cost], ylabel=measures[measure], xlim=(0, None))
        axes.grid(alpha=0.3)
    cells[0].legend()
    save(figure, file)


if __name__ == "__main__":
    chosen = Study.from_command_line(__doc__, needs_data=True)
    results = {name: curve(train(chosen, *variant)) for name, variant in VARIANTS.items()}
    draw({name: results[name] for name in ("U-Net", "Transformer")}, chosen.out / "transformer.png")
    print_table(
        ["Network", "Steps", "Training TFLOP", "CPU seconds", "Held-out loss", "Feature distance"],
        (
            [name, f"{one.step:,}", f"{one.tflop:.1f}", f"{one.seconds:.0f}", f"{one.loss:.4f}", f"{one.distance:.0f}"]
            for name, points in results.items()
            for one in points
            if one.distance
        ),
    )
