"""log p while sampling, a probe's own error, and what a backward pass through a solve says."""

import io
import math
import re

import pytest
import torch
import torchdiffeq

from fmengine import FmengineError, log_likelihood, solve
from fmengine.ode import DensityIntegrator

MATRIX = torch.randn(6, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64) / 3
NOISE = torch.randn(400, 6, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def linear(x, t):
    return x @ MATRIX.T


@pytest.mark.parametrize("options", [{}, {"solver": "rk4", "nfe": 80}])
def test_log_p_while_sampling_is_the_closed_forms(options):
    carried = torch.linalg.matrix_exp(MATRIX)
    exact = torch.distributions.MultivariateNormal(torch.zeros(6).double(), carried @ carried.T)
    drawn = DensityIntegrator(linear, "exact", **options)(NOISE[:8])
    torch.testing.assert_close(drawn.x, NOISE[:8] @ carried.T, atol=1e-4, rtol=0)
    torch.testing.assert_close(drawn.log_prob, exact.log_prob(drawn.x), atol=1e-4, rtol=0)


def test_the_probe_error_is_hutchinsons_variance():
    symmetric = (MATRIX + MATRIX.T) / 2
    expected = math.sqrt(2 * (symmetric.square().sum() - symmetric.diag().square().sum()) / 4)
    estimated = log_likelihood(linear, NOISE, probes=4)
    assert estimated.probe_error.square().mean().sqrt() == pytest.approx(expected, rel=0.07)
    assert (estimated.log_prob - log_likelihood(linear, NOISE, "exact").log_prob).std() == pytest.approx(expected, 0.1)


@pytest.mark.parametrize("ask", [lambda loss, _: loss.backward(), torch.autograd.grad])
def test_a_gradient_through_a_solve_gets_a_recipe_that_works(ask):
    x0 = NOISE[:3].clone().requires_grad_()
    with pytest.raises(FmengineError, match="torchdiffeq"):
        ask(log_likelihood(linear, x0).log_prob.sum(), x0)
    with pytest.raises(FmengineError) as refusal:
        ask(solve(linear, x0).x.square().mean(), x0)
    names = {"torchdiffeq": torchdiffeq, "torch": torch, "field": linear, "x0": x0}
    eval(re.search("`(.*?)`", str(refusal.value))[1], names).sum().backward()
    torch.testing.assert_close(x0.grad[0], torch.linalg.matrix_exp(MATRIX).sum(0), atol=1e-5, rtol=0)


def test_a_trainable_fields_samples_explain_themselves_and_are_otherwise_ordinary():
    layer = torch.nn.Bilinear(6, 1, 6).double()
    layer.forward = lambda x, t: torch.nn.Bilinear.forward(layer, x, t[:, None])
    x = solve(layer, NOISE[:3], "euler", nfe=2).x
    with pytest.raises(FmengineError, match="odeint"):
        x.sum().backward()
    torch.save(x, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == x.numpy().tolist()
    assert repr(x).startswith("tensor(") and f"{x.mean():.1f}"
    layer(x, torch.ones(3).double()).sum().backward()  # as data for more training
    assert layer.weight.grad.any()
