"""Fréchet distances and the Inception Score of image sets."""

import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmengine import rng
from fmengine.data import Dataset, open_dataset
from fmengine.errors import FmengineError
from fmengine.evaluation.cache import Tensors, cached
from fmengine.evaluation.features import Features, load_features
from fmengine.evaluation.sampling import Sampler, Solver, read_all
from fmengine.evaluation.spread import Report, spread
from fmengine.evaluation.statistics import Gaussian, InceptionScore, Moments, frechet_distance

_BATCH_SIZE = 32
_CHUNK_SIZE = 512

Images = Callable[[range, Report], tuple[Tensor, Tensor]]
"""The numbers and the uint8 images of a chunk."""


def score_files(samples: str | Path, reference: str | Path, features_name: str, device: torch.device) -> dict[str, Any]:
    dataset = open_dataset(samples)
    features, target = open_reference(reference, dataset.sample_shape[-1], features_name, device)
    return _score(_reader(dataset, features), len(dataset), _CHUNK_SIZE, features, target)


def open_reference(path: str | Path, size: int, features_name: str, device: torch.device) -> tuple[Features, Gaussian]:
    """Reference images are cropped and resized to the samples' size, as in training."""
    source = (stored_statistics(path) if features_name == "inception" else None) or open_dataset(path, size, 3)
    features = load_features(features_name, device)
    return features, source if isinstance(source, Gaussian) else describe(source, features)


def score_model(sampler: Sampler, solver: Solver, count: int, features: Features, target: Gaussian) -> dict[str, Any]:
    """Sample and score in one stream, with nothing written."""
    count = sampler.available(count)
    integrator = sampler.integrator(solver, count)

    def images(chunk: range, report: Report) -> tuple[Tensor, Tensor]:
        drawn = sampler.solve(integrator, chunk, report)
        return drawn.indices, drawn.x

    return _score(images, count, sampler.chunk_size(solver), features, target)


def describe(dataset: Dataset, features: Features) -> Gaussian:
    """A reference set's statistics, computed once."""

    def compute() -> Tensors:
        gaussian, _ = _gather(_reader(dataset, features), len(dataset), _CHUNK_SIZE, features, "Reference features")
        return {"mean": gaussian.mean, "covariance": gaussian.covariance, "count": torch.tensor(gaussian.count)}

    # A large set's fingerprint samples its content, so an edit to any one file must show in the key as well.
    edits = sum(
        hash((file.st_size, file.st_mtime_ns)) for file in map(os.stat, filter(os.path.exists, dataset.source_files()))
    )
    found = cached("statistics", (dataset.fingerprint, edits, features.identity), compute, together=True)
    return Gaussian(found["mean"], found["covariance"], int(found["count"]))


def stored_statistics(path: str | Path) -> Gaussian | None:
    """ADM's and pytorch-fid's reference files hold the whole set's Inception statistics as `mu` and `sigma`."""
    if not zipfile.is_zipfile(path):
        return None
    with np.load(path) as arrays:
        if not {"mu", "sigma"} <= set(arrays.files):
            return None
        mean, covariance = (torch.from_numpy(arrays[name]).double() for name in ("mu", "sigma"))
    if covariance.shape != (2048, 2048) or mean.shape != (2048,):
        raise FmengineError(f"{path} has statistics of shape {list(mean.shape)}, not Inception's 2,048. Give images.")
    return Gaussian(mean, covariance)


def _score(images: Images, count: int, chunk_size: int, features: Features, target: Gaussian) -> dict[str, Any]:
    gaussian, inception = _gather(images, count, chunk_size, features, "Scoring")
    scores = {features.metric: frechet_distance(gaussian, target)}
    if inception:
        scores["inception_score"], scores["inception_score_std"] = inception.mean_and_std()
    return scores | {"features": features.name, "n_samples": gaussian.count, "n_reference": target.count}


def _gather(
    images: Images, count: int, chunk_size: int, features: Features, label: str
) -> tuple[Gaussian, InceptionScore | None]:
    def work(chunk: range, report: Report) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        indices, x = images(chunk, report)
        batches = zip(indices.cpu().split(_BATCH_SIZE), x.split(_BATCH_SIZE), strict=True)
        return [(numbers, *features(batch)) for numbers, batch in batches if len(batch)]

    # Shuffled, since a split that held few classes would score low.
    splits = rng.keys(0, "splits", 0, torch.arange(count)).argsort() % InceptionScore.SPLITS
    moments, inception = Moments(), None
    for batches in spread(work, count, chunk_size, label):
        for indices, rows, logits in batches:
            moments.add(rows.to(features.device))
            if logits is not None:
                inception = inception or InceptionScore()
                inception.add(logits, splits[indices])
    return moments.gaussian(), inception


def _reader(dataset: Dataset, features: Features) -> Images:
    def images(chunk: range, _: Report) -> tuple[Tensor, Tensor]:
        batch = read_all(dataset, torch.arange(chunk.start, chunk.stop), features.device)
        return batch.indices, batch.x

    return images
