"""The methods themselves: their orders, their grids and their agreement with torchdiffeq."""

import math

import numpy as np
import pytest
import torch
from ode_fields import Mixture, noise, riccati, riccati_at
from torchdiffeq import odeint

from fmengine import FmengineError, solve
from fmengine.ode import ADAPTIVE_SOLVERS, FIXED_SOLVERS, SOLVERS
from fmengine.ode.dopri5 import DOPRI5
from fmengine.ode.options import METHODS, Span, runge_kutta

START = torch.tensor([[0.5, 1.0, 1.5]], dtype=torch.float64)


def budget(solver):
    return {} if solver in ADAPTIVE_SOLVERS else {"steps": 24}


def fitted_order(steps, errors):
    return -np.polyfit(np.log(steps), np.log(errors), 1)[0]


@pytest.mark.parametrize("shift", [1, 3])
@pytest.mark.parametrize("ends", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("solver", "order"), [("euler", 1), ("midpoint", 2), ("heun", 2), ("multistep", 4), ("rk4", 4)]
)
def test_each_fixed_solver_shows_its_order(solver, order, ends, shift):
    x0, exact = (riccati_at(START, t) for t in ends)
    steps = [256, 384, 512]
    errors = [(solve(riccati, x0, solver, steps=n, time_range=ends, shift=shift).x - exact).norm() for n in steps]
    assert fitted_order(steps, errors) == pytest.approx(order, rel=0.08)


@pytest.mark.parametrize(("nfe", "fall", "share"), [(20, 1, 0.6), (40, 1, 0.6), (4, 2, 0.9)])
def test_multistep_beats_midpoint_on_a_gaussian_with_an_images_spectrum(nfe, fall, share):
    spread = 8 ** (1 / fall) / torch.arange(1.0, 769.0, dtype=torch.float64) ** fall

    def field(x, t):
        t = t[:, None]
        return x * (t * spread**2 - (1 - t)) / ((t * spread) ** 2 + (1 - t) ** 2)

    ours, midpoint = (solve(field, spread[None] ** 0, name, nfe=nfe).x - spread for name in ("multistep", "midpoint"))
    assert ours.norm() < share * midpoint.norm()


def test_dopri5s_tableau_is_fifth_order(monkeypatch):
    monkeypatch.setitem(METHODS, "euler", runge_kutta(DOPRI5.nodes[:-1], DOPRI5.rows))
    steps = [32, 48, 64]
    errors = [(solve(riccati, START, "euler", steps=n).x - riccati_at(START, 1)).norm() for n in steps]
    assert fitted_order(steps, errors) == pytest.approx(5, abs=0.4)


