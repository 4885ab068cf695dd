"""The norm ops on every back end, against float64 PyTorch."""

import collections
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from triton.runtime import interpreter

import fmkernels
from fmkernels.fp8_conv import has_fp8
from fmkernels.fp8_conv.rounding import quantise
from fmkernels.norm import cpu, launchers, tiling
from fmkernels.runtime import INTERPRETED, record_launches

BACKENDS = ["triton", "reference", "auto"]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def both_cpu_paths(monkeypatch):
    """So that these small cases fall on either side."""
    monkeypatch.setattr(cpu, "SMALL", 2**12)


def draw(device, shape, dtype=torch.float32, skip=0, residual=0, vectors="x_bias weight bias scale shift", seed=0):
    """Random inputs by name. `residual` is how many times smaller than x it is, 0 for none."""
    generator = torch.Generator().manual_seed(seed)
    batch, x_channels, height, width = shape
    channels = x_channels + skip
    shapes = {"x_bias": (x_channels,), "weight": (channels,), "bias": (channels,)}
    shapes = {"x": shape} | {name: shapes.get(name, (batch, channels)) for name in vectors.split()}
    if skip:
        shapes["skip"] = (batch, skip, height, width)
    if residual:
        shapes["residual"] = (batch, x_channels, height // residual, width // residual)
    inputs = {name: torch.randn(each, generator=generator).to(device, dtype) for name, each in shapes.items()}
    return {"weight": None, "bias": None} | {
        name: value.contiguous(memory_format=torch.channels_last) if value.dim() == 4 else value
        for name, value in inputs.items()
    }


def oracle(x, groups, weight, bias, scale=None, shift=None, x_bias=None, residual=None, skip=None, **options):
    if x_bias is not None:
        x = x + x_bias.view(1, -1, 1, 1)
    if residual is not None:
        times = x.shape[2] // residual.shape[2]
        x = x + residual.repeat_interleave(times, 2).repeat_interleave(times, 3)
    if skip is not None:
        x = torch.cat([x, skip], 1)
    out = torch.group_norm(x.contiguous(), groups, None, None, options.get("eps", 1e-5)).permute(2, 3, 0, 1)
    out = out * (1 if weight is None else weight) + (0 if bias is None else bias)
    out = (out * (1 if scale is None else 1 + scale) + (0 if shift is None else shift)).permute(2, 3, 0, 1)
    out = F.silu(out) if options.get("activation") else out
    shrink = torch.nn.AvgPool2d(2) if options.get("pool") else torch.nn.Identity()
    return (shrink(out), shrink(x), x) if options.get("keep_input") else (shrink(out),)


def evaluate(function, inputs, dtype=None, used=(0, 1, 2), **options):
    """The outputs, and the inputs' gradients under fixed random gradients of the `used` outputs."""
    leaves = {name: value.detach().to(dtype).requires_grad_() for name, value in inputs.items() if value is not None}
    outputs = function(**inputs | leaves, **options)[:3]
    outputs = {f"output {index}": out for index, out in enumerate(outputs) if out is not None and index in used}
    generator = torch.Generator().manual_seed(1000)
    seeds = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs.values()]
    gradients = torch.autograd.grad(list(outputs.values()), list(leaves.values()), seeds, materialize_grads=True)
    return outputs | dict(zip(leaves, gradients, strict=True))


def assert_matches_oracle(inputs, backend="triton", tolerance=None, function=fmkernels.fused_norm, **options):
    dtype = inputs["x"].dtype
    expected = evaluate(oracle, inputs, torch.float64, **options)
    actual = evaluate(function, inputs, backend=backend, **options)
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert (value.shape, value.dtype) == (expected[name].shape, inputs.get(name, inputs["x"]).dtype), name
        # A bias's gradient sums x's, and can cancel to nothing.
        size = expected["x"].norm() + expected[name].norm() if name == "x_bias" else expected[name].norm()
        assert (value - expected[name]).norm() <= (tolerance or TOLERANCE[dtype]) * size, name


