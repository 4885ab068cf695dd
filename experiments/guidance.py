"""What guidance by a run's own early checkpoint does to the checkerboard, and with --data to small images."""

from pathlib import Path

import torch

import fmengine
from fmengine.data import Checkerboard, open_dataset, read_batches
from study import Study, print_table

WEIGHTS, IMAGE_WEIGHTS, SEEDS = (1, 1.25, 1.5, 2, 3), (1, 1.5, 2.5), (0, 1)
IMAGE_STEPS, POINTS, SAMPLES, REFERENCE_IMAGES, NFE = 800, 8192, 256, 256, 40


def guided(run: Path, weight: float, count: int) -> torch.Tensor:
    drawn = fmengine.sample(run, n=count, nfe=NFE, guide=None if weight == 1 else run, guidance=weight)
    return torch.as_tensor(drawn.x)


def board_row(study: Study, seed: int) -> list[str]:
    run = study.points(f"seed={seed}").folder
    shares = (Checkerboard.log_density(guided(run, weight, POINTS)).isfinite().double().mean() for weight in WEIGHTS)
    return [str(seed), *(f"{share:.3f}" for share in shares)]


def image_row(study: Study, weight: float) -> list[str]:
    run = study.images("tiny-fast", f"train.steps={IMAGE_STEPS}").folder
    held_out = open_dataset(study.held_out, 16, held_out=True)
    (real,) = read_batches(held_out, torch.arange(REFERENCE_IMAGES) * len(held_out) // REFERENCE_IMAGES, len(held_out))
    scores = fmengine.score(guided(run, weight, SAMPLES), real.x, features="dinov2-small")
    shares = (f"{scores[name]:.2f}" for name in ("kernel_distance", "precision", "recall"))
    return [f"{weight:g}", f"{scores['frechet_distance']:.0f}", *shares]


if __name__ == "__main__":
    chosen = Study.from_command_line(__doc__, needs_data=False)
    if chosen.data:
        header = ["Weight", "Fréchet distance", "Kernel distance", "Precision", "Recall"]
        print_table(header, (image_row(chosen, weight) for weight in IMAGE_WEIGHTS))
    print_table(["Seed", *(f"Weight {weight:g}" for weight in WEIGHTS)], (board_row(chosen, seed) for seed in SEEDS))
