"""Replay must equal eager execution. Each test runs on real CUDA graphs and, on a CPU, on a stand-in for them."""

import gc
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from ode_fields import noise, rotation, tiny_field
from ode_recorder import StandInRecorder
from torch import nn
from torch.nn import functional as F

from fmengine import FmengineError
from fmengine.flow.paths import FormulaPath
from fmengine.ode import Integrator, LikelihoodEstimator
from fmengine.ode.graphs import CudaRecorder, _capture_stream

FITTED = {"version": 1, "nfe": 3, "grid": [0, 0.2, 0.7, 1], "weights": [[1, 2], [3, 4, 5], [6, 7, 8, 9]]}
METHODS = {
    "dopri5": lambda field, **options: Integrator(field, trajectory=True, atol=1e-3, rtol=1e-3, **options),
    "rk4": lambda field, **options: Integrator(field, "rk4", nfe=20, **options),
    "multistep": lambda field, **options: Integrator(field, "multistep", nfe=8, trajectory=True, **options),
    "fitted": lambda field, **options: Integrator(field, FITTED, **options),
    "hutchinson": lambda field, **options: LikelihoodEstimator(field, probes=2, atol=1e-2, rtol=1e-2, **options),
    "exact": lambda field, **options: LikelihoodEstimator(field, "exact", solver="multistep", nfe=6, **options),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr("fmengine.ode.graphs.recorder_for", lambda device: StandInRecorder())
    return torch.device(request.param)


class Swirl(nn.Module):
    """Elementwise throughout, so that padding a batch cannot change its rounding."""

    capturable = True

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5, -1.0]))
        self.gain = 1.0
        self.bend = torch.abs

    def forward(self, x, t, turns):
        return rotation(x, t, turns) + self.gain * self.weight * x.flip(1) * self.bend(t[:, None])


def problem(place, count=7):
    return noise(count, 2).to(place), torch.tensor([6, 0.1, 2, 0.1, 4, 0.1, 1], device=place)[:count]