# The shapes reach each single-pass tile and the two-pass kernels, with ragged slabs and splits.
CASES = {
    "one pixel": ((3, 16, 1, 1), 2, {}, {}),
    "odd everything": ((2, 15, 5, 7), 3, {}, {"activation": "silu"}),
    "no affine": ((2, 24, 4, 4), 4, {"vectors": ""}, {"eps": 0.1}),
    "shift alone": ((2, 24, 4, 4), 4, {"vectors": "shift"}, {}),
    "ragged slabs": ((2, 168, 12, 12), 7, {}, {"activation": "silu"}),
    "1,024 pixels": ((1, 32, 32, 32), 4, {}, {"activation": "silu"}),
    "two passes": ((2, 162, 17, 19), 9, {}, {"activation": "silu"}),
    "one wide group": ((2, 515, 3, 3), 1, {}, {}),
    "many samples": ((65, 8, 1, 2), 1, {}, {}),
    "residual": ((2, 48, 6, 6), 8, {"residual": 1}, {"keep_input": True}),
    "group across the join": ((2, 32, 6, 4), 2, {"residual": 2, "skip": 16}, {"keep_input": True}),
    "join in two passes": ((2, 40, 18, 20), 3, {"residual": 2, "skip": 32}, {"keep_input": True, "activation": "silu"}),
    "odd join": ((2, 7, 3, 3), 2, {"skip": 5}, {}),
    "pool": ((2, 24, 18, 22), 4, {"residual": 1}, {"pool": True, "keep_input": True, "activation": "silu"}),
    "nothing to add": ((2, 8, 4, 4), 2, {"vectors": "weight bias"}, {"keep_input": True}),
    "nothing to add, pooled": ((2, 8, 4, 4), 2, {"vectors": "weight bias"}, {"keep_input": True, "pool": True}),
    "pool alone": ((2, 8, 2, 2), 2, {}, {"pool": True}),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(device, case, backend):
    shape, groups, contents, options = CASES[case]
    assert_matches_oracle(draw(device, shape, **contents), backend, groups=groups, **options)


@pytest.mark.parametrize("case", ["group across the join", "join in two passes", "pool"])
def test_reads_nothing_that_was_not_written(device, case, monkeypatch):
    """Fresh memory is often zero on a CPU, and holds an earlier tensor on a GPU."""
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: empty(*args, **kwargs).fill_(torch.nan))
    shape, groups, contents, options = CASES[case]
    assert_matches_oracle(draw(device, shape, **contents), groups=groups, **options)


