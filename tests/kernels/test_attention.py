"""The attention kernels against softmax(q kᵀ / √D) v in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn import functional as F

from fmkernels import attention, packed_attention
from fmkernels.runtime import record_launches

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def poisoned_allocations(monkeypatch):
    """Deterministic mode fills new tensors with NaN, which shows any element that a kernel leaves unwritten."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def formula(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def packed_formula(qkv, heads):
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, dim=-1))
    return formula(q, k, v).transpose(1, 2).flatten(2)


def ours(q, k, v):
    return attention(q, k, v, backend="triton")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def results(function, inputs, d_out):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, d_out)


def assert_matches(function, oracle, inputs, d_out=None, slack=1):
    exact_inputs = [x.double() for x in inputs]
    d_out = randn(*oracle(*exact_inputs).shape, dtype=inputs[0].dtype) if d_out is None else d_out
    for got, want in zip(results(function, inputs, d_out), results(oracle, exact_inputs, d_out.double()), strict=True):
        assert (got.dtype, got.shape) == (inputs[0].dtype, want.shape)
        assert (got - want).norm() <= slack * TOLERANCE[got.dtype] * want.norm()


def assert_packed_matches(batch, tokens, heads, head_size, dtype):
    qkv = randn(batch, tokens, 3 * heads * head_size, dtype=dtype)
    assert_matches(lambda x: packed_attention(x, heads, "triton"), lambda x: packed_formula(x, heads), [qkv])


@pytest.mark.parametrize(
    "batch, tokens, heads, head_size, dtype",
    [
        (2, 16, 3, 64, torch.float16),
        (1, 64, 2, 32, torch.float16),
        (2, 49, 1, 40, torch.float16),
        (1, 65, 2, 72, torch.float16),
        (1, 256, 1, 64, torch.float16),
        (2, 16, 2, 32, torch.float32),
        (1, 70, 1, 128, torch.float32),
        (1, 33, 2, 33, torch.float32),
    ],
)
def test_packed_output_and_gradient(batch, tokens, heads, head_size, dtype):
    assert_packed_matches(batch, tokens, heads, head_size, dtype)


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 140), st.integers(2, 140), st.integers(2, 128), st.sampled_from([torch.float16, torch.float32]))
def test_any_lengths_and_head_size(queries, keys, head_size, dtype):
    inputs = [randn(1, 1, length, head_size, dtype=dtype) for length in (queries, keys, keys)]
    assert_matches(ours, formula, inputs, slack=2)


@pytest.mark.parametrize(
    "layout",
    [
        lambda: randn(9, 2, 2, 32).permute(1, 2, 0, 3),
        lambda: randn(2, 2, 32, 9).mT,
        lambda: randn(2, 2, 9, 35)[..., 1:33],
        lambda: randn(2, 1, 9, 32).expand(2, 2, 9, 32),
        lambda: randn(9, 32),
        lambda: randn(3, 9, 32),
        lambda: randn(2, 1, 2, 9, 32),
    ],
    ids=["token first", "transposed", "odd strides", "shared heads", "2-D", "3-D", "5-D"],
)
def test_any_layout_of_inputs_and_gradient(layout):
    assert_matches(ours, formula, [layout(), layout(), layout()], d_out=layout())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, from rows of padding that are not stored
@pytest.mark.parametrize("tokens", [40, 70])
@pytest.mark.parametrize("offset", [-5.0, 5.0])
def test_scores_beyond_the_range_of_exp(tokens, offset):
    """Scores near ±140: the padding's score of 0 must neither take the weight nor overflow into a result."""
    q, k, v = (randn(1, 1, tokens, 32, dtype=torch.float16) for _ in range(3))
    assert_matches(ours, formula, [q / 4 + 5, k / 4 + offset, v], slack=30)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_non_finite_sample_spoils_no_other():
    qkv = randn(2, 20, 96)
    qkv[1] = torch.nan
    out, d_qkv = results(lambda x: packed_attention(x, 1, "triton"), [qkv], randn(2, 20, 32))
    assert out[0].isfinite().all() and d_qkv[0].isfinite().all()
    assert out[1].isnan().all() and d_qkv[1].isnan().all()


