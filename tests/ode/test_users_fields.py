"""Fields as users write them: each gets the right result, or is refused with the cause."""

import copy
import functools
from contextlib import contextmanager

import pytest
import torch
from ode_fields import Mixture, noise
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fmengine import FmengineError, log_likelihood, solve
from fmengine.ode import Integrator, fit_solver

TASKS = {
    "dopri5": lambda field, x: solve(field, x).x,
    "euler": lambda field, x: solve(field, x, "euler", nfe=2).x,
    "bosh3": lambda field, x: solve(field, x[:2], "bosh3", atol=1e-2, rtol=1e-2).x,
    "likelihood": lambda field, x: log_likelihood(field, x, "exact", atol=1e-3, rtol=1e-3).log_prob,
    "fit": lambda field, x: torch.tensor(fit_solver(field, x, 2)["weights"][-1]),
}


class Network(nn.Module):
    def __init__(self, *middle, width=3):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(width + 1, 32), *middle, nn.SiLU(), nn.Linear(32, width))

    def forward(self, x, t):
        return self.layers(torch.cat([x, t[:, None]], 1))


class Holder:
    def __init__(self, network):
        self.network = network

    def __call__(self, x, t):
        return self.network(x, t)


@pytest.mark.parametrize(
    ("task", "wrap"),
    [
        *((task, lambda network: network) for task in TASKS),
        *(("euler", wrap) for wrap in (Holder, functools.partial, lambda network: network.forward)),
    ],
)
def test_a_module_is_solved_in_eval_mode_and_put_back_as_it_was(task, wrap):
    network, x = Network(nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Dropout().eval()), noise(6, 3)
    before = copy.deepcopy(network)
    assert torch.equal(TASKS[task](wrap(network), x), TASKS[task](copy.deepcopy(network).eval(), x))
    assert [layer.training for layer in network.modules()] == [layer.training for layer in before.modules()]
    torch.testing.assert_close(network.state_dict(), before.state_dict(), atol=0, rtol=0)


def test_a_module_is_back_in_training_mode_between_a_streams_batches_and_after_an_error():
    network = Network(nn.Dropout())
    assert all(network.training for _ in Integrator(network).stream([noise(2, 3)] * 2))
    with pytest.raises(RuntimeError):
        solve(network, noise(2, 5))
    assert all(layer.training for layer in network.modules())


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("layer", "cause"), [(nn.Dropout(0.1), "random.*dropout"), (nn.BatchNorm1d(32), "batch norm")])
def test_a_closure_over_a_module_in_training_mode_is_refused(task, layer, cause):
    network = Network(layer).train()
    with pytest.raises(FmengineError, match=f"{cause}.*eval"):
        TASKS[task](lambda x, t: network(x, t), noise(6, 3))
    assert not getattr(layer, "running_mean", torch.zeros(1)).any()
    network.eval()
    assert TASKS[task](lambda x, t: network(x, t), noise(6, 3)).isfinite().all()


def test_a_kept_integrator_notices_a_return_to_training_mode():
    network = Network(nn.Dropout()).eval()
    integrator = Integrator(lambda x, t: network(x, t), "euler", nfe=2)
    integrator(noise(2, 3))
    network.train()
    with pytest.raises(FmengineError, match="random"):
        integrator(noise(2, 3))


def written_in(x, t):
    out = torch.zeros_like(x)
    out[:, 0].copy_(x[:, 1] - x[:, 1].mean())
    return out


ATTENTION = nn.MultiheadAttention(3, 1).eval()
GENERATOR = torch.Generator()
DEPENDENT = {
    "dropout that ignores the mode": ("random", lambda x, t: F.dropout(x, 0.1)),
    "noise that is nothing at first": ("random", lambda x, t: x + t[:, None] * torch.randn_like(x)),
    "an own generator": ("random", lambda x, t: x + 0.01 * torch.randn(x.shape, generator=GENERATOR)),
    "no running statistics": ("couples", Network(nn.BatchNorm1d(32, track_running_stats=False))),
    "a mean": ("couples", lambda x, t: x - t[:, None] * x.mean(0, keepdim=True)),
    "a norm": ("couples", lambda x, t: x / x.norm()),
    "a neighbour": ("couples", lambda x, t: x.roll(1, 0)),
    "a running sum": ("couples", lambda x, t: x.cumsum(dim=0)),
    "a write through a view": ("couples", written_in),
    "attention along the batch": ("couples", lambda x, t: ATTENTION(*[x[:, None]] * 3)[0][:, 0]),
    "one time for all": ("couples", lambda x, t: x * t[0]),
}