@pytest.mark.parametrize("seed", range(8))
def test_random_problems(device, seed):
    choose = random.Random(seed).choice
    groups, group_width = choose([1, 2, 3, 5]), choose([2, 3, 6, 8, 12, 40, 56])
    channels, side = groups * group_width, choose([2, 4, 10, 18])
    skip = choose([0, choose(range(1, channels))])
    vectors = " ".join(name for name in ["x_bias", "weight", "bias", "scale", "shift"] if choose([True, False]))
    shape = (choose([1, 2]), channels - skip, side, choose([2, 6, 16]))
    inputs = draw(device, shape, skip=skip, residual=choose([0, 1, 2]), vectors=vectors, seed=seed)
    flags = {name: choose([True, False]) for name in ("pool", "keep_input")}
    assert_matches_oracle(inputs, groups=groups, activation=choose([None, "silu"]), **flags)


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("case", ["ragged slabs", "join in two passes"])
def test_float16_with_float32_parameters(device, case, backend):
    shape, groups, contents, options = CASES[case]
    inputs = draw(device, shape, torch.float16, **contents)
    inputs |= {name: inputs[name].float() for name in ("weight", "bias")}
    assert_matches_oracle(inputs, backend, groups=groups, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bias_that_is_added_already_still_gets_its_gradient(device, backend):
    def norm(x, x_bias, **rest):
        return fmkernels.fused_norm(x + x_bias.detach()[:, None, None], x_bias=x_bias, x_bias_added=True, **rest)

    assert_matches_oracle(draw(device, (2, 8, 4, 4)), backend, function=norm, groups=2, keep_input=True)


def test_a_misaligned_input_is_not_read_in_vectors(device):
    inputs = draw(device, (1, 8, 4, 4), skip=8)
    inputs["skip"] = inputs["x"].new_empty(129)[1:].view(1, 4, 4, 8).permute(0, 3, 1, 2).copy_(inputs["skip"])
    with record_launches() as launches:
        assert_matches_oracle(inputs, groups=2)
    assert launches[0].kwargs["ALIGN"] == 1


@pytest.mark.parametrize("used", [(0,), (1,), (0, 2)])
def test_unused_outputs(device, used):
    assert_matches_oracle(draw(device, (1, 8, 4, 4)), groups=2, keep_input=True, pool=True, used=used)


def test_every_launch_setting_that_a_sweep_may_choose(device, monkeypatch):
    inputs = draw(device, (1, 16, 8, 10), residual=2, skip=8)
    settings = {*tiling.FORWARD.candidates(80, 8, False, torch.float32)}
    settings |= {*tiling.FORWARD.candidates(4096, 8, False, torch.float32)}
    settings |= {tiling.BACKWARD.default(80, 8, False, torch.float32)}
    settings.add(tiling.Tiling(rows=4, lanes=32, warps=1, span=1))  # the most splits, some of them empty
    for setting in settings:
        for direction in ("FORWARD", "BACKWARD"):
            monkeypatch.setattr(launchers, direction, lambda *_, setting=setting: setting)
        assert_matches_oracle(inputs, groups=3, keep_input=True, activation="silu")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("side", [8, 36], ids=["one pass", "two passes"])
def test_stable_when_the_mean_dwarfs_the_spread(device, side, backend):
    inputs = draw(device, (1, 16, side, side), vectors="weight bias")
    inputs["x"] += 1e4  # float32 is spaced at 1e-3 there, and E[x²] − E[x]² would be off by more than the variance
    assert_matches_oracle(inputs, backend, tolerance=3e-3, groups=2)


@pytest.mark.parametrize("side", [4, 34], ids=["one pass", "two passes"])
def test_a_group_is_untouched_by_other_groups_and_samples(device, side):
    inputs = draw(device, (2, 16, side, side), vectors="weight bias")
    alone = fmkernels.group_norm(**inputs | {"x": inputs["x"][1:]}, groups=2, backend="triton")
    inputs["x"][0, 0, 0, 0] = inputs["x"][1, 15, 1, 1] = float("nan")
    out = fmkernels.group_norm(**inputs, groups=2, backend="triton")
    assert torch.equal(out[1, :8], alone[0, :8])
    assert out[1, 8:].isnan().all()


def test_any_layout(device):
    inputs = draw(device, (2, 16, 4, 6))
    wide = torch.cat([inputs["scale"], inputs["shift"]], 1)
    inputs |= {"x": inputs["x"].contiguous(), "scale": wide[:, :16], "shift": wide[:, ::2]}
    assert_matches_oracle(inputs | {"weight": inputs["weight"][:1].expand(16)}, groups=2)


def test_saved_tensors_may_come_back_in_another_layout(device):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):  # gives them back contiguous
        assert_matches_oracle(draw(device, (2, 8, 2, 3)), groups=2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_batch(device, backend):
    results = evaluate(fmkernels.fused_norm, draw(device, (0, 8, 2, 2)), groups=2, backend=backend)
    assert results["output 0"].shape == (0, 8, 2, 2)
    assert not results["weight"].any()


@pytest.mark.parametrize("side", [4, 34], ids=["one pass", "two passes"])
def test_fp8_output_is_the_rounded_output(device, side):
    if not has_fp8(device):
        pytest.skip("no FP8 on this GPU")
    inputs = draw(device, (1, 16, side, side)) | {"groups": 2, "activation": "silu", "backend": "triton"}
    inputs["weight"][0] = 1e4  # saturates
    plain, rounded = fmkernels.fused_norm(**inputs), fmkernels.fused_norm(**inputs, quantise=True)
    assert torch.equal(rounded.quantised.float(), quantise(plain.out).float())
    assert rounded.quantised.float().max() == 448


def test_saves_only_its_input_and_statistics_and_skips_unwanted_gradients(device):
    inputs = draw(device, (1, 16, 8, 8))
    x = inputs["x"].requires_grad_()
    out = fmkernels.fused_norm(**inputs, groups=2, activation="silu", backend="triton").out
    assert [each.data_ptr() for each in out.grad_fn.saved_tensors if each.numel() > 4 * 16] == [x.data_ptr()]
    with record_launches() as launches:
        out.backward(torch.ones_like(out))
    assert [launch.name for launch in launches] == ["norm_backward"]
    expected = oracle(**inputs, groups=2, activation="silu")[0]
    torch.testing.assert_close(x.grad, torch.autograd.grad(expected.sum(), x)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_compiles_with_no_graph_break(device, backend):
    compiled = torch.compile(fmkernels.fused_norm, fullgraph=True, backend="aot_eager")
    for shape in [(2, 8, 2, 2), (3, 8, 4, 4)]:  # the second is traced with symbolic sizes
        inputs = draw(device, shape, residual=2, skip=8)
        assert_matches_oracle(inputs, backend, function=compiled, groups=2, keep_input=True, activation="silu")


def test_fake_outputs_match_the_real_ones(device):
    x, skip = draw(device, (2, 8, 2, 2), skip=8)["x"], draw(device, (2, 8, 2, 2), seed=1)["x"]
    forward = (x, skip, True, True, False, None, None, None, None, None, None, 2, 1e-5, True)
    out, table, total, _ = torch.ops.fmkernels.norm_forward(*forward)
    vectors, wanted = [None, x.new_ones(16), None, None, None], [False, True, False, False, False]
    backward = (total, 8, vectors, wanted, table, out, None, None, 2, True)
    for name, arguments in {"norm_forward": forward, "norm_backward": backward}.items():
        torch.library.opcheck(
            getattr(torch.ops.fmkernels, name), arguments, test_utils=("test_schema", "test_faketensor")
        )


def test_forward_mode_is_right_or_raises(device):
    inputs = draw(device, (1, 8, 2, 2)) | {"groups": 2, "activation": "silu"}
    x, tangent = inputs.pop("x"), draw(device, (1, 8, 2, 2), seed=1)["x"]

    def norm(backend):
        return lambda x: fmkernels.fused_norm(x, **inputs, backend=backend).out

    step = 1e-6 * tangent.double()
    ahead, behind = (oracle(x.double() + sign * step, **inputs)[0] for sign in (1, -1))
    for backend in ["reference"] if device.type == "cuda" else ["reference", "auto"]:
        derivative = torch.func.jvp(norm(backend), (x,), (tangent,))[1]
        torch.testing.assert_close(derivative, ((ahead - behind) / 2e-6).float(), atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.jvp(norm("triton"), (x,), (tangent,))
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        norm("triton")(forward_ad.make_dual(x, tangent))


@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_a_second_derivative_is_refused(device, backend):
    x = draw(device, (1, 8, 2, 2))["x"].requires_grad_()
    with pytest.raises(ValueError, match="second derivative"):
        torch.autograd.grad(fmkernels.group_norm(x, 2, None, None, backend=backend).sum(), x, create_graph=True)
    out = fmkernels.group_norm(x, 2, None, None, backend=backend)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="second derivative"):
        torch.autograd.grad(out, x, forward_ad.make_dual(x.detach(), x.detach().clone()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 3}, "groups must divide"),
        ({"x": torch.zeros(2, 8, 3)}, "x must be"),
        ({"weight": torch.zeros(7)}, r"weight must be \[8\]"),
        ({"scale": torch.zeros(8)}, r"scale must be \[2, 8\]"),
        ({"bias": torch.zeros(8, device="meta")}, "bias must be .* on cpu"),
        ({"residual": torch.zeros(2, 8, 1, 2)}, "residual must be"),
        ({"residual": torch.zeros(2, 8, 3, 4).double()}, "must be torch.float32"),
        ({"skip": torch.zeros(2, 8, 4, 4)}, "skip must be"),
        ({"pool": True}, "even height"),
        ({"activation": "relu"}, "activation must be"),
        ({"backend": "cuda"}, "backend must be"),
        ({"x": torch.zeros(2, 8, 3, 4).double(), "backend": "triton"}, "Triton kernels"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        fmkernels.fused_norm(**draw("cpu", (2, 8, 3, 4)) | {"groups": 2} | change)


@pytest.mark.skipif(not INTERPRETED, reason="watches the interpreter")
@pytest.mark.parametrize("case", ["ragged slabs", "group across the join", "join in two passes", "pool"])
def test_counted_bytes_are_the_loads_and_stores(case, monkeypatch):
    """Also that no access leaves its tensor, and that no address is stored twice or both loaded and stored."""
    builder, accesses = interpreter.InterpreterBuilder, collections.defaultdict(list)

    def watch(method, mask_position):
        original = getattr(builder, method)

        def watched(self, pointers, *rest):
            addresses = pointers.data[np.broadcast_to(rest[mask_position].data != 0, pointers.data.shape)]
            accesses[len(launches) - 1, method].append(addresses)
            return original(self, pointers, *rest)

        monkeypatch.setattr(builder, method, watched)

    watch("create_masked_load", 0)
    watch("create_masked_store", 1)
    shape, groups, contents, options = CASES[case]
    with record_launches() as launches:
        evaluate(fmkernels.fused_norm, draw("cpu", shape, **contents), backend="triton", groups=groups, **options)

    for index, launch in enumerate(launches):
        loads, stores = (np.concatenate(accesses[index, f"create_masked_{kind}"]) for kind in ("load", "store"))
        touched = np.unique(np.concatenate([loads, stores]))
        assert len(touched) == len(np.unique(loads)) + len(stores), launch.name
        inside = 0
        for tensor in {id(each): each for each in launch.args if torch.is_tensor(each)}.values():
            count = np.count_nonzero((touched >= tensor.data_ptr()) & (touched < tensor.data_ptr() + tensor.nbytes))
            assert tensor.dim() != 4 or tensor.shape[2:] != shape[2:] or count == tensor.numel(), launch.name
            inside += count
        assert inside == len(touched), launch.name
        # The count also charges the few workspace rows that a launch leaves to the next one.
        assert 0.98 * launch.bytes_moved <= 4 * len(touched) <= launch.bytes_moved, launch.name
        if contents.get("residual") != 2 and not options.get("pool"):  # those read a pixel from four places
            assert 4 * (len(loads) + len(stores)) <= 1.05 * launch.bytes_moved or "parameters" in launch.name


REAL_SIZES = [
    (256, 0, 128),
    (256, 256, 64),
    (512, 0, 32),
    (768, 512, 32),
    (768, 0, 16),
    (1024, 1024, 8),
    (768, 576, 16),
]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("channels", "skip", "side"), REAL_SIZES)
def test_real_sizes(channels, skip, side, dtype):
    options = {"groups": 32, "activation": "silu"}
    shape = (3, channels, side, side)
    if not skip:
        assert_matches_oracle(draw("cuda", shape, dtype), **options)
    inputs = draw("cuda", shape, dtype, skip, residual=2 if skip else 1, vectors="x_bias weight bias")
    options |= {"keep_input": True, "pool": side == 128}
    assert_matches_oracle(inputs, **options)
    first, second = (evaluate(fmkernels.fused_norm, inputs, **options) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(258, 512, 128, 128), (4100, 512, 32, 32)], ids=["two passes", "one pass"])
def test_past_two_to_the_31_elements(shape):
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB")
    x = torch.empty(shape, device="cuda", dtype=torch.bfloat16, memory_format=torch.channels_last).normal_()
    results = []
    for batch in (x, x[-1:]):
        leaf = batch.detach().requires_grad_()
        out = fmkernels.group_norm(leaf, 32, None, None, activation="silu")
        results.append((out[-1].detach().clone(), torch.autograd.grad(out, leaf, batch)[0][-1].clone()))
    assert all(map(torch.equal, *results))
