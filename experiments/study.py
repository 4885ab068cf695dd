"""Small training runs and their measurements. Each is made once and kept, so a study can be stopped and resumed."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import fmengine
from fmengine.data import Checkerboard, open_dataset
from fmengine.evaluation.features import load_features
from fmengine.evaluation.likelihood import measure_bpd
from fmengine.evaluation.sampler import Request, Sampler, Setting
from fmengine.evaluation.scores import Scoring, describe
from fmengine.ranks import Ranks

IMAGE_STEPS = 800
POINTS = ("model.channels=256", "train.steps=4000", "train.learning_rate=0.005")
BPD_IMAGES = 48
SCORED_SAMPLES = 384
TOLERANCE = 1e-4
"""For images. A tenth of the paper's would double the cost."""


@dataclass(frozen=True)
class Run:
    folder: Path
    held_out: Path | None

    @property
    def rows(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def held_out_loss(self) -> float:
        return self.rows[-1]["held_out_loss"]

    def sampler(self) -> Sampler:
        return Sampler(fmengine.load(self.folder), Request())

    def bpd(self) -> float:
        def measure() -> float:
            field = self.sampler().field
            if self.held_out is None:
                return measure_bpd(field, Checkerboard(), 512).bpd
            return measure_bpd(field, open_dataset(self.held_out, 16), BPD_IMAGES, tolerance=TOLERANCE).bpd

        return self.once("bpd", measure)

    def nfe(self) -> float:
        def measure() -> float:
            chunks = self.sampler().draw(Setting.choose(), 16 if self.held_out else 256)
            return torch.cat([chunk.nfe for chunk in chunks]).double().mean().item()

        return self.once("nfe", measure)

    def feature_distance(self, samples: int) -> float:
        def measure() -> float:
            assert self.held_out
            features = load_features("dinov2-small", Ranks().device)
            target = describe(open_dataset(self.held_out, 16), features)
            return Scoring(features, target).of_samples(self.sampler(), Setting.choose(nfe=20), samples)[
                features.metric
            ]

        return self.once(f"feature_distance_{samples}", measure)

    def quality(self, samples: int = SCORED_SAMPLES) -> list[str]:
        return [f"{self.bpd():.3f}", f"{self.feature_distance(samples):.0f}", f"{self.nfe():.0f}"]

    def share_on_board(self) -> float:
        def measure() -> float:
            points = torch.cat([chunk.x for chunk in self.sampler().draw(Setting.choose(nfe=40), 4096)])
            return Checkerboard.log_density(points).isfinite().double().mean().item()

        return self.once("share_on_board", measure)

    def once(self, name: str, measure: Callable[[], float]) -> float:
        file = self.folder / f"{name}.txt"
        if not file.exists():
            file.write_text(repr(measure()))
        return float(file.read_text())


@dataclass(frozen=True)
class Study:
    out: Path
    data: Path | None
    held_out: Path | None

    @classmethod
    def from_command_line(cls, description: str | None, needs_data: bool) -> "Study":
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--out", type=Path, default=Path("runs/study"), help="where the runs are kept")
        parser.add_argument("--data", type=Path, required=needs_data, help="training images")
        parser.add_argument("--held-out", type=Path, required=needs_data, help="images never trained on")
        study = cls(**vars(parser.parse_args()))
        if (study.data is None) != (study.held_out is None):
            parser.error("--data and --held-out go together")
        return study

    def points(self, *settings: str) -> Run:
        return Run(self._train("checkerboard", settings, POINTS), None)

    def images(self, preset: str, *settings: str) -> Run:
        steps = IMAGE_STEPS // 2 if preset.endswith("-fast") else IMAGE_STEPS
        common = [f"train.steps={steps}", f"data.path={self.data}", f"data.held_out_path={self.held_out}"]
        return Run(self._train(preset, settings, [*common, "eval.held_out_images=2000"]), self.held_out)

    def _train(self, preset: str, settings: Sequence[str], common: Sequence[str]) -> Path:
        """A setting that only repeats the preset's value is left out of the name, so that studies share runs."""
        plain = fmengine.load_config(preset)
        changes = sorted(one for one in settings if fmengine.load_config(preset, [one]) != plain)
        folder = self.out / ",".join([preset, *changes])
        quiet = ["eval.every=1000000", "eval.grid_images=0", f"output_dir={folder}"]
        if not (folder / "loss.png").exists():
            fmengine.fit(fmengine.load_config(preset, [*common, *quiet, *changes]))
        return folder


def mean_and_spread(values: Iterable[float], digits: int) -> str:
    values = list(values)
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print("\n" + "\n".join("| " + " | ".join(line) + " |" for line in lines) + "\n", flush=True)
