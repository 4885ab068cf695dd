"""The comparison of kernels with their references before a job."""

import inspect
from contextlib import nullcontext

import pytest
import torch

from fmengine.config import load_config
from fmengine.errors import FmengineError
from fmengine.models import check_kernels, preflight
from fmkernels import runtime
from fmkernels.attention import op as attention_op
from fmkernels.fp8_conv import has_fp8
from fmkernels.fp8_conv import op as fp8_op
from fmkernels.norm import launchers
from fmkernels.norm.tiling import Tiling


def config(*overrides):
    return load_config("tiny", ["data.image_size=2", "model.multipliers=[1]", "kernels=triton", *overrides])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_sound_kernels_pass_and_the_global_generator_is_left_alone(device, dtype):
    if not has_fp8(device):
        pytest.skip("no FP8 on this GPU")
    state = torch.get_rng_state()
    with runtime.record_launches() as launches:
        check_kernels(config("precision=fp8"), device, dtype)
    ran = {launch.name for launch in launches if not launch.args[0].is_meta}
    assert {"norm_forward", "norm_backward", "attention_forward", "fp8_convolve"} <= ran
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("module", "kernel", "factor"),
    [
        (launchers, "norm_forward", 1.2),
        (launchers, "norm_backward_parameters", 1.2),
        (launchers, "norm_backward", float("nan")),
        (attention_op, "attention_forward", 1.2),
        (fp8_op, "fp8_convolve", 1.2),
    ],
)
def test_a_wrong_kernel_is_named(device, monkeypatch, module, kernel, factor):
    if module is fp8_op and not has_fp8(device):
        pytest.skip("no FP8 on this GPU")

    def spoiled(function, grid, *args, **kwargs):
        if function.fn.__name__ == kernel:
            first = (args[0].float() * factor + (factor - 1)).to(args[0].dtype)
            args = (first.square() if kernel == "norm_forward" else first, *args[1:])
        runtime.launch(function, grid, *args, **kwargs)

    monkeypatch.setattr(module, "launch", spoiled)
    with pytest.raises(FmengineError, match=rf"{kernel}\b.* is off by .*kernels=reference"):
        check_kernels(config("precision=fp8" if module is fp8_op else "seed=0"), device, torch.float32)


@pytest.mark.parametrize(
    ("kernel", "argument"),
    [
        (None, None),
        ("norm_backward_sums", "lead_ptr"),
        ("norm_backward_sums", "out_ptr"),
        ("norm_backward_apply", "rounded_ptr"),
        ("norm_backward_apply", "scale_ptr"),
        ("norm_backward_apply", "peak_ptr"),
        ("norm_backward", "peak_ptr"),
        ("fp8_convolve", "bias_ptr"),
        ("fp8_convolve", "residual_ptr"),
    ],
)
def test_what_norms_and_fp8_convolutions_do_for_each_other_is_checked(device, monkeypatch, kernel, argument):
    if not has_fp8(device):
        pytest.skip("no FP8 on this GPU")

    def spoiled(function, grid, *args, **kwargs):
        """The kernel gets zeros to read, or its writes are lost."""
        tensor = dict(zip(inspect.signature(function.fn).parameters, args, strict=False)).get(argument)
        if function.fn.__name__ == kernel and tensor is not None:
            args = [torch.zeros_like(each) if each is tensor else each for each in args]
            if argument not in ("bias_ptr", "residual_ptr"):
                tensor.zero_()
        runtime.launch(function, grid, *args, **kwargs)

    for module in (launchers, fp8_op):
        monkeypatch.setattr(module, "launch", spoiled)
    if kernel != "norm_backward":
        monkeypatch.setattr(launchers, "BACKWARD", lambda *_: Tiling(rows=4, lanes=64, warps=1, span=4))
    calls = preflight.list_calls(config("precision=fp8", "model.groups=4"), batch=1)
    with pytest.raises(FmengineError, match=kernel) if kernel else nullcontext():
        for call in calls:
            if call.fp8 and (kernel == "fp8_convolve") == ("x_bias" not in call.shapes):
                preflight._compare(call, "triton", device, torch.float32)


def check_first_norm_in_bfloat16(device, *overrides):
    preflight._compare(preflight.list_calls(config(*overrides), batch=2)[0], "triton", device, torch.bfloat16)


@pytest.mark.parametrize("axis", [0, 1], ids=["sample", "split"])
def test_statistics_from_the_wrong_place_are_noticed_in_bfloat16(device, monkeypatch, axis):
    def spoiled(function, grid, *args, **kwargs):
        if function.fn.__name__ == "norm_forward_apply":
            partials = args[2]
            args = (*args[:2], partials.narrow(axis, 0, 1).expand_as(partials).contiguous(), *args[3:])
        runtime.launch(function, grid, *args, **kwargs)

    monkeypatch.setattr(launchers, "launch", spoiled)
    with pytest.raises(FmengineError, match="norm_forward_apply is off by"):
        check_first_norm_in_bfloat16(device, "data.image_size=18", "model.groups=1")


def test_bfloat16_rounding_leaves_room_under_the_tolerance(device, monkeypatch):
    """Groups of one channel make x_bias's gradient cancel. The interpreter truncates, so it errs more than a GPU."""
    monkeypatch.setitem(preflight.TOLERANCE, torch.bfloat16, preflight.TOLERANCE[torch.bfloat16] / 3)
    check_first_norm_in_bfloat16(device, "data.image_size=16")


def test_does_nothing_where_no_kernel_would_run():
    with runtime.record_launches() as launches:
        for each in (config("kernels=auto"), config("kernels=reference"), load_config("checkerboard")):
            check_kernels(each, "cpu", torch.float32)
    assert not launches


def test_triton_with_no_gpu_and_no_interpreter_is_explained(monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    with pytest.raises(FmengineError, match="TRITON_INTERPRET=1"):
        check_kernels(config(), "cpu", torch.float32)


def test_covers_every_size_of_the_network_once():
    calls = preflight.list_calls(load_config("in128"), batch=2)
    assert {call.shapes["x"][2] for call in calls if "x" in call.shapes} == {128, 64, 32, 16, 8}
    assert {call.shapes["qkv"][1] for call in calls if "qkv" in call.shapes} == {1024, 256, 64}
    assert len(calls) < 60  # of 113 norms and 22 attentions


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_in128_passes(precision):
    check_kernels(load_config("in128", [f"precision={precision}"]), "cuda", torch.bfloat16)
