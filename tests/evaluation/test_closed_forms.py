"""The whole way from a network's output to samples, bpd and sweeps, on fields whose answers are known."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import fmengine
from fmengine.data import open_dataset
from fmengine.evaluation.likelihood import measure_bpd
from fmengine.evaluation.sampler import Request, Sampler, Setting
from fmengine.evaluation.sweep import measure, settings
from fmengine.flow import build_objective
from oracles import Mixture

METHODS = ["fm-ot", "fm-diffusion", "score-matching", "scoreflow", "ddpm"]
STD = 0.25
PIXELS = ("data.image_size=4", "flow.sigma_min=0")


def gaussian_field(x, t):
    """Carries N(0, 1) to N(0, STD²) along the OT path."""
    t = t.view(-1, 1, 1, 1)
    return x * (t * STD**2 - (1 - t)) / ((t * STD) ** 2 + (1 - t) ** 2)


def exact_model(as_trained, *settings):
    objective = build_objective(fmengine.load_config("checkerboard", settings).flow)
    mixture = Mixture(objective.path)
    return mixture, as_trained(mixture.network(objective.prediction), *settings, preset="checkerboard")


@pytest.mark.parametrize(
    "settings",
    [[f"flow.method={method}"] for method in [*METHODS, "fm-ve"]]
    + [["flow.method=fm-custom", "flow.mu=sin(pi*t/2)", "flow.sigma=3*cos(pi*t/2)"]],
    ids=lambda settings: settings[0],
)
def test_samples_have_the_mixtures_moments(as_trained, settings):
    mixture, field = exact_model(as_trained, *settings)
    x = torch.cat(
        [chunk.x for chunk in Sampler(field, Request(), 8192).draw(Setting.choose(tolerance=1e-4), 8192)]
    ).double()
    mean = mixture.weights @ mixture.means
    second = (mixture.means.T * mixture.weights) @ mixture.means + torch.eye(2) * (mixture.weights @ mixture.stds**2)
    torch.testing.assert_close(x.mean(0), mean, atol=0.035, rtol=0)
    torch.testing.assert_close(x.T @ x / len(x), second, atol=0.04, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_every_methods_log_density_is_the_closed_form(as_trained, method):
    mixture, field = exact_model(as_trained, f"flow.method={method}")
    x = mixture.draw(64, torch.Generator().manual_seed(0)).float()
    result = fmengine.log_likelihood(field, x, trace="exact")
    start, end = (torch.full((64,), t) for t in field.time_range)
    # The VP path only nears N(0, I) at t = 0. The flow's own density differs by exactly that gap.
    gap = torch.distributions.Normal(0, 1).log_prob(result.noise).sum(1) - mixture.log_prob(result.noise, start)
    assert (result.log_prob - gap - mixture.log_prob(x, end)).abs().max() < 1e-3


@pytest.fixture
def gaussian_images(tmp_path):
    values = STD * np.random.default_rng(0).normal(size=(40, 4, 4, 3))
    pixels = np.floor((values + 1) * 128).clip(0, 255).astype(np.uint8)
    np.save(tmp_path / "gaussian.npy", pixels)
    mass = stats.norm.cdf((pixels + 1.0) / 128 - 1, scale=STD) - stats.norm.cdf(pixels / 128 - 1, scale=STD)
    return open_dataset(tmp_path / "gaussian.npy"), -np.log2(mass).mean((1, 2, 3))


def test_bpd_is_the_code_length_of_a_known_density(as_trained, gaussian_images):
    dataset, bits = gaussian_images
    result = measure_bpd(as_trained(gaussian_field, *PIXELS), dataset, k=16, batch_size=50)
    assert result.bpd == pytest.approx(bits.mean(), abs=2e-4)
    assert result.stderr == pytest.approx(stats.sem(bits), rel=0.01)
    assert result.bpd < result.bpd_k1 < result.bpd + 2e-4
    assert (result.n, result.k, result.probes) == (40, 16, 1)


def test_bpd_does_not_depend_on_the_batch_size(as_trained, gaussian_images):
    field = as_trained(lambda x, t: gaussian_field(x, t) + 0.3 * x.flip(2).sin(), *PIXELS)
    small, large = (measure_bpd(field, gaussian_images[0], 9, k=2, batch_size=size) for size in (2, 64))
    assert small.bpd == pytest.approx(large.bpd, abs=1e-6)


def test_sweep_errors_are_those_of_eulers_product(as_trained):
    sampler = Sampler(as_trained(gaussian_field, *PIXELS), Request(), batch_size=3)
    result = measure(sampler, settings(["euler", "rk4"], [4, 10, 40], []), 8, reference_nfe=400)
    power = sampler.start(range(8)).x0.square().mean().item()
    for point in result.points[:3]:
        steps = point.setting.options.nfe
        rates = gaussian_field(1.0, torch.arange(steps) / steps).flatten()
        assert point.mse == pytest.approx(power * ((1 + rates / steps).prod().item() - STD) ** 2, rel=0.01)
    assert [str(point.setting) for point in result.points[3:]] == ["rk4 at 4 NFE", "rk4 at 40 NFE"]
    assert str(result.cheapest(1e-6).setting) == "rk4 at 40 NFE"
    # Every point moves along one line: in to the path's narrowest spread, then out again.
    narrowest = STD / math.hypot(1, STD)
    assert result.straightness == pytest.approx((1 - STD) / (1 + STD - 2 * narrowest), abs=1e-3)


def test_a_cached_reference_is_used_for_the_same_weights_only(as_trained):
    calls = []
    field = as_trained(lambda x, t: calls.append(1) or x * 0 + field.network.anchor, *PIXELS)

    def evaluations():
        calls.clear()
        (point,) = measure(Sampler(field, Request(seed=7)), [Setting.choose("euler", 2)], 2, reference_nfe=50).points
        assert point.mse < 1e-10
        return len(calls)

    assert evaluations() == evaluations() + 50
    field.network.anchor.data += 1
    assert evaluations() == 54
    field.precision = "fp8"  # whose weights are bf16's
    assert evaluations() == 54