@pytest.mark.parametrize("count", [3, 8])
@pytest.mark.parametrize("name", DEPENDENT)
def test_a_field_that_is_random_or_couples_samples_is_refused(name, count):
    cause, field = DEPENDENT[name]
    with pytest.raises(FmengineError, match=cause):
        solve(field, noise(count, 3))


def test_doubt_alone_refuses_nothing():
    x0 = noise(4, 3)
    for field in (lambda x, t: x + 0 * torch.randn_like(x), lambda x, t: x.T.contiguous().T):
        torch.testing.assert_close(solve(field, x0).x, torch.e * x0, atol=1e-3, rtol=0)
    # On a fixed grid all samples do share one time.
    torch.testing.assert_close(solve(lambda x, t: 2 * x * t[0], x0, "rk4", nfe=40).x, torch.e * x0, atol=1e-3, rtol=0)


BRANCH = Network().eval().requires_grad_(False)
HIDING = {
    "detach": lambda x, t: -x + BRANCH(x.detach(), t),
    "data": lambda x, t: -x + 0.5 * x.data,
    "a fiftieth": lambda x, t: x + 0.02 * x.detach(),
    "no_grad": lambda x, t: -x + torch.no_grad()(BRANCH)(x, t),
    "one column": lambda x, t: BRANCH(torch.cat([x[:, :2], x[:, 2:].detach()], 1), t),
    "nothing at the data end": lambda x, t: x + (1 - t[:, None]) * x.detach().sin(),
    "numpy": lambda x, t: x + torch.from_numpy(x.detach().numpy() ** 2),
    "a gradient with no graph": lambda x, t: x - torch.autograd.grad(x.cos().sum(), x)[0],
    "16 bits": lambda x, t: torch.autocast("cpu")(lambda: BRANCH(x, t) + BRANCH(x.detach().flip(1), t))(),
}


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("name", HIDING)
def test_a_field_that_hides_part_of_x_from_autograd_is_refused(name, count):
    with pytest.raises(FmengineError, match="hides part of x.*detach"):
        log_likelihood(HIDING[name], noise(count, 3))


ROUGH = {
    "plain": lambda network, x, t: network(x, t),
    "kinks": lambda network, x, t: network(4 * x, t).relu() - x.abs(),
    "fast waves": lambda network, x, t: x + 0.01 * network((300 * x).sin(), t),
    "a skip": lambda network, x, t: x + network(x, t),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("count", "width"), [(1, 2), (5, 3), (2, 200)])
@pytest.mark.parametrize("name", ROUGH)
def test_a_rough_but_honest_field_is_not_refused(name, count, width, dtype):
    network = Network(nn.ReLU(), nn.Linear(32, 32), width=width)

    def field(x, t):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            # A harmless detach, as in a softmax, makes it a suspect.
            return ROUGH[name](network, x, t) + 0 * x.detach()

    for x in noise(3, count, width):
        assert log_likelihood(field, x, solver="euler", nfe=1).ok.all()


@pytest.mark.parametrize("task", [solve, log_likelihood])
def test_an_ordinary_field_is_evaluated_only_as_often_as_nfe_says(task):
    network, mixture, sizes = Network(nn.BatchNorm1d(32), nn.Dropout()).eval(), Mixture((3,)), []

    def field(x, t):
        sizes.append(len(x))
        assert t.min() >= 0 and x.isfinite().all()
        inner = checkpoint(network, x, t, use_reentrant=False)
        return mixture(x, t) + inner * torch.ones_like(x) * t.to(x)[:, None].expand_as(x) * (x[:, :1] < 99)

    assert task(field, noise(4, 3), atol=1e-3, rtol=1e-3).nfe.sum() == sum(sizes)


def test_a_compiled_field_is_checked_without_being_compiled_twice():
    graphs, network = [], Network(nn.Dropout()).eval()
    compiled = torch.compile(lambda x, t: network(x, t), backend=lambda graph, _: graphs.append(graph) or graph)
    solve(compiled, noise(2, 3), "euler", nfe=4)
    assert len(graphs) == 1
    network.train()
    with pytest.raises(FmengineError, match="random"):
        solve(compiled, noise(2, 3), "euler", nfe=4)


@pytest.mark.parametrize("task", TASKS)
def test_the_fields_scope_is_held_for_every_pass_and_no_longer(task):
    held, passes = [], []

    def field(x, t):
        passes.append(bool(held))
        if x.requires_grad:
            x.register_hook(lambda _: passes.append(bool(held)))
        return -x

    @contextmanager
    def scope():
        held.append(True)
        yield
        held.pop()

    field.scope = scope
    TASKS[task](field, noise(4, 3))
    assert passes and all(passes) and not held
