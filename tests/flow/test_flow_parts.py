import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from fmengine import FmengineError, rng
from fmengine.config import FlowConfig
from fmengine.flow import Classes, FormulaPath, GuidedField, Objective, OTPath, Pixels, VelocityField, build_objective
from fmengine.flow.formula import Formula
from fmengine.resize import resize

KEYS = rng.keys(0, "test", 0, torch.arange(20_000))


def test_uniform_is_splitmix64():
    first_output_from_1234567 = 6457827717110365317  # the generator's published test vector
    low, high = (first_output_from_1234567 >> shift & (2**23 - 1) for shift in (0, 32))
    assert rng.uniform(torch.tensor([1234567]), (2,)).tolist() == [[(low + 0.5) / 2**23, (high + 0.5) / 2**23]]


def test_draws_have_their_distributions_and_are_independent():
    assert stats.kstest(rng.uniform(KEYS, (3,)).flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(rng.normal(KEYS, (3,)).flatten(), "norm").pvalue > 0.01
    assert rng.signs(KEYS).abs().eq(1).all()
    indices = torch.arange(20_000)
    neighbours = [
        (1, "test", 0, indices),
        (0, "other", 0, indices),
        (0, "test", 1, indices),
        (0, "test", 0, indices + 1),
    ]
    columns = [*rng.normal(KEYS, (3,)).T, rng.signs(KEYS, (4,))[:, 3], *(rng.normal(rng.keys(*n)) for n in neighbours)]
    assert (torch.stack(columns).corrcoef() - torch.eye(8)).abs().max() < 0.03


def test_a_samples_draws_do_not_depend_on_its_batch():
    assert torch.equal(
        rng.normal(KEYS[:50], (3, 5))[7:9], rng.normal(rng.keys(0, "test", 0, torch.tensor([7, 8])), (3, 5))
    )


@pytest.mark.parametrize("method", ["fm-ot", "ddpm"])
def test_time_distributions(method):
    objective = build_objective(
        FlowConfig(method=method, time_distribution="logit-normal", logit_mean=-0.5, logit_std=2)
    )
    end = objective.path.time_range[1]
    assert stats.kstest(torch.logit(objective.draw_time(KEYS) / end), stats.norm(-0.5, 2).cdf).pvalue > 0.01
    assert stats.kstest(objective.draw_time(KEYS, uniform=True) / end, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    "text", ["t**2 / (1 + t)", "-expm1(-3*t) * tanh(t)", "2**t - log(1 + t)", "(t - 2)**2", "exp(t**t)"]
)
def test_formula_slopes_match_finite_differences(text):
    t, formula = torch.linspace(0.1, 0.9, 9, dtype=torch.float64), Formula(text, "key")
    torch.testing.assert_close(
        formula(t)[1], (formula(t + 1e-6)[0] - formula(t - 1e-6)[0]) / 2e-6, atol=1e-7, rtol=1e-7
    )


@pytest.mark.parametrize(
    ("mu", "sigma", "message"),
    [
        ("t^2", "1 - t", "flow.mu='t\\^2'"),
        ("t", "open('x')", "flow.sigma=.*cannot use open"),
        ("t", "1 -", "flow.sigma"),
        ("1 - t", "t + 0.1", "from noise at t = 0"),
        ("t", "1 - 2*t", "positive"),
    ],
)
def test_bad_paths_are_refused(mu, sigma, message):
    with pytest.raises(FmengineError, match=message):
        FormulaPath(mu, sigma)


def test_a_formula_path_finds_its_range_and_prior():
    assert FormulaPath("t", "1 - t").time_range == (0, 1)
    assert FormulaPath("sqrt(t)", "sqrt(1 - t)").time_range == (1e-5, 1 - 1e-5)
    assert FormulaPath("1", "80 * (1 - t)").prior_std == 80


def test_every_pixel_dequantises_into_its_own_bin():
    images = torch.arange(256, dtype=torch.uint8).view(1, 16, 16, 1).expand(8, -1, -1, 3)
    space = Pixels((3, 16, 16))
    assert torch.equal(space.decode(space.encode(images)), images)
    within = (space.encode(images, KEYS[:8]).permute(0, 2, 3, 1) + 1) * 128 - images
    assert stats.kstest(within.flatten(), "uniform").pvalue > 0.01


def test_resizing_is_pillows_antialiased_bicubic():
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(image).resize((8, 8), Image.Resampling.BICUBIC)).astype(int)
    assert np.abs(resize(torch.from_numpy(image)[None], 8)[0].numpy() - expected).max() <= 1


def test_guidance_is_one_pass_and_keeps_to_its_interval():
    batches = []

    def network(x, t, labels):
        batches.append(len(x))
        return x + labels[:, None]

    guided = GuidedField(VelocityField(network, Objective(OTPath())), Classes(10, {}), scale=3.0, interval=(0.2, 0.6))
    v = guided(torch.zeros(3, 1), torch.tensor([0.1, 0.4, 0.9]), torch.tensor([1, 2, 3]))
    assert v.flatten().tolist() == [1, 10 + 3 * (2 - 10), 3]
    assert batches == [6]
