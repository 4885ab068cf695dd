"""Samples share a batch, slots and buffers, and must not notice."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ode_fields import Mixture, noise, rotated, rotation

from fmengine import FmengineError, solve
from fmengine.ode import Integrator, Samples, Status

METHODS = [{"solver": "dopri5"}, {"solver": "multistep", "nfe": 40}, {"solver": "rk4", "nfe": 40}]
each_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: method["solver"])


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    turns=st.lists(st.floats(0, 8), min_size=1, max_size=9),
    cuts=st.lists(st.integers(0, 9), max_size=4),
    batch_size=st.none() | st.integers(1, 10),
    method=st.sampled_from(METHODS),
)
def test_a_sample_gets_the_same_bits_however_it_is_batched(turns, cuts, batch_size, method):
    turns, x0 = torch.tensor(turns), noise(len(turns), 2)
    batches = [Samples(x, c) for x, c in zip(*(each.tensor_split(sorted(cuts)) for each in (x0, turns)), strict=True)]
    streamed = list(Integrator(rotation, batch_size=batch_size, trajectory=True, **method).stream(batches))
    alone = [solve(rotation, x[None], cond=c[None], trajectory=True, **method) for x, c in zip(x0, turns, strict=True)]
    assert [len(each.x) for each in streamed] == [len(batch.x) for batch in batches]
    for name, axis in (("x", 0), ("nfe", 0), ("trajectory", 1)):
        ours, expected = (torch.cat([getattr(each, name) for each in run], axis) for run in (streamed, alone))
        assert torch.equal(ours, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (3,), (2, 5, 7)])
@pytest.mark.parametrize("ends", [(0, 1), (0.99, 0.3)])
def test_small_states_take_a_shorter_path_to_the_same_bits(monkeypatch, ends, shape, dtype):
    field, x0 = Mixture(shape, std=0.5, dtype=dtype), noise(21, *shape, dtype=dtype)
    x0[4], x0[5] = math.nan, 0
    small = solve(field, x0, batch_size=8, time_range=ends)
    monkeypatch.setattr("fmengine.ode.dopri5._MOST_SMALL_ELEMENTS", 0)
    general = solve(field, x0, batch_size=8, time_range=ends)
    torch.testing.assert_close(vars(small), vars(general), atol=0, rtol=0, equal_nan=True)


def test_finished_samples_stop_costing_and_slots_are_refilled():
    turns, x0, sizes = torch.tensor([30.0, 0.1, 1, 0.1, 9, 0.1, 3, 0.1, 0.1, 20] * 2), noise(20, 2), []
    solution = solve(lambda x, t, c: sizes.append(len(x)) or rotation(x, t, c), x0, cond=turns, batch_size=4)
    torch.testing.assert_close(solution.x, rotated(x0, turns), atol=2e-3, rtol=0)
    assert solution.nfe.max() > 10 * solution.nfe.min()
    assert sum(sizes) == solution.nfe.sum()
    assert sizes[0] == 4 and sizes[-1] == 1 and sizes == sorted(sizes, reverse=True)  # full while anyone waits


@pytest.mark.parametrize("method", [*METHODS, {"solver": "bosh3"}, {"solver": "scipy_solver"}], ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_sample_is_reported_and_spoils_no_other(method, poison):
    def field(x, t, fails_after):
        assert ((t >= 0) & (t <= 1)).all()
        return torch.where((t > fails_after)[:, None], poison, -x)

    x0, fails_after = noise(6, 2), torch.tensor([2, -1, 2, 0.5, 2, 2])
    clean = solve(field, x0, cond=torch.full((6,), 2), **method)
    x0[4] = poison
    solution = solve(field, x0, cond=fails_after, batch_size=2, **method)
    assert solution.status.tolist() == [0, Status.NON_FINITE, 0, Status.NON_FINITE, Status.NON_FINITE, 0]
    assert solution.x[~solution.ok].isnan().all()
    assert torch.equal(solution.x[solution.ok], clean.x[solution.ok])


@pytest.mark.parametrize("solver", ["dopri5", "dopri8"])
@pytest.mark.parametrize("trajectory", [False, True])
def test_a_sample_that_runs_out_of_steps_is_reported(solver, trajectory):
    turns = torch.tensor([1.0, 200, 1])
    solution = solve(rotation, noise(3, 2), solver, cond=turns, max_steps=10, trajectory=trajectory)
    assert solution.status.tolist() == [0, Status.OUT_OF_STEPS, 0]
    assert solution.x.isnan().any(1).tolist() == [False, True, False]
    assert solver != "dopri5" or solution.nfe[1] == 2 + 6 * 10


def test_a_solution_that_blows_up_is_reported():
    solution = solve(lambda x, t: x * x, torch.tensor([0.5, 2.0], dtype=torch.float64))
    assert solution.status.tolist() == [0, Status.STEP_TOO_SMALL]
    assert solution.x[0] == pytest.approx(1, abs=1e-4)


def test_a_step_that_overshoots_the_fields_domain_is_retried():
    undefined = []

    def field(x, t):
        undefined.append(bool((x < 0).any()))
        return -30 * x.sqrt().square()

    solution = solve(field, torch.ones(1), atol=1e-3, rtol=1e-3)
    assert any(undefined) and solution.ok.all() and solution.x < 1e-3


@each_method
def test_an_endless_stream_is_read_only_a_little_ahead(method):
    read = itertools.count()
    batches = (Samples(noise(2, 2), torch.tensor([100.0 if next(read) == 0 else 0.0, 0])) for _ in itertools.count())
    first = next(Integrator(rotation, **method).stream(batches))
    assert len(first.x) == 2 and next(read) <= 17


@each_method
def test_progress_rises_to_the_number_of_samples(method):
    told = []
    solve(rotation, noise(5, 2), cond=torch.arange(5.0), batch_size=2, progress=told.append, **method)
    assert told == sorted(told) and 0 < told[0] < 1 and told[-1] == pytest.approx(5)


@each_method
def test_one_integrator_serves_other_shapes_and_leaves_earlier_results_alone(method):
    integrator = Integrator(lambda x, t: x, **method)
    inputs = [
        noise(3, 2),
        2 * noise(3, 2),
        noise(5),
        noise(2, 3, 4, 4, dtype=torch.float64),
        noise(0, 2),
        noise(4, 3).T,
    ]
    for x0, solution in [(x0, integrator(x0)) for x0 in inputs]:
        torch.testing.assert_close(solution.x, math.e * x0, atol=1e-3, rtol=0)


def test_two_streams_cannot_share_buffers():
    integrator = Integrator(lambda x, t: x)
    stream = integrator.stream([noise(2, 2)] * 3)
    next(stream)
    integrator(noise(2, 2))
    with pytest.raises(FmengineError, match="its own object"):
        next(stream)


def test_a_stream_whose_batches_differ_is_refused():
    with pytest.raises(FmengineError, match="must be alike"):
        list(Integrator(lambda x, t: x).stream([noise(2, 2), noise(2, 1)]))


@each_method
def test_a_field_may_overwrite_its_arguments_and_reuse_its_output(method):
    output = torch.empty(3, 2)

    def careless(x, t):
        t *= 2
        return output[: len(x)].copy_(x.mul_(t[:, None]))

    x0 = noise(3, 2)
    torch.testing.assert_close(solve(careless, x0, **method).x, math.e * x0, atol=1e-3, rtol=0)
    assert torch.equal(x0, noise(3, 2))


@each_method
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing_and_no_gradient_is_kept(method, mode):
    rate = torch.nn.Parameter(torch.tensor(-1.0))
    expected = solve(lambda x, t: -x, noise(3, 2), **method).x
    with mode():
        x = solve(lambda x, t: rate * x, noise(3, 2).requires_grad_(), **method).x
    assert torch.equal(x, expected) and not x.requires_grad


@pytest.mark.parametrize(
    ("field", "x0", "message"),
    [
        (lambda x, t: x[:, :1], noise(3, 2), r"\[3, 2\], but gave \[3, 1\]"),
        (lambda x, t: (x, t), noise(3, 2), "gave a tuple"),
        (lambda x, t: x, noise(3, 2).half(), "float32 or float64"),
        (lambda x, t: x, noise(3, 2).numpy(), "not ndarray"),
        (lambda x, t: x, noise(), "one row a sample"),
    ],
)
def test_bad_shapes_and_types_are_named(field, x0, message):
    with pytest.raises(FmengineError, match=message):
        solve(field, x0)