def test_packed_tensors_are_used_in_place():
    qkv = randn(1, 16, 192, dtype=torch.float16).requires_grad_()
    with record_launches() as launches:
        out = packed_attention(qkv, 2, "triton")
        (d_qkv,) = torch.autograd.grad(out, qkv, d_out := torch.ones_like(out))
    touched = {x.untyped_storage().data_ptr() for each in launches for x in each.args if getattr(x, "ndim", 0) == 4}
    assert touched == {x.untyped_storage().data_ptr() for x in (qkv, out, d_out, d_qkv)}
    assert out.is_contiguous() and d_qkv.is_contiguous()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(dynamic):
    def both(qkv):
        return packed_attention(qkv, 1, "triton") + ours(*qkv.chunk(3, dim=-1))

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_matches(compiled, lambda x: 2 * packed_formula(x, 1), [randn(2, 10, 96)])


def test_forward_mode_raises():
    def function(x):
        return packed_attention(x, 1, "triton")

    def jvp(x):
        return torch.func.jvp(function, (x,), (x,))

    qkv = randn(1, 4, 96)
    for attempt in (jvp, torch.compile(jvp, backend="aot_eager")):
        with pytest.raises((RuntimeError, ValueError)):
            attempt(qkv)
    with forward_ad.dual_level(), pytest.raises((NotImplementedError, ValueError)):
        function(forward_ad.make_dual(qkv, qkv))


def test_the_references_second_derivative_never_leaves_sdpa_without_a_gradient(monkeypatch):
    """cuDNN's backward pass, which an H100 prefers, has no check for that, though the other back ends do."""
    sdpa, given = F.scaled_dot_product_attention, []

    def watched(*qkv):
        out = sdpa(*qkv)
        out.grad_fn.register_prehook(lambda gradients: given.append(gradients[0]))
        return out

    def gradients(function):
        return lambda *qkv: torch.cat(torch.autograd.grad(function(*qkv).square().sum(), qkv, create_graph=True))

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    inputs, d_out = [randn(1, 2, 5, 8) for _ in range(3)], randn(3, 2, 5, 8)
    got = results(gradients(lambda *qkv: attention(*qkv, "reference")), inputs, d_out)
    torch.testing.assert_close(got, results(gradients(formula), inputs, d_out), atol=1e-4, rtol=1e-4)
    assert given and all(each is not None for each in given)


def test_second_derivative_raises():
    qkv = randn(1, 4, 96).requires_grad_()
    with pytest.raises(ValueError, match="second derivative"):
        torch.autograd.grad(packed_attention(qkv, 1, "triton").sum(), qkv, create_graph=True)


@pytest.mark.parametrize(
    "shapes, message",
    [
        ([(1, 1, 4, 256)] * 3, "at most 128"),
        ([(1, 2, 4, 32), (1, 1, 4, 32), (1, 1, 4, 32)], "of shape"),
        ([(1, 1, 4, 32), (1, 1, 4, 32), (1, 1, 4, 64)], "of shape"),
        ([(0, 1, 4, 32)] * 3, "not empty"),
    ],
)
def test_shapes_beyond_the_kernels_are_refused_or_left_to_pytorch(shapes, message):
    inputs = [randn(*shape) for shape in shapes]
    with pytest.raises(ValueError, match=message):
        ours(*inputs)
    torch.testing.assert_close(attention(*inputs), formula(*inputs), atol=1e-4, rtol=1e-4)


def test_width_that_heads_do_not_divide_is_refused():
    with pytest.raises(ValueError, match="heads=5"):
        packed_attention(randn(1, 4, 96), 5)


def test_packed_reference():
    qkv = randn(2, 10, 192)
    assert_matches(lambda x: packed_attention(x, 2, "reference"), lambda x: packed_formula(x, 2), [qkv], slack=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("tokens, heads, head_size", [(64, 16, 64), (1024, 8, 64), (333, 3, 72)])
def test_real_sizes(tokens, heads, head_size, dtype):
    assert_packed_matches(8, tokens, heads, head_size, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 1024])
def test_runs_repeat_bit_for_bit_and_replay_in_a_graph(tokens):
    qkv, d_out = (randn(32, tokens, width, dtype=torch.bfloat16) for width in (1536, 512))

    def step():
        return results(lambda x: packed_attention(x, 8, "triton"), [qkv], d_out)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(5):
        qkv.normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, step()))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    qkv = torch.empty(2**31 // (256 * 1536) + 2, 256, 1536, dtype=torch.bfloat16, device="cuda").normal_()
    d_out = torch.empty_like(qkv[..., :512], memory_format=torch.contiguous_format).normal_()
    whole = results(lambda x: packed_attention(x, 8, "triton"), [qkv], d_out)
    alone = results(lambda x: packed_attention(x, 8, "triton"), [qkv[-1:]], d_out[-1:])
    assert all(torch.equal(all_samples[-1:], last) for all_samples, last in zip(whole, alone, strict=True))
