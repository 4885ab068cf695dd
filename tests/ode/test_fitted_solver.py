import json
import math

import pytest
import torch
from ode_fields import Mixture, noise, rotated, rotation

from fmengine import FmengineError, solve
from fmengine.ode import Integrator, SolverFitter, fit_solver

TWO_STEPS = {"version": 1, "nfe": 2, "grid": [0, 0.25, 1], "weights": [[0, 0.5], [3, -1, 2]]}


def test_on_unseen_noise_ten_fitted_evaluations_match_twenty_of_midpoint():
    field = Mixture((16,), std=0.05, components=1)
    training, unseen = noise(2, 64, 16)
    fitted = json.loads(json.dumps(fit_solver(field, training, 10, batch_size=40)))
    exact = field.means + field.std * unseen
    solution = solve(field, unseen, fitted, trajectory=True, batch_size=40)
    assert (solution.x - exact).norm() < (solve(field, unseen, "midpoint", nfe=20).x - exact).norm()
    assert (solution.nfe == 10).all() and solution.times.tolist() == pytest.approx(fitted["grid"])


def test_a_fit_uses_cond_and_leaves_out_samples_that_fail():
    training, unseen = noise(2, 40, 2)
    turns = torch.linspace(1, 2, 40)
    training[3] = math.nan
    fitted = SolverFitter(rotation, training, turns, batch_size=16).fit(6)
    ours, multistep = (solve(rotation, unseen, each, nfe=6, cond=turns).x for each in (fitted, "multistep"))
    assert (ours - rotated(unseen, turns)).norm() < 0.1 * (multistep - rotated(unseen, turns)).norm()


def test_a_fit_keeps_to_the_fields_range_and_price_and_allows_for_slopes_that_are_all_alike():
    def constant(x, t):
        assert 0.7 <= t.min().item() <= t.max().item() <= 0.99
        return torch.ones_like(x)

    constant.time_range, constant.evaluations_per_call = (0.7, 0.99), 2
    x0 = noise(2, 5000)
    fitted = fit_solver(constant, x0, 6)
    assert len(fitted["weights"]) == 3
    torch.testing.assert_close(solve(constant, -x0, fitted).x, 0.29 - x0)


def test_version_1_means_what_it_always_did():
    x0, first = torch.ones(1), 1.5  # the slopes are 1 and 1.5 + 0.25
    assert solve(lambda x, t: x + t, x0, TWO_STEPS).x.item() == first + 3 * 1 - 1 * 1 + 2 * 1.75


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"version": 2}, {}, "version"),
        ({"grid": [0, 1.5, 1]}, {}, "one way"),
        ({"grid": [0, 0.25, 0.9]}, {}, "time_range"),
        ({"weights": [[0, 0.5], [1, 2]]}, {}, "lengths 2, 3"),
        ({"weights": [[0, math.nan], [1, 2, 3]]}, {}, "finite"),
        ({"weights": "1 2 3"}, {}, "weights"),
        ({"nfe": 4}, {}, "evaluations_per_call"),
        ({}, {"nfe": 3}, "nfe=2, not 3"),
        ({}, {"shift": 2}, "shift=1, not 2"),
        ({}, {"time_range": (1, 0)}, "time_range"),
    ],
)
def test_damaged_or_mismatched_data_is_refused(change, options, message):
    with pytest.raises(FmengineError, match=message):
        Integrator(lambda x, t: x, TWO_STEPS | change, **options)


@pytest.mark.parametrize(
    ("count", "nfe", "message"),
    [(2, 0, "nfe must be"), (2, 65, "at most 64"), (0, 4, "number of samples"), (2, 4, "solved none")],
)
def test_a_fit_that_cannot_work_says_why(count, nfe, message):
    with pytest.raises(FmengineError, match=message):
        fit_solver(lambda x, t: x * math.nan, noise(count, 2), nfe)
