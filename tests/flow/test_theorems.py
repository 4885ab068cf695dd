import pytest
import torch
from scipy.integrate import quad

from fmengine import rng
from fmengine.config import FlowConfig
from fmengine.flow import Coefficients, FormulaPath, Objective, OTPath, VelocityField, VEPath, VPPath, build_objective
from fmengine.flow.objectives import target
from oracles import Mixture

PATHS = {
    "ot": OTPath(0.01),
    "vp": VPPath(),
    "ve": VEPath(),
    "cosine": FormulaPath("sin(pi*t/2)", "cos(pi*t/2)"),
    "root": FormulaPath("t", "sqrt(1 - t**2)"),
}
every_path = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)


def points(count=64):
    generator = torch.Generator().manual_seed(0)
    x0, x1 = torch.randn(2, count, 2, generator=generator, dtype=torch.float64)
    return x0, x1, torch.linspace(0.02, 0.98, count, dtype=torch.float64)


@every_path
def test_theorem_3_the_target_is_the_time_derivative_of_the_conditional_flow(path):
    x0, x1, t = points()
    x, slope = torch.func.jvp(
        lambda t: path(t).alpha * x1 + path(t).sigma * x0, (t[:, None],), (torch.ones(64, 1).double(),)
    )
    c = path(t[:, None])
    torch.testing.assert_close(target("velocity", c, x0, x1), slope)
    torch.testing.assert_close(c.d_sigma / c.sigma * (x - c.alpha * x1) + c.d_alpha * x1, slope)


@every_path
@pytest.mark.parametrize("prediction", ["velocity", "noise", "score", "data"])
def test_theorem_1_the_marginal_field_solves_the_continuity_equation(path, prediction):
    mixture = Mixture(path)
    x, _, t = (value.requires_grad_() for value in points())
    v = VelocityField(mixture.network(prediction), Objective(path, prediction))(x, t)
    score, rate = torch.autograd.grad(mixture.log_prob(x, t).sum(), (x, t))
    divergence = sum(torch.autograd.grad(v[:, i].sum(), x, retain_graph=True)[0][:, i] for i in range(2))
    torch.testing.assert_close(rate, -divergence - (v * score).sum(1), atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("method", ["fm-ot", "fm-diffusion", "ddpm", "score-matching", "fm-ve"])
def test_theorem_2_conditional_and_marginal_losses_have_one_gradient(method):
    objective = build_objective(FlowConfig(method=method))
    mixture, count = Mixture(objective.path), 200_000
    weight = torch.tensor([[0.5, -1.0], [2.0, 0.3]], dtype=torch.float64, requires_grad=True)
    seen = {}

    def network(x, t):
        seen.update(x=x, t=t, output=x.tanh() @ weight)
        return seen["output"]

    x1 = mixture.draw(count, torch.Generator().manual_seed(1))
    noise, time = (rng.keys(0, stream, 0, torch.arange(count)) for stream in ("noise", "time"))
    conditional = objective(network, rng.normal(noise, (2,)), x1, objective.draw_time(time)).mean()
    error = (seen["output"] - mixture.network(objective.prediction)(seen["x"], seen["t"])).square().mean(1)
    marginal = (error * (objective.weight(objective.path(seen["t"].double())) if objective.weight else 1)).mean()
    ours, theirs = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for loss in (conditional, marginal))
    assert conditional > marginal + 0.05
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_the_four_diffusion_methods_share_one_field():
    x, _, t = points()
    objectives = [
        build_objective(FlowConfig(method=m)) for m in ("fm-diffusion", "score-matching", "scoreflow", "ddpm")
    ]
    first, *others = (VelocityField(Mixture(o.path).network(o.prediction), o)(x, t) for o in objectives)
    for other in others:
        torch.testing.assert_close(other, first)


def test_loss_weights_are_table_1s():
    indices = torch.arange(32)

    def loss(method):
        objective = build_objective(FlowConfig(method=method))
        x0, t = rng.normal(rng.keys(3, "noise", 4, indices), (2,)), objective.draw_time(rng.keys(3, "time", 4, indices))
        return objective(lambda x, t: 0 * x, x0, torch.zeros(32, 2), t).double()

    s = 1 - build_objective(FlowConfig(method="ddpm")).draw_time(rng.keys(3, "time", 4, indices)).double()
    variance = torch.tensor([1 - torch.e ** -quad(lambda u: 0.1 + 19.9 * u, 0, end)[0] for end in s])
    torch.testing.assert_close(loss("score-matching"), loss("ddpm"), rtol=1e-5, atol=0)
    torch.testing.assert_close(loss("scoreflow"), loss("ddpm") * (0.1 + 19.9 * s) / variance, rtol=1e-5, atol=0)


def test_vp_noise_is_accurate_in_float32_at_the_data_end():
    t = torch.tensor([VPPath.time_range[1]])
    for single, double in zip(VPPath()(t), Coefficients(*VPPath()(t.double())), strict=True):
        torch.testing.assert_close(single.double(), double, rtol=1e-5, atol=0)
