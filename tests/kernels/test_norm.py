"""The norm ops on every back end, against float64 PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fmkernels
from fmkernels.fp8_conv.rounding import quantise
from fmkernels.norm import tiling
from fmkernels.runtime import record_launches

BACKENDS = ["triton", "reference", "auto"]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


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
    generator = torch.Generator().manual_seed(1)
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
    "many samples": ((67, 8, 1, 2), 1, {}, {}),
    "residual": ((2, 48, 6, 6), 8, {"residual": 1}, {"keep_input": True}),
    "group across the join": ((2, 32, 6, 4), 2, {"residual": 2, "skip": 16}, {"keep_input": True}),
    "join in two passes": ((2, 40, 18, 20), 3, {"residual": 2, "skip": 32}, {"keep_input": True, "activation": "silu"}),
    "odd join": ((2, 7, 3, 3), 2, {"skip": 5}, {}),
    "pool": ((2, 24, 18, 22), 4, {"residual": 1}, {"pool": True, "keep_input": True, "activation": "silu"}),
    "pool alone": ((2, 8, 2, 2), 2, {}, {"pool": True}),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(device, case, backend):
    shape, groups, contents, options = CASES[case]
    assert_matches_oracle(draw(device, shape, **contents), backend, groups=groups, **options)
