"""`fmengine score`: Fréchet and kernel distances, precision, recall and the Inception Score of image sets."""

import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmengine import rng
from fmengine.data import Dataset
from fmengine.data.matching import open_pictures
from fmengine.errors import FmengineError
from fmengine.evaluation.features import Features, load_features
from fmengine.evaluation.runtime import Report, Tensors, cached, device_of, spread
from fmengine.evaluation.sampler import Sampler, Setting, read_all
from fmengine.evaluation.statistics import Gaussian, InceptionScore, Moments, compare_rows, frechet_distance
from fmengine.flow import Pixels
from fmengine.ranks import joined
from fmengine.store import TrainedField

_BATCH_SIZE = 32
_CHUNK_SIZE = 512
_MOST_ROWS = 10_000  # of each side, for precision and recall, whose cost grows with the square

Images = Callable[[range, Report], tuple[Tensor, Tensor]]
"""The numbers and the uint8 images of a chunk."""


def score(
    samples: Any, reference: Any, *, features: str = "inception", ignore_profiles: bool = False
) -> dict[str, Any]:
    """What the command does, with its options. Gives what `--json` prints."""
    profiles = "ignore" if ignore_profiles else "convert"
    with joined() as ranks:
        dataset = open_pictures(samples, None, colour_profiles=profiles)
        scoring = Scoring.open(reference, dataset.sample_shape, features, ranks.device, profiles)
        return scoring.of_images(_reader(dataset, scoring.features), len(dataset), _CHUNK_SIZE, thorough=True)


@dataclass(frozen=True)
class Scoring:
    features: Features
    target: Gaussian

    @classmethod
    def open(
        cls, reference: Any, shape: tuple[int, ...], features: str, device: torch.device, profiles: str
    ) -> "Scoring":
        """Reference images get the samples' size and channels, as in training."""
        stored = stored_statistics(reference) if features == "inception" else None
        source = stored or open_pictures(reference, shape, colour_profiles=profiles)
        network = load_features(features, device)
        return cls(network, source if isinstance(source, Gaussian) else describe(source, network, profiles))

    @classmethod
    def of_model(cls, field: TrainedField, reference: Any, features: str) -> "Scoring":
        require_pixels(field)
        profiles = field.config.data.colour_profiles
        return cls.open(reference, field.space.decoded_shape, features, device_of(field), profiles)

    def of_samples(self, sampler: Sampler, setting: Setting, count: int) -> dict[str, Any]:
        """Sample and score in one stream, with nothing written."""
        count = sampler.available(count)
        integrator = sampler.integrator(setting, count)

        def images(chunk: range, report: Report) -> tuple[Tensor, Tensor]:
            drawn = sampler.solve(integrator, chunk, report)
            return drawn.indices, drawn.x

        return self.of_images(images, count, sampler.chunk_size(setting, count))

    def of_images(self, images: Images, count: int, chunk_size: int, thorough: bool = False) -> dict[str, Any]:
        """`thorough` adds the scores that compare images one with another, unless the target is only statistics."""
        gaussian, inception = _gather(images, count, chunk_size, self.features, "Scoring")
        scores: dict[str, Any] = {self.features.metric: frechet_distance(gaussian, self.target)}
        if inception:
            scores["inception_score"], scores["inception_score_std"] = inception.mean_and_std()
        if thorough and gaussian.rows is not None and self.target.rows is not None:
            scores |= compare_rows(gaussian.rows, self.target.rows, "kid" if "fid" in scores else "kernel_distance")
        return scores | {"features": self.features.name, "n_samples": gaussian.count, "n_reference": self.target.count}


def require_pixels(field: TrainedField) -> None:
    if not isinstance(field.space, Pixels):
        raise FmengineError(f"A Fréchet distance needs a model of 8-bit images, and this one draws {field.space.name}.")


def describe(dataset: Dataset, features: Features, colour_profiles: str = "convert") -> Gaussian:
    """A reference set's statistics, computed once."""

    def compute() -> Tensors:
        gaussian, _ = _gather(_reader(dataset, features), len(dataset), _CHUNK_SIZE, features, "Reference features")
        return vars(gaussian) | {"count": torch.tensor(gaussian.count)}

    # A large set's fingerprint samples its content, so an edit to any one file must show in the key as well.
    edits = sum(
        hash((file.st_size, file.st_mtime_ns)) for file in map(os.stat, filter(os.path.exists, dataset.source_files()))
    )
    key = dataset.fingerprint, dataset.sample_shape, colour_profiles, edits, features.identity, _MOST_ROWS
    found = cached("statistics", key, compute, together=True)
    return Gaussian(found["mean"], found["covariance"], int(found["count"]), found["rows"])


def stored_statistics(path: Any) -> Gaussian | None:
    """ADM's and pytorch-fid's reference files hold the whole set's Inception statistics as `mu` and `sigma`."""
    if not isinstance(path, str | Path) or not zipfile.is_zipfile(file := os.path.expanduser(path)):
        return None
    with np.load(file) as arrays:
        if not {"mu", "sigma"} <= set(arrays.files):
            return None
        mean, covariance = (torch.from_numpy(arrays[name]).double() for name in ("mu", "sigma"))
    if covariance.shape != (2048, 2048) or mean.shape != (2048,):
        raise FmengineError(f"{path} has statistics of shape {list(mean.shape)}, not Inception's 2,048. Give images.")
    return Gaussian(mean, covariance)


def _gather(
    images: Images, count: int, chunk_size: int, features: Features, label: str
) -> tuple[Gaussian, InceptionScore | None]:
    def work(chunk: range, report: Report) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        indices, x = images(chunk, report)
        batches = zip(indices.cpu().split(_BATCH_SIZE), x.split(_BATCH_SIZE), strict=True)
        return [(numbers, *features(batch)) for numbers, batch in batches if len(batch)]

    # Shuffled, since a split that held few classes would score low.
    places = rng.keys(0, "splits", 0, torch.arange(count)).argsort()
    splits, moments, inception, kept = places % InceptionScore.SPLITS, Moments(), None, []
    for batches in spread(work, count, chunk_size, label):
        for indices, rows, logits in batches:
            moments.add(rows.to(features.device))
            kept.append(rows[places[indices] < _MOST_ROWS])
            if logits is not None:
                inception = inception or InceptionScore()
                inception.add(logits, splits[indices])
    return replace(moments.gaussian(), rows=torch.cat(kept)), inception


def _reader(dataset: Dataset, features: Features) -> Images:
    def images(chunk: range, _: Report) -> tuple[Tensor, Tensor]:
        batch = read_all(dataset, torch.arange(chunk.start, chunk.stop), features.device)
        return batch.indices, batch.x

    return images
