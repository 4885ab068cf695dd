"""Both back ends of the solver's arithmetic against float64 formulas."""

import math
from types import SimpleNamespace

import pytest
import torch
from ode_fields import Mixture, noise

from fmengine import FmengineError, log_likelihood, solve
from fmengine.ode.solve import _check_kernels
from fmkernels.ode import StageSums, ops, row_dot

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
each_shape = pytest.mark.parametrize("shape", [(5,), (600, 2), (7, 3, 7), (2, 1024), (3, 3, 19, 19)])


@pytest.fixture(params=["reference", "triton"])
def backend(request, device):
    if (request.param, device) == ("triton", "cpu") and torch.cuda.is_available():
        pytest.skip("Triton is compiling, not interpreting")
    return request.param


@each_shape
@pytest.mark.parametrize("shared", [False, True])
def test_stage_sum_and_error_norm(device, backend, shape, shared):
    count = shape[0]
    # Windows into larger buffers, as when a batch has shrunk.
    slopes = noise(7, count + 3, *shape[1:]).to(device)[:5, :count]
    weights = noise(3, 5, count + 3).to(device)[..., 1 if shared else slice(count)]
    x = noise(*shape).flip(0).to(device)
    used = weights.view(3, 5, -1).expand(3, 5, count) * torch.ones(3, 5, device=device).tril(2)[..., None]
    totals = torch.einsum("sjn,jn...->sn...", used.double(), slopes.double())
    sums = StageSums(slopes, weights, backend)
    for stage, total in enumerate(totals):
        after = sums.add_to(stage, x)
        torch.testing.assert_close(after, (x + total).float())
    ratios = totals[-1] / (1e-3 + 1e-2 * torch.maximum(x.abs(), after.abs()))
    expected = ratios.reshape(count, -1).square().mean(1).sqrt().float()
    torch.testing.assert_close(sums.error_norm(x, after, 1e-3, 1e-2), expected, atol=1e-4, rtol=1e-5)
    assert sums.add_to(2, x, out=x) is x and torch.equal(x, after)


@each_shape
def test_row_dot(device, backend, shape):
    a, b = noise(2, *shape).to(device)
    expected = (a.double() * b).reshape(len(a), -1).sum(1).float()
    torch.testing.assert_close(row_dot(a, b, backend), expected, atol=1e-4, rtol=1e-5)


def test_a_nan_stays_in_its_own_sample(device, backend):
    x, slopes = noise(4, 3).to(device), noise(2, 4, 3).to(device)
    slopes[1, 2, 0] = math.nan
    sums = StageSums(slopes, x.new_ones(1, 2), backend)
    assert sums.error_norm(x, sums.add_to(0, x), 1e-5, 1e-5).isnan().tolist() == [False, False, True, False]


def test_a_whole_likelihood(device, backend):
    mixture = Mixture(std=1.0, device=device)
    x = mixture.draw(3)
    log_prob = log_likelihood(mixture, x, "exact", atol=1e-4, rtol=1e-4, batch_size=2, kernels=backend).log_prob
    torch.testing.assert_close(log_prob.double(), mixture.log_prob(x), atol=5e-3, rtol=0)


def test_mismatched_operands_are_refused(device):
    x = noise(4, 4).to(device)
    with pytest.raises(ValueError, match="contiguous"):
        row_dot(x, x.T)
    with pytest.raises(ValueError, match=r"not torch.float32 \[2, 4\]"):
        row_dot(x, x[:2])
    with pytest.raises(ValueError, match=r"\[stages, terms\] or"):
        StageSums(x, x[:1, :3])


@pytest.fixture
def launches(device, monkeypatch):
    """The names of the kernels launched, as in a new process. Those put in `broken` leave out a sample."""
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton is compiling, not interpreting")
    seen, launch = SimpleNamespace(names=[], broken=set()), ops.launch

    def noted(kernel, grid, *operands, **constants):
        seen.names.append(name := kernel.fn.__name__)
        launch(kernel, grid, *operands, **constants)
        if name in seen.broken:
            operands[1 if name == "stage_sum" else 2][-1] = 0

    monkeypatch.setattr(ops, "launch", noted)
    _check_kernels.cache_clear()
    return seen


@pytest.mark.parametrize("kernel", ["stage_sum", "squared_error", "probe_product"])
def test_a_wrong_kernel_is_named_before_the_field_is_called(device, launches, kernel):
    launches.broken.add(kernel)
    with pytest.raises(FmengineError, match=f"{kernel} is off by.*reference"):
        solve(lambda x, t: pytest.fail("the field was called"), noise(2, 2).to(device), kernels="triton")


def test_the_fields_kernels_reach_the_solver_and_are_checked_once(device, launches):
    def launched(its_own, **options):
        field.kernels = its_own
        launches.names.clear()
        solve(field, noise(2, 2).to(device), "euler", nfe=1, **options)
        return len(launches.names)

    field = Mixture(device=device)
    assert launched("reference") == launched("triton", kernels="reference") == 0
    assert launched("triton") > launched("triton") == 1
    launched(torch.nn.ModuleList())  # an attribute that only shares the name