def assert_same(ours, expected, tolerance=0.0):
    assert expected.ok.all()
    torch.testing.assert_close(vars(ours), vars(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("method", METHODS)
def test_replay_equals_eager_through_refills_shrinking_and_a_second_call(place, method):
    field = Swirl().to(place)
    graphed, eager = (METHODS[method](field, batch_size=4, graphs=graphs) for graphs in (True, False))
    for count in (7, 3):
        assert_same(graphed(*problem(place, count)), eager(*problem(place, count)))
    assert graphed.graphs.replays > graphed.graphs.captures > 0 == eager.graphs.captures


def test_replay_equals_eager_with_bands(place):
    def field(x, t):
        return x.flip(1).sin() * t.view(-1, 1, 1, 1)

    x0, weights = noise(7, 2, 4, 6).to(place), [noise(terms, 4).tolist() for terms in (1, 2, 3, 4)]
    bands = {"colours": [[0.6, 0.8], [-0.8, 0.6]], "edges": [0.5]}
    fitted = {"version": 2, "nfe": 3, "grid": [0, 0.1, 0.2, 0.7, 1], "weights": weights, "bands": bands}
    graphed, eager = (Integrator(field, fitted, batch_size=4, graphs=graphs) for graphs in (True, False))
    assert_same(graphed(x0), eager(x0))
    assert graphed.graphs.replays > graphed.graphs.captures > 0


def test_graphs_are_kept_across_calls(place):
    integrator = METHODS["dopri5"](Swirl().to(place))
    captures = [integrator(*problem(place)) and integrator.graphs.captures for _ in range(4)]
    assert 0 < captures[2] == captures[3] <= 5  # the start, and steps of 7, 4, 2 and 1 samples


@pytest.mark.parametrize("method", ["dopri5", "rk4", "hutchinson"])
def test_graphs_go_with_their_solver_and_wait_for_no_garbage_collection(place, method):
    """CUDA's allocator does not collect before it reports that memory has run out."""
    solver = METHODS[method](Swirl().to(place))
    gc.disable()
    try:
        solver(*problem(place, 2))
        graphs = weakref.ref(solver.graphs)
        del solver
        assert graphs() is None
    finally:
        gc.enable()


def test_thawed_weights_are_captured_again(place):
    """A graph of a frozen network reads what was derived from its weights, which nothing keeps up to date after."""
    field = Swirl().to(place).requires_grad_(False)
    integrator = METHODS["rk4"](field)
    for thawed in (False, True):
        field.requires_grad_(thawed)
        integrator(*problem(place))
    assert integrator.graphs.captures == 2


def test_anothers_field_is_captured_only_when_asked(place):
    default, asked = (Integrator(rotation, graphs=graphs) for graphs in (None, True))
    assert_same(asked(*problem(place)), default(*problem(place)))
    assert "graphs=True" in default.graphs.eager_reason and asked.graphs.replays > default.graphs.captures == 0


@pytest.mark.parametrize("method", METHODS)
def test_after_a_warm_up_every_step_is_a_replay(place, method):
    field, (x, turns) = Swirl().to(place), problem(place)
    graphed, eager = (METHODS[method](field, graphs=graphs) for graphs in (None, False))
    graphed.warm_up(x, torch.ones_like(turns))  # these would all finish together, and the others do not
    with mock.patch.object(field.__class__, "forward", side_effect=AssertionError):
        result = graphed(x, turns)
    assert_same(result, eager(x, turns))


def test_a_warm_up_evaluates_nothing_where_nothing_can_be_captured():
    Integrator(lambda x, t: pytest.fail("the field was called")).warm_up(noise(2, 2))


def test_graphs_make_way_for_a_warm_up_when_memory_is_short(place, monkeypatch):
    field = Swirl().to(place)
    roomy, crowded = (METHODS["dopri5"](field, batch_size=4) for _ in range(2))
    expected = [roomy(*problem(place)) for _ in range(2)]
    for recorder in (StandInRecorder, CudaRecorder):
        monkeypatch.setattr(recorder, "crowded", lambda self: True)
    for solution in expected:
        assert_same(crowded(*problem(place)), solution)
    assert crowded.graphs.captures > roomy.graphs.captures


class Wrapper(nn.Module):
    capturable = True

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)


CHANGES = {
    "loaded": lambda field: field.load_state_dict({"weight": 2 * field.weight}),
    "written unseen": lambda field: field.weight.data.mul_(2),
    "moved": lambda field: setattr(field.weight, "data", 2 * field.weight.data),
    "replaced": lambda field: field.load_state_dict({"weight": 2 * field.weight}, assign=True),
    "setting": lambda field: setattr(field, "gain", 2.0),
    "function": lambda field: setattr(field, "bend", torch.neg),
}


@pytest.mark.parametrize("method", ["dopri5", "hutchinson"])
@pytest.mark.parametrize("change", CHANGES)
def test_replay_equals_eager_after_new_weights(place, change, method):
    module = Swirl().to(place)
    field = Wrapper(module)
    graphed, inputs = METHODS[method](field), problem(place, 1)
    graphed(*inputs)
    replays = graphed.graphs.replays
    CHANGES[change](module)
    assert_same(graphed(*inputs), METHODS[method](field, graphs=False)(*inputs))
    assert graphed.graphs.replays > replays > 0


@pytest.mark.parametrize("build", [Integrator, LikelihoodEstimator])
def test_our_unet_is_captured(place, build):
    field, x = tiny_field("flow.method=ddpm").to(place), noise(1, 3, 16, 16).to(place)
    field.capturable = True
    graphed, eager = (build(field, solver="euler", nfe=4, graphs=graphs) for graphs in (None, False))
    assert_same(graphed(x), eager(x), tolerance=1e-3 if place.type == "cuda" else 0)
    assert graphed.graphs.replays == 2


@pytest.mark.gpu
@pytest.mark.parametrize("build", [Integrator, LikelihoodEstimator])
def test_our_unet_replays_adaptive_steps_after_a_refill_and_new_weights(build):
    field, x = tiny_field("model.attention_sizes=[8]").cuda(), noise(7, 3, 16, 16).cuda()
    graphed, eager = (build(field, batch_size=4, atol=1e-4, rtol=1e-4, graphs=graphs) for graphs in (True, False))
    for _ in range(2):
        replays = graphed.graphs.replays if graphed.graphs else 0
        ours, expected = vars(graphed(x)), vars(eager(x))
        # cuDNN may round a padded batch differently, so the steps agree only to the tolerance.
        torch.testing.assert_close(ours | {"nfe": 0}, expected | {"nfe": 0}, atol=1e-2, rtol=1e-3)
        assert graphed.graphs.replays > replays
        field.load_state_dict({name: 0.8 * weight for name, weight in field.state_dict().items()})


class Alternating:
    calls = 0

    def __call__(self, x, t):
        self.calls += 1
        return x * (self.calls % 3)


UNSAFE = {
    "reads a value": lambda x, t: x if t[0] < 0.5 else -x,
    "shape that depends": lambda x, t: x + x[x > 0].sum(),
    "random": lambda x, t: x + 0 * torch.randn_like(x),
    "to or from the host": lambda x, t: x * torch.tensor([1.0, 2.0], device=x.device),
    "changes its variables": Alternating(),  # 12 calls a solve, so each starts in the same phase
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_a_field_that_cannot_be_captured_runs_eagerly_and_says_why(place, reason):
    x0 = noise(3, 2).to(place)
    field = UNSAFE[reason]
    field.capturable = True
    default, eager, forced = (Integrator(field, "euler", nfe=12, graphs=each) for each in (None, False, True))
    assert_same(default(x0), eager(x0))
    assert reason in default.graphs.eager_reason and not default.graphs.captures
    with pytest.raises(FmengineError, match=reason):
        forced(x0)


def test_attention_and_lookups_are_not_mistaken_for_obstacles(place):
    table = noise(3, 8).to(place)

    def field(x, t, label):
        return F.scaled_dot_product_attention(x, x, x) + table[label][:, None, None]

    estimator = LikelihoodEstimator(field, solver="euler", nfe=5, graphs=True)
    assert estimator(noise(2, 1, 4, 8).to(place), torch.tensor([2, 0])).ok.all()
    assert estimator.graphs.replays == 2


def test_a_path_from_formulas_is_captured(place):
    """Forward-mode AD works out shapes on the meta device, which is no copy to the host."""
    path = FormulaPath("sin(pi*t/2)", "2*cos(pi*t/2)")

    def field(x, t):
        return x * path(t).d_sigma[:, None]

    graphed, eager = (Integrator(field, "euler", nfe=5, graphs=graphs) for graphs in (True, False))
    assert_same(graphed(noise(3, 2).to(place)), eager(noise(3, 2).to(place)))


@pytest.mark.gpu
def test_no_data_loader_is_given_the_stream_that_captures():
    ours = _capture_stream(torch.device("cuda", torch.cuda.current_device()))
    assert all(torch.cuda.Stream() != ours for _ in range(64))


def test_a_capture_that_fails_unforeseen_falls_back(monkeypatch):
    class Failing(StandInRecorder):
        def capture(self, work):
            return super().capture(lambda: (work(), torch.ones(1).item()))

    monkeypatch.setattr("fmengine.ode.graphs.recorder_for", lambda device: Failing())
    default, eager = (METHODS["dopri5"](Swirl(), graphs=graphs) for graphs in (None, False))
    assert_same(default(*problem("cpu")), eager(*problem("cpu")))
    assert "capture failed" in default.graphs.eager_reason


def test_a_capture_follows_a_discarded_graph_and_collects_no_garbage(monkeypatch):
    cuda, during = mock.MagicMock(), []
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr("fmengine.ode.graphs._capture_stream", lambda device: None)
    CudaRecorder(torch.device("cpu")).capture(lambda: during.extend([cuda.CUDAGraph().reset.called, gc.isenabled()]))
    assert during == [True, False] and gc.isenabled()


@pytest.mark.gpu
def test_graphs_keep_their_cublas_workspace_when_others_are_destroyed():
    x0, weight = noise(8, 2**16).cuda(), noise(2**16, 16).cuda() / 256

    def field(x, t):
        return x @ weight @ weight.T  # a long, thin product, which cuBLAS splits and adds up in its workspace

    kept, dropped = (Integrator(field, "euler", nfe=4, graphs=True) for _ in range(2))
    dropped(x0)
    expected = kept(x0)
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    assert_same(kept(x0), expected, tolerance=1e-5)


FAILED_CAPTURE = """
import math, torch
from fmengine.ode import Integrator
field = lambda x, t: torch.cuda.synchronize() or x
field.capturable = True
integrator = Integrator(field)
x0 = torch.randn(3, 2, device="cuda")
torch.testing.assert_close(integrator(x0).x, math.e * x0, atol=1e-3, rtol=0)
assert "capture failed" in integrator.graphs.eager_reason
assert Integrator(lambda x, t: x, graphs=True)(torch.randn(3, 2, device="cuda")).ok.all()
"""


@pytest.mark.gpu
def test_cuda_is_usable_after_a_real_capture_fails():
    """In a process of its own: were it not, every later test would fail too."""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}\n{FAILED_CAPTURE}"], check=True)


def test_the_host_reads_once_to_start_and_once_an_adaptive_step():
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in ("cpu", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__")
            return func(*args, **(kwargs or {}))

    inputs = problem("cpu")
    with Reads() as adaptive:
        nfe = Integrator(rotation, trajectory=True)(*inputs, progress=lambda done: None).nfe
    with Reads() as fixed:
        Integrator(rotation, "midpoint", nfe=10)(*inputs, progress=lambda done: None)
    assert adaptive.count == 1 + (nfe.max() - 2) / 6 and fixed.count == 0
