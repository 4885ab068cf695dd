import numpy as np
import pytest
import torch
from scipy import linalg, stats
from torch_fidelity.metric_isc import isc_features_to_metric

from fmengine.evaluation.statistics import InceptionScore, Mean, Moments, frechet_distance


def gaussian(rows):
    moments = Moments()
    for part in torch.from_numpy(rows).split(7):
        moments.add(part)
    return moments.gaussian()


@pytest.mark.parametrize("seed", range(3))
def test_streamed_frechet_distance_matches_scipy(seed):
    random = np.random.default_rng(seed)
    a, b = (random.normal(size=(200, 12)) @ random.normal(size=(12, 12)) + 1e6 for _ in range(2))
    ca, cb = np.cov(a.T), np.cov(b.T)
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(ca + cb - 2 * linalg.sqrtm(ca @ cb).real)
    assert frechet_distance(gaussian(a), gaussian(b)) == pytest.approx(expected, rel=1e-7)


def test_frechet_distance_with_fewer_images_than_features():
    rows = np.random.default_rng(0).normal(size=(5, 64))
    assert frechet_distance(gaussian(rows), gaussian(rows + 0.5)) == pytest.approx(64 * 0.25, abs=1e-6)


def test_inception_score_matches_torch_fidelity():
    logits = 3 * torch.randn(200, 20, generator=torch.Generator().manual_seed(0))
    score = InceptionScore()
    for indices in torch.arange(200).split(33):
        score.add(logits[indices], indices // 20)
    expected = isc_features_to_metric(logits, shuffle=False)
    assert score.mean_and_std() == pytest.approx((expected["inception_score_mean"], expected["inception_score_std"]))


def test_mean_and_standard_error():
    values, mean = torch.randn(50, generator=torch.Generator().manual_seed(0)).double(), Mean()
    for part in values.split(8):
        mean.add(part)
    assert (mean.value, mean.stderr) == pytest.approx((values.mean().item(), stats.sem(values.numpy())))