def test_dopri5s_error_falls_as_the_fifth_power_of_its_work():
    def waves(x, t):
        return 20 * torch.stack([-x[:, 1], x[:, 0]], 1)

    x0, exact = START.new_tensor([[1, 0]]), START.new_tensor([[math.cos(20), math.sin(20)]])
    solutions = [solve(waves, x0, atol=tolerance, rtol=0) for tolerance in (1e-6, 1e-7, 1e-8, 1e-9)]
    order = fitted_order([int(each.nfe) for each in solutions], [(each.x - exact).norm() for each in solutions])
    assert order == pytest.approx(5, abs=0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dopri5_agrees_with_torchdiffeq_run_one_sample_at_a_time(dtype):
    field, x0 = Mixture((4,), std=0.1, dtype=dtype), noise(12, 4, dtype=dtype)
    times = []

    def counted(t, x):
        times.append(t)
        return field(x, t[None])

    theirs = torch.cat([odeint(counted, x[None], x.new_tensor([0, 1]), atol=1e-5, rtol=1e-5)[-1] for x in x0])
    ours = solve(field, x0)
    truth = solve(field, x0.double(), atol=1e-9, rtol=1e-9).x
    torch.testing.assert_close(ours.x, theirs, atol=1e-3, rtol=0)
    assert (ours.x - truth).norm() <= 1.05 * (theirs - truth).norm()
    assert 0.9 * len(times) <= ours.nfe.sum() <= 1.05 * len(times)


def test_dopri5_takes_torchdiffeqs_steps_when_that_lands_on_the_end_too():
    field, x0 = Mixture(std=0.05, dtype=torch.float64), noise(1, 2, dtype=torch.float64)
    ours, theirs, ends = [], [], x0.new_tensor([0, 1])
    solve(lambda x, t: ours.append(float(t)) or field(x, t), x0)
    options = {"atol": 1e-5, "rtol": 1e-5, "options": {"step_t": ends[1:]}}
    odeint(lambda t, x: theirs.append(float(t)) or field(x, t[None]), x0, ends, **options)
    assert ours == pytest.approx(theirs, abs=1e-7)


@pytest.mark.parametrize(("solver", "theirs"), [("euler",) * 2, ("midpoint",) * 2, ("heun", "heun2"), ("rk4",) * 2])
def test_fixed_solvers_agree_with_torchdiffeq(solver, theirs):
    expected = odeint(lambda t, x: riccati(x, t[None]), START, torch.linspace(0, 1, 9).double(), method=theirs)
    torch.testing.assert_close(solve(riccati, START, solver, steps=8, trajectory=True).trajectory, expected)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("backwards", [False, True])
def test_every_solver_stays_in_the_fields_range_and_counts_its_evaluations(solver, backwards):
    seen = []

    def field(x, t):
        seen.extend(t.tolist())
        return riccati(x, t)

    field.time_range = (0.7, 0.99)  # the nearest float32 to each end lies outside
    assert float(np.float32(0.7)) < 0.7 < 0.99 < float(np.float32(0.99))
    start, end = field.time_range[:: -1 if backwards else 1]
    x0 = START.float().T
    solution = solve(field, riccati_at(x0, start), solver, time_range=(start, end), trajectory=True, **budget(solver))
    assert field.time_range[0] <= min(seen) and max(seen) <= field.time_range[1]
    assert solution.nfe.sum() == len(seen)
    expected = torch.stack([riccati_at(x0, t) for t in solution.times.tolist()])
    torch.testing.assert_close(solution.trajectory, expected, atol=5e-3, rtol=0)
    torch.testing.assert_close(solution.trajectory[-1], solution.x)


def test_dopri5s_trajectory_costs_nothing_and_is_as_accurate_as_its_end():
    plain = solve(riccati, START.T, atol=1e-8, rtol=1e-8)
    solution = solve(riccati, START.T, atol=1e-8, rtol=1e-8, trajectory=True, frames=101, batch_size=2)
    assert torch.equal(solution.x, plain.x) and torch.equal(solution.nfe, plain.nfe)
    expected = torch.stack([riccati_at(START.T, t) for t in np.linspace(0, 1, 101)])
    torch.testing.assert_close(solution.trajectory, expected, atol=3e-7, rtol=0)


def test_a_shift_crowds_the_grid_towards_the_noise_in_both_directions():
    noise_levels = np.linspace(1, 0, 5)
    expected = 1 - 3 * noise_levels / (1 + 2 * noise_levels)  # Stable Diffusion 3's formula
    assert Span.of(riccati).grid(4, 3) == pytest.approx(expected)
    assert Span.of(riccati, (1, 0)).grid(4, 3) == pytest.approx(expected[::-1])


@pytest.mark.parametrize("solver", [*FIXED_SOLVERS, "heun2", "heun3", "explicit_adams"])
@pytest.mark.parametrize("per_call", [1, 2])
def test_nfe_is_spent_exactly(solver, per_call):
    calls = []

    def field(x, t):
        calls.append(t)
        return -x

    field.evaluations_per_call = per_call
    assert solve(field, START, solver, nfe=24).nfe.item() == 24 == per_call * len(calls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "rk5"}, "no solver 'rk5'.*dopri5"),
        ({"solver": "rk4", "nfe": 10}, "Try 8 or 12"),
        ({"solver": "midpoint", "nfe": 1}, "Try 2 or 4"),
        ({"solver": "euler"}, "either nfe or steps"),
        ({"solver": "euler", "nfe": 4, "steps": 4}, "either nfe or steps"),
        ({"solver": "euler", "nfe": 0}, "at least 1"),
        ({"solver": "euler", "nfe": 2.5}, "whole number"),
        ({"solver": "euler", "nfe": 4, "shift": 0}, "shift must be above 0"),
        ({"solver": "implicit_adams", "nfe": 20}, "steps instead"),
        ({"nfe": 20}, "no nfe.*midpoint"),
        ({"shift": 3}, "no shift"),
        ({"atol": 0}, "atol must be above 0"),
        ({"rtol": math.nan}, "rtol at least 0"),
        ({"batch_size": 0}, "batch_size"),
        ({"time_range": (1, 1)}, "two different"),
        ({"cond": torch.zeros(2)}, "one row for each"),
        ({"graphs": True}, "the samples are on cpu"),
        ({"solver": "euler", "nfe": 10**9}, "nfe can be at most 1,000,000"),
        ({"solver": "multistep", "steps": 10**9}, "steps can be at most 1,000,000"),
        ({"trajectory": True, "frames": 10**9}, "frames can be at most 100,000"),
        ({"batch_size": 10**9}, "batch_size can be at most 10,000,000"),
        ({"tol": 1e-3}, "no option 'tol'"),
    ],
)
def test_bad_options_are_refused_before_any_evaluation(options, message):
    with pytest.raises(FmengineError, match=message):
        solve(lambda *_: pytest.fail("the field was called"), START, **options)


def test_a_range_beyond_the_fields_own_is_refused():
    field = Mixture()
    field.time_range = (0, 1 - 1e-5)
    with pytest.raises(FmengineError, match=r"time_range\[::-1\]"):
        solve(field, noise(1, 2), time_range=(1, 0))
