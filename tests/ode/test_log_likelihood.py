import math

import pytest
import torch
from ode_fields import Mixture, noise, tiny_field
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fmengine import FmengineError, log_likelihood, solve
from fmengine.ode import LikelihoodEstimator, Status


def standard_log_prob(x):
    return torch.distributions.Normal(0, 1).log_prob(x).reshape(len(x), -1).sum(1)


@pytest.mark.parametrize(
    "mixture",
    [
        Mixture((), std=0.1),
        Mixture((2,), std=0.1),
        Mixture((2,), std=0.3, prior_std=5, dtype=torch.float64),
        Mixture((3, 2, 2), std=0.03),
    ],
)
def test_an_exact_trace_is_within_a_thousandth_of_a_nat_by_default(mixture):
    x = mixture.draw(64)
    result = log_likelihood(mixture, x, trace="exact")
    assert result.log_prob.dtype == x.dtype
    torch.testing.assert_close(result.log_prob.double(), mixture.log_prob(x), atol=1e-3, rtol=0)
    torch.testing.assert_close(solve(mixture, result.noise).x, x, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "method", [{"solver": "rk4", "nfe": 120}, {"solver": "multistep", "nfe": 120}, {"solver": "dopri8"}]
)
def test_other_solvers_give_the_likelihood_too(method):
    mixture = Mixture()
    x = mixture.draw(3)
    log_prob = log_likelihood(mixture, x, trace="exact", **method).log_prob
    torch.testing.assert_close(log_prob.double(), mixture.log_prob(x), atol=1e-3, rtol=0)


def test_hutchinson_is_unbiased_and_its_variance_falls_with_the_probes():
    mixture, draws = Mixture((4,), std=0.7), 2000
    x = mixture.means[:2].mean(0).expand(draws, 4)  # between two components, where the Jacobian is far from diagonal
    one, four = (log_likelihood(mixture, x, probes=probes).log_prob - mixture.log_prob(x) for probes in (1, 4))
    assert one.std() > 0.1
    for errors in (one, four):
        assert errors.mean().abs() < 3 * errors.std() / math.sqrt(draws)
    assert one.var() / four.var() == pytest.approx(4, rel=0.2)


def test_a_probe_follows_the_seed_and_the_samples_index_alone():
    mixture = Mixture((6,), std=1.0)
    x = noise(7, 6)
    whole = log_likelihood(mixture, x).log_prob
    streamed = torch.cat([each.log_prob for each in LikelihoodEstimator(mixture, batch_size=2).stream(x.split(3))])
    some = torch.tensor([5, 0, 3])
    torch.testing.assert_close(streamed, whole, atol=1e-3, rtol=0)
    torch.testing.assert_close(log_likelihood(mixture, x[some], indices=some).log_prob, whole[some], atol=1e-3, rtol=0)
    assert (log_likelihood(mixture, x, seed=1).log_prob - whole).abs().max() > 0.1


@pytest.mark.parametrize("trace", ["exact", "hutchinson"])
def test_cond_travels_with_its_sample_and_a_failure_spoils_no_other(trace):
    x, rates = noise(6, 3), torch.tensor([4, 0.1, math.nan, 2, 0, -1])
    result = log_likelihood(lambda x, t, rate: rate[:, None] * x, x, trace, cond=rates, batch_size=2)
    expected = standard_log_prob(x * (-rates.nan_to_num()).exp()[:, None]) - 3 * rates
    torch.testing.assert_close(result.log_prob, expected, atol=1e-3, rtol=0, equal_nan=True)
    assert result.status.tolist() == [0, 0, Status.NON_FINITE, 0, 0, 0]


DRIFT = nn.Parameter(torch.ones(()))


@pytest.mark.parametrize("trace", ["exact", "hutchinson"])
@pytest.mark.parametrize(
    ("field", "to_noise", "divergence"),
    [
        (lambda x, t: x, lambda x: x / math.e, 3),
        (lambda x, t: x.mul_(-1), lambda x: x * math.e, -3),
        (lambda x, t: torch.ones_like(x), lambda x: x - 1, 0),
        (lambda x, t: (2 * DRIFT * t)[:, None].expand_as(x), lambda x: x - 1, 0),
    ],
)
def test_degenerate_fields(field, to_noise, divergence, trace):
    x = noise(2, 3)
    with torch.inference_mode():
        log_prob = log_likelihood(field, x.clone(), trace).log_prob
    torch.testing.assert_close(log_prob, standard_log_prob(to_noise(x)) - divergence, atol=1e-3, rtol=0)


def test_a_field_that_hides_its_gradient_is_refused_rather_than_given_no_divergence():
    with pytest.raises(FmengineError, match="no gradient reaches x"):
        log_likelihood(torch.no_grad()(lambda x, t: (1 - t[:, None]) * x), noise(2, 3))


def test_weights_are_frozen_meanwhile_and_left_as_they_were():
    class Field(nn.Linear):
        def forward(self, x, t):
            trainable.append(self.weight.requires_grad)
            return super().forward(x)

    layer = Field(2, 2)
    trainable = []
    layer.bias.requires_grad_(False)
    log_likelihood(layer, noise(2, 2))
    with pytest.raises(RuntimeError):
        log_likelihood(layer, noise(2, 3))
    assert not any(trainable)
    assert layer.weight.requires_grad and layer.weight.grad is None and not layer.bias.requires_grad


def test_an_evaluation_of_the_unet_counts_at_most_2_1_forward_passes():
    field, x = tiny_field(), noise(1, 3, 16, 16)
    with FlopCounterMode(display=False) as forward:
        solve(field, x, "euler", nfe=1)
    with FlopCounterMode(display=False) as likelihood:
        log_likelihood(field, x, solver="euler", nfe=1)
    assert 1.8 < likelihood.get_total_flops() / forward.get_total_flops() <= 2.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trace": "russian roulette"}, "'hutchinson' or 'exact'"),
        ({"probes": 0}, "probes must be"),
        ({"probes": 10**9}, "probes can be at most 10,000"),
        ({"indices": torch.arange(3)}, "2 integers"),
        ({"time_range": (0, 0.5)}, "field's own time_range"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(FmengineError, match=message):
        log_likelihood(lambda x, t: x, noise(2, 2), **options)


def test_a_wide_sample_costs_what_one_of_its_elements_would():
    def field(x, t):
        return x * (30 * t[:, None]).cos()

    narrow, wide = (log_likelihood(field, torch.full((1, width), 0.5, dtype=torch.float64)) for width in (1, 1000))
    assert wide.nfe == narrow.nfe
    assert wide.log_prob.item() == pytest.approx(1000 * narrow.log_prob.item())
