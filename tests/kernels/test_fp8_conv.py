"""The FP8 convolution: its roundings against PyTorch's, its kernels against its emulation, and both against float64."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from fmkernels import fused_norm
from fmkernels.fp8_conv import fp8_conv3x3, has_fp8, notes, prepare_filters
from fmkernels.fp8_conv.op import quantise_gradient
from fmkernels.fp8_conv.rounding import E4M3, quantise, to_e4m3
from fmkernels.norm import launchers
from fmkernels.norm.tiling import Tiling
from fmkernels.runtime import record_launches

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Hopper's FP8 tensor cores keep fewer bits in their sums than float32 has; the interpreter's keep all.
SUM_ERROR = 1e-2 if DEVICE.type == "cuda" else 1e-6

pytestmark = pytest.mark.skipif(not has_fp8(DEVICE), reason="needs FP8 tensor cores")
both_backends = pytest.mark.parametrize("backend", ["triton", "reference"])


def problem(batch=2, inputs=32, outputs=32, height=4, width=4, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (batch, inputs, height, width), (outputs, inputs, 3, 3), (batch, outputs, height, width)
    x, weight, d_out = (torch.randn(shape, device=DEVICE).to(memory_format=torch.channels_last) for shape in shapes)
    return F.silu(x).to(dtype), (weight / 50).to(dtype), d_out.to(dtype)


def results(function, x, weight, d_out):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    out = function(x, weight)
    return out, *torch.autograd.grad(out, (x, weight), d_out)


def fp8(backend, *tensors):
    return results(lambda x, weight: fp8_conv3x3(x, weight, backend=backend), *tensors)


def exact(*tensors):
    return results(lambda x, weight: F.conv2d(x, weight, padding=1), *(x.double() for x in tensors))


def assert_within(tolerance, got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs).norm() <= tolerance * theirs.double().norm()


@triton.jit
def _round(x_ptr, out_ptr, SIZE: tl.constexpr):
    offsets = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out_ptr + offsets, to_e4m3(tl.load(x_ptr + offsets)))


def test_every_float16_value_rounds_as_in_pytorch():
    x = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(torch.float16).float().nan_to_num()
    rounded = torch.empty_like(x, dtype=E4M3)
    _round[(16,)](x, rounded, 4096)
    assert torch.equal(rounded.float(), quantise(x).float())
    assert rounded.float().abs().max() == 448


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 5), st.integers(1, 9), st.integers(1, 9))
def test_kernels_match_the_emulation(batch, input_units, output_units, height, width):
    tensors = problem(batch, 32 * input_units, 32 * output_units, height, width)
    assert_within(SUM_ERROR, fp8("triton", *tensors), fp8("reference", *tensors))


@both_backends
def test_small_integers_are_exact(backend):
    """Values that e4m3 holds leave only the indexing to go wrong; the tiles here span images and overhang."""
    x, weight, d_out = (torch.randint_like(each, -2, 3) for each in problem(3, 64, 160, 7, 9))
    assert_within(1e-6, fp8(backend, x, weight, d_out), exact(x, weight, d_out))


@both_backends
@pytest.mark.parametrize("weight_size, gradient_size", [(1, 1), (1e-7, 1e-12), (1e4, 1e8)])
def test_error_is_that_of_rounding_at_any_scale(backend, weight_size, gradient_size):
    x, weight, d_out = problem()
    tensors = x, weight * weight_size, d_out * gradient_size
    got, want = fp8(backend, *tensors), exact(*tensors)
    assert_within(0.045, got, want)  # 2.7% from each of two operands
    assert (got[0] - want[0]).norm() > 0.02 * want[0].norm()


@both_backends
@pytest.mark.parametrize("neighbour", [1e9, 0.0, torch.inf, torch.nan])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about the non-finite values
def test_a_sample_does_not_depend_on_its_neighbour(backend, neighbour):
    x, weight, d_out = problem()
    _, before, _ = fp8(backend, x, weight, d_out)
    d_out[1] *= neighbour
    _, after, _ = fp8(backend, x, weight, d_out)
    assert torch.equal(after[0], before[0])
    assert after[1].isfinite().all() == d_out[1].isfinite().all()


@both_backends
def test_zero_initialised_weights_learn(backend):
    x, weight, d_out = problem()
    tensors = x, torch.zeros_like(weight), d_out
    assert_within(0.045, fp8(backend, *tensors), exact(*tensors))


@both_backends
def test_input_is_not_read_when_given_rounded(backend):
    x, weight, d_out = problem()
    placeholder = x.new_full((), torch.nan).expand(x.shape)
    got = results(lambda *inputs: fp8_conv3x3(*inputs, quantise(x), backend), placeholder, weight, d_out)
    assert_within(1e-6, got, fp8(backend, x, weight, d_out))


@both_backends
def test_adds_a_bias_and_a_residual_with_filters_made_beforehand(backend):
    x, weight, d_out = (torch.randint_like(each, -2, 3) for each in problem(3, 32, 160, 7, 9))
    leaves = [each.requires_grad_() for each in (x, weight, torch.randn(160, device=DEVICE), torch.randn_like(d_out))]
    out = fp8_conv3x3(x, weight, None, backend, add=leaves[2:], filters=prepare_filters(weight, backend, True))
    want = F.conv2d(*(each.double() for each in leaves[:3]), padding=1) + leaves[3]
    assert_within(1e-6, *([each, *torch.autograd.grad(each, leaves, d_out.to(each))] for each in (out, want)))


@pytest.fixture
def two_passes(monkeypatch):
    """On a small image, in two slabs and two splits."""
    monkeypatch.setattr(launchers, "BACKWARD", lambda *_: Tiling(rows=8, lanes=16, warps=1, span=12))


def norm_of(x, **options):
    gain = torch.linspace(-3, 1, 32, device=DEVICE)
    return fused_norm(x, 2, gain, gain, activation="silu", **options)


@pytest.mark.parametrize("case", ["one pass", "two passes", "pooled", "paths unknown"])
def test_a_norm_prepares_the_gradient_of_the_convolution_before_it(case, request):
    if case != "one pass":
        request.getfixturevalue("two_passes")
    x, pool, paths_noted = problem(3, width=6)[0].requires_grad_(), case == "pooled", case != "paths unknown"
    outputs = norm_of(x, keep_input=True, pool=pool, from_fp8=True, backend="triton")[:3]
    sizes = torch.tensor([[1e-9, 0, 0], [1, 1e3, 1], [1, 1, 1e6]], device=DEVICE)  # each term leads in one sample
    seeds = [torch.randn_like(out) * size.view(3, 1, 1, 1) for out, size in zip(outputs, sizes.T, strict=True)]
    for seed in seeds[1:] if paths_noted else ():
        notes.leave(seed, notes.Notes(peaks=seed.abs().amax((1, 2, 3))))
    (dx,) = torch.autograd.grad(outputs, x, seeds)
    assert torch.equal(notes.read(dx).peaks, dx.abs().amax((1, 2, 3)))
    with record_launches() as launches:
        rounded, scales = quantise_gradient(dx)
    assert len(launches) == (0 if case in ("two passes", "pooled") else 1)
    assert torch.equal(rounded.float(), quantise(dx / scales.view(3, 1, 1, 1)).float())
    assert_within(0.03, rounded.float() * scales.view(3, 1, 1, 1), dx)

    dx *= 1e3  # as a hook might, or autograd in adding another gradient
    rounded, scales = quantise_gradient(dx)
    assert_within(0.03, rounded.float() * scales.view(3, 1, 1, 1), dx)


@pytest.mark.parametrize("readers", [1, 2])
def test_a_norm_makes_its_output_again_for_the_weight_gradient(readers, two_passes):
    def convolve(x, weight, backend):
        normed = norm_of(x, quantise=True, backend=backend)
        return sum(fp8_conv3x3(normed.out, weight, normed.quantised, backend) for _ in range(readers))

    tensors, saved = problem(1, width=6), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.dtype) or each, lambda each: each)
    with record_launches() as launches, hooks:
        got = results(lambda *inputs: convolve(*inputs, "triton"), *tensors)
    assert E4M3 not in saved
    # Two gradients add up to a new one, which needs a first pass of its own.
    assert sum(launch.name == "norm_backward_sums" for launch in launches) == {1: 1, 2: 3}[readers]
    assert_within(max(SUM_ERROR, 2e-3), got, results(lambda *inputs: convolve(*inputs, "reference"), *tensors))


def test_saved_tensors_may_come_back_in_another_layout(two_passes):
    def convolve(x, weight):
        normed, filters = norm_of(x, quantise=True, backend="triton"), prepare_filters(weight, "triton", True)
        return fp8_conv3x3(normed.out, weight, normed.quantised, "triton", filters=filters)

    tensors = problem(1, height=2, width=3)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):  # gives them back contiguous
        got = results(convolve, *tensors)
    assert_within(1e-6, got, results(convolve, *tensors))


def test_contiguous_tensors_give_the_same_result():
    tensors = problem()
    assert_within(SUM_ERROR, fp8("triton", *(x.contiguous() for x in tensors)), fp8("triton", *tensors))


def test_a_broadcast_gradient_is_read_as_such():
    x, weight, d_out = problem()
    d_out = d_out[0, 0, 0, 0].expand(d_out.shape)  # what out.sum().backward() passes
    assert_within(SUM_ERROR, fp8("triton", x, weight, d_out), fp8("reference", x, weight, d_out))


def test_compiles_as_one_graph():
    compiled = torch.compile(lambda x, w: fp8_conv3x3(x, w, backend="triton"), fullgraph=True, backend="aot_eager")
    assert_within(1e-6, results(compiled, *problem()), fp8("triton", *problem()))


def test_bad_arguments_are_refused():
    x, weight, _ = problem()
    with pytest.raises(ValueError, match="multiples of 32"):
        fp8_conv3x3(x, weight[:3])
    with pytest.raises(ValueError, match="weight is torch.float16"):
        fp8_conv3x3(x, weight.half())
    with pytest.raises(ValueError, match="quantised must be"):
        fp8_conv3x3(x, weight, quantised=x)
    with pytest.raises(ValueError, match="add must be"):
        fp8_conv3x3(x, weight, add=(x.new_zeros(32), x[:1]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "inputs, outputs, side, dtype",
    [
        (512, 256, 128, torch.bfloat16),
        (2048, 1024, 8, torch.bfloat16),
        (192, 384, 32, torch.bfloat16),
        (256, 256, 30, torch.float16),
    ],
)
def test_real_sizes(inputs, outputs, side, dtype):
    tensors = problem(4, inputs, outputs, side, side, dtype)
    got = fp8("triton", *tensors)
    assert_within(SUM_ERROR, got, fp8("reference", *tensors))
    assert all(map(torch.equal, got[:2], fp8("triton", *tensors)[:2]))
