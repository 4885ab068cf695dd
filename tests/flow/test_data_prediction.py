"""flow.prediction=data against a mixture of Gaussians, whose field is known at every t."""

import pytest
import torch

from fmengine.config import FlowConfig
from fmengine.flow import Objective, VelocityField, build_objective
from fmengine.flow.objectives import NOISE_FLOOR
from fmengine.ode import log_likelihood
from oracles import Mixture

FLOWS = {
    "ot": {},
    "ot without noise at the end": {"sigma_min": 0},
    "vp": {"method": "fm-diffusion"},
    "cosine": {"method": "fm-custom", "mu": "sin(pi*t/2)", "sigma": "cos(pi*t/2)"},
}


@pytest.fixture(params=FLOWS.values(), ids=FLOWS)
def objective(request):
    return build_objective(FlowConfig(prediction="data", **request.param))


def best_network(mixture):
    """Tweedie's formula, with the noise taken to be no less than the floor. It is bounded up to t = 1."""

    def predict(x, t):
        c = mixture.path(t.double())
        score = torch.func.grad(lambda x: mixture.log_prob(x, t).sum())(x)
        floored = (x + (NOISE_FLOOR * c.alpha[:, None]) ** 2 * score) / c.alpha[:, None].clamp(min=0.5)
        return torch.where((c.sigma < NOISE_FLOOR * c.alpha)[:, None], floored, mixture.posterior_ends(x, t)[1])

    return predict


def times(objective):
    return objective.path.time_range[1] * (1 - torch.cat([torch.logspace(0, -6, 63), torch.zeros(1)]).double())


def test_a_bounded_network_gives_the_exact_field_up_to_the_end(objective):
    mixture, t = Mixture(objective.path), times(objective)
    x = mixture.draw(len(t), torch.Generator().manual_seed(0))
    assert best_network(mixture)(x, t).abs().max() < 3
    torch.testing.assert_close(objective.velocity(best_network(mixture), x, t), mixture.network("velocity")(x, t))


@pytest.mark.parametrize("time", [0.5, 0.97, 0.99])
def test_that_network_is_the_optimum_of_the_loss(time):
    """With the published clamp in the target too, the best gain on the floor's term would be (1 − t)²/0.05²."""
    objective, generator = build_objective(FlowConfig(prediction="data")), torch.Generator().manual_seed(0)
    mixture, gain = Mixture(objective.path), torch.ones((), dtype=torch.float64, requires_grad=True)
    x1 = mixture.draw(100_000, generator).repeat(2, 1)
    noise, t = torch.randn(100_000, 2, generator=generator).double(), torch.full((200_000,), time).double()

    def network(x, t):
        return torch.lerp(x / time, best_network(mixture)(x, t), gain)

    (slope,) = torch.autograd.grad(
        objective(network, torch.cat([noise, -noise]), x1, t).mean(), gain, create_graph=True
    )
    assert abs(slope / torch.autograd.grad(slope, gain)[0]) < 0.02  # Newton's step, on a parabola


def test_an_error_in_the_data_is_never_magnified_without_bound(objective):
    t = times(objective).float()
    floored, plain = (
        one.velocity(lambda x, t: torch.ones_like(x), torch.zeros(len(t), 1), t).abs()
        for one in (objective, Objective(objective.path, "data"))
    )
    assert floored.max() < 100 and plain[:-1].max() > 5000


def test_the_likelihood_is_the_true_density():
    objective = build_objective(FlowConfig(prediction="data"))
    mixture = Mixture(objective.path)
    x = mixture.draw(8, torch.Generator().manual_seed(0))
    found = log_likelihood(VelocityField(best_network(mixture), objective), x, trace="exact", atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(found.log_prob, mixture.log_prob(x, torch.ones(8)), atol=1e-3, rtol=0)


def test_the_trained_range_leaves_out_one_time_in_ten_thousand_at_each_end():
    objective = build_objective(FlowConfig(time_distribution="logit-normal", logit_mean=-0.8, logit_std=0.8))
    shares = torch.distributions.Normal(-0.8, 0.8).cdf(torch.tensor(objective.trained_range).double().logit())
    assert shares.tolist() == pytest.approx([1e-4, 1 - 1e-4], abs=2e-6)
    assert build_objective(FlowConfig()).trained_range == (0, 1)
