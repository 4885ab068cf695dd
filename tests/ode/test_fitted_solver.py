import json
import math

import numpy as np
import pytest
import torch
from ode_fields import Mixture, noise, rotated, rotation
from scipy.fft import dctn, fftn, idctn, ifftn

from fmengine import FmengineError, solve
from fmengine.ode import Integrator, SolverFitter, fit_solver

TWO_STEPS = {"version": 1, "nfe": 2, "grid": [0, 0.25, 1], "weights": [[0, 0.5], [3, -1, 2]]}
BANDED = {
    "version": 2,
    "nfe": 1,
    "grid": [0, 0.25, 1],
    "weights": [[[1, 2, 3, 4]], [[5, 6, 7, 8], [-1, 0, 1, 2]]],
    "bands": {"colours": [[0.6, 0.8], [-0.8, 0.6]], "edges": [0.55]},
}


class Texture:
    """The OT field of Gaussian images with a photograph's spectrum and alike channels, which may wrap around."""

    def __init__(self, height, width, wraps=False):
        axes = [np.fft.fftfreq(side) if wraps else np.arange(side) / side / 2 for side in (height, width)]
        self.grey = 0.05 / (np.hypot(axes[0][:, None], axes[1]) + 0.02)
        self.forth, self.back = (fftn, ifftn) if wraps else (dctn, idctn)

    def filtered(self, x, gain):
        waves = self.forth(x.numpy(), axes=(2, 3))
        grey = waves.mean(1, keepdims=True)
        return torch.tensor(self.back(gain(self.grey) * grey + gain(self.grey / 10) * (waves - grey), axes=(2, 3)).real)

    def __call__(self, x, t):
        t = t.view(-1, 1, 1, 1).numpy()
        return self.filtered(x, lambda std: (t * std**2 - (1 - t)) / ((t * std) ** 2 + (1 - t) ** 2))

    def error(self, x0, solver, **options):
        return (solve(self, x0, solver, **options).x - self.filtered(x0, lambda std: std)).norm() / x0.norm()


@pytest.mark.parametrize(
    ("count", "shape", "wraps", "share"),
    [(16, (3, 8, 12), False, 0.3), (2, (6, 32, 24), False, 0.5), (16, (3, 8, 12), True, 1.01)],
)
def test_bands_beat_one_weight_for_all_or_are_left_out(count, shape, wraps, share):
    field = Texture(*shape[1:], wraps)
    training, unseen = noise(2, count, *shape)
    flat = fit_solver(lambda x, t: field(x.view(-1, *shape), t).flatten(1), training.flatten(1), 3)
    fitted = json.loads(json.dumps(fit_solver(field, training, 3)))
    assert flat["bands"] is None
    assert field.error(unseen, fitted) < share * field.error(unseen, flat) < field.error(unseen, "midpoint", nfe=6)


def test_rings_are_joined_until_each_has_enough_numbers():
    few, more = (fit_solver(Texture(4, 4), noise(count, 3, 4, 4), 1)["bands"]["edges"] for count in (3, 48))
    assert len(few) == 0 and len(more) > 3


def test_version_2_means_what_it_always_did_even_under_autocast():
    x0, colours = noise(3, 2, 2, 4).float(), np.array(BANDED["bands"]["colours"])
    band = np.array([[0, 0, 0, 1], [0, 1, 1, 1]]) + np.array([0, 2])[:, None, None]

    def weighed(x, weights):
        waves = dctn(np.einsum("ac,nchw->nahw", colours, x), axes=(2, 3), norm="ortho") * np.array(weights)[band]
        return np.einsum("ac,nahw->nchw", colours, idctn(waves, axes=(2, 3), norm="ortho"))

    first = x0.numpy() + weighed(x0, [1, 2, 3, 4])
    expected = first + weighed(x0, [5, 6, 7, 8]) + weighed(np.sin(first) + 0.25, [-1, 0, 1, 2])
    with torch.autocast("cpu"):
        solution = solve(lambda x, t: x.sin() + t.view(-1, 1, 1, 1), x0, BANDED, trajectory=True, batch_size=2)
    np.testing.assert_allclose(solution.trajectory, [x0, expected], atol=1e-5)
    assert solution.times.tolist() == [0, 1] and (solution.nfe == 1).all()


@pytest.mark.parametrize(
    ("change", "shape", "message"),
    [
        ({}, (1, 3, 4, 4), r"fitted to \[N, 2, H, W\], not \[1, 3, 4, 4\]"),
        ({}, (1, 2), "fitted to"),
        ({"bands": None}, (1, 2, 4, 4), "a number for each band"),
        ({"bands": {"colours": [[1, 0]], "edges": []}}, (1, 2, 4, 4), "square"),
        ({"grid": [0, -0.25, 1]}, (1, 2, 4, 4), "one way"),
    ],
)
def test_bands_that_do_not_fit_are_refused(change, shape, message):
    with pytest.raises(FmengineError, match=message):
        solve(lambda x, t: x, noise(*shape), BANDED | change)


def test_on_unseen_noise_ten_fitted_evaluations_match_twenty_of_midpoint():
    field = Mixture((16,), std=0.05, components=1)
    training, unseen = noise(2, 64, 16)
    fitted = json.loads(json.dumps(fit_solver(field, training, 10, batch_size=40)))
    exact = field.means + field.std * unseen
    solution = solve(field, unseen, fitted, trajectory=True, batch_size=40)
    assert (solution.x - exact).norm() < (solve(field, unseen, "midpoint", nfe=20).x - exact).norm()
    assert (solution.nfe == 10).all() and solution.times.tolist() == pytest.approx([0, *fitted["grid"][2:]])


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
    assert len(fitted["weights"]) == 1 + 3
    torch.testing.assert_close(solve(constant, -x0, fitted).x, 0.29 - x0)


def test_version_1_means_what_it_always_did():
    x0, first = torch.ones(1), 1.5  # the slopes are 1 and 1.5 + 0.25
    assert solve(lambda x, t: x + t, x0, TWO_STEPS).x.item() == first + 3 * 1 - 1 * 1 + 2 * 1.75


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"version": 3}, {}, "version"),
        ({"grid": [0, 1.5, 1]}, {}, "one way"),
        ({"grid": [0, 0.25, 0.9]}, {}, "time_range"),
        ({"weights": [[0, 0.5], [1, 2]]}, {}, "a row for each move"),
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
