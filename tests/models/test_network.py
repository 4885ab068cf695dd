"""The networks, against torchcfm's `UNetModel`."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from fmengine.config import load_config
from fmengine.errors import FmengineError
from fmengine.models import build_network, layers, load_torchcfm
from fmengine.models.torchcfm_weights import from_torchcfm
from fmkernels.fp8_conv import has_fp8
from fmkernels.norm import cpu, launchers
from fmkernels.norm.tiling import Tiling
from fmkernels.runtime import record_launches

SMALL = ["data.image_size=8", "model.channels=64", "model.multipliers=[1,2]", "model.attention_sizes=[4]"]
SMALLEST = ["data.image_size=4", "model.multipliers=[1,1]", "model.groups=4"]


@pytest.fixture(autouse=True)
def seeded_and_in_full_precision():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def randomised(network):
    """No weight is left at zero, or its layer would hide all that feeds it."""
    with torch.no_grad():
        for weight in network.parameters():
            weight += torch.randn_like(weight) * (0.1 if weight.dim() == 1 else 0.5 * weight[0].numel() ** -0.5)
    return network


def ours(*overrides, device="cpu"):
    torch.manual_seed(0)
    return randomised(build_network(load_config("tiny", overrides))).to(device)


def torchcfm(config, **options):
    model, size, channels = config.model, config.data.image_size, config.data.channels
    return pytest.importorskip("torchcfm.models.unet.unet").UNetModel(
        size, channels * (2 if model.low_resolution_size else 1), model.channels, channels, model.blocks,
        attention_resolutions=[size // each for each in model.attention_sizes], channel_mult=model.multipliers,
        num_classes=model.num_classes, num_head_channels=model.head_channels,
        **{"use_scale_shift_norm": True, "resblock_updown": True} | options,
    )  # fmt: skip


def output_and_gradients(network, call, x):
    x = x.clone().requires_grad_()
    out = call(x)
    (out * torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)).sum().backward()
    return {"output": out.detach(), "x": x.grad} | {name: each.grad for name, each in network.named_parameters()}


def run(network, side=4):
    generator, device = torch.Generator().manual_seed(2), next(network.parameters()).device
    x, t = torch.randn(2, 3, side, side, generator=generator).to(device), torch.tensor([0.3, 0.9], device=device)
    return output_and_gradients(network, lambda x: network(x, t), x)


def worst_error(actual, expected):
    assert actual.keys() == expected.keys()
    return max(((actual[name] - value).norm() / value.norm()).item() for name, value in expected.items())


@pytest.mark.parametrize(
    ("kernels", "overrides", "new_order"),
    [
        ("reference", [], False),
        ("triton", [], False),
        ("auto", ["model.num_classes=5", "model.blocks=2", "model.multipliers=[2,1,3]"], True),
        ("auto", ["model.low_resolution_size=2", "data.channels=1", "model.activation_checkpointing=true"], False),
    ],
    ids=["reference", "triton", "labels", "super-resolution"],
)
def test_matches_torchcfm_in_output_and_every_gradient(device, kernels, overrides, new_order):
    config = load_config("tiny", [*SMALL, f"kernels={kernels}", "model.time_scale=1", *overrides])
    peer, network = randomised(torchcfm(config, use_new_attention_order=new_order)), build_network(config)
    load_torchcfm(network, dict(sorted(peer.state_dict().items())), new_order)  # sorted, as safetensors keeps it
    peer, network = peer.to(device), network.to(device)
    x, t = torch.randn(2, *config.sample_shape, device=device), torch.rand(2, device=device)
    labels = torch.tensor([4, 1], device=device) if config.model.num_classes else None
    small = torch.randn(2, 1, 2, 2, device=device) if config.model.low_resolution_size else None
    enlarged = [] if small is None else [F.interpolate(small, 8, mode="bilinear")]

    expected = output_and_gradients(peer, lambda x: peer(t, torch.cat([x, *enlarged], 1), labels), x)
    ends = {name: expected.pop(name) for name in ("output", "x")}
    expected = ends | from_torchcfm(expected, config.model, new_order)
    actual = output_and_gradients(network, lambda x: network(x, t, small if labels is None else labels), x)
    assert worst_error(actual, expected) < 1e-4


def test_refuses_another_architectures_weights():
    config = load_config("tiny", SMALL)
    with pytest.raises(FmengineError, match="does not fit"):
        load_torchcfm(build_network(config), torchcfm(config, resblock_updown=False).state_dict())


@pytest.mark.parametrize("preset", ["cifar10", "in32", "in64", "in128", "sr64_256"])
def test_parameters_are_torchcfms_and_suit_deepspeed(preset):
    config = load_config(preset)
    with torch.device("meta"):
        network, peer = build_network(config), torchcfm(config)
    sizes = [each.numel() for each in network.parameters()]
    assert sum(sizes) == sum(each.numel() for each in peer.parameters())
    assert preset != "in128" or sum(sizes) == 542_804_483
    assert all(each.is_contiguous() for each in network.parameters()) and not list(network.buffers())
    # ZeRO lays parameters end to end, and tensor cores want each to start on 16 bytes.
    assert all(size % 8 == 0 for size in sizes[:-1])


def test_starts_as_the_zero_field_with_weights_that_follow_the_seed():
    config = load_config("tiny", SMALLEST)
    first = build_network(config)
    torch.manual_seed(0)
    second = build_network(config)
    assert all(map(torch.equal, first.parameters(), second.parameters()))
    assert not first(torch.randn(2, 3, 4, 4), torch.rand(2)).any()


def test_no_label_is_the_extra_row():
    network, x, t = ours(*SMALLEST, "model.num_classes=2"), torch.randn(2, 3, 4, 4), torch.rand(2)
    assert torch.equal(network(x, t), network(x, t, torch.tensor([2, 2])))
    assert not torch.allclose(network(x, t), network(x, t, torch.tensor([0, 1])))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_weights_take_and_give_float32(device, dtype):
    """t = 0.3 is 300 radians, which 16 bits would miss by up to one."""
    network = ours(*SMALLEST, device=device)
    actual, expected = run(copy.deepcopy(network).to(dtype)), run(network)
    assert actual["output"].dtype == actual["x"].dtype == torch.float32 and actual["output"].is_contiguous()
    assert worst_error(actual, expected) < 16 * torch.finfo(dtype).eps


def test_fp8_runs_the_inner_convolutions_and_agrees_with_its_emulation(device):
    if not has_fp8(device):
        pytest.skip("no FP8 on this GPU")
    one_level = [*SMALLEST, "model.multipliers=[1]"]
    exact, emulated = (
        run(ours(*one_level, "kernels=reference", f"precision={each}", device=device)) for each in ("fp32", "fp8")
    )
    with record_launches() as launches:
        actual = run(ours(*one_level, "kernels=triton", "precision=fp8", device=device))
    assert sum(launch.name == "fp8_convolve" for launch in launches) == 2 * 10  # five blocks, there and back
    assert 0.01 < worst_error(emulated, exact) < 0.3
    assert worst_error(actual, emulated) < worst_error(emulated, exact)


@pytest.mark.slow
def test_fp8_with_norms_of_two_passes_and_checkpointing(device):
    """Here a norm rounds the gradient for the convolution before it, and makes its output again for the one after."""
    if not has_fp8(device):
        pytest.skip("no FP8 on this GPU")
    small = [*SMALLEST, "model.multipliers=[1]", "precision=fp8", "model.activation_checkpointing=true"]
    exact, emulated = (
        run(ours(*small, "kernels=reference", each, device=device)) for each in ("precision=fp32", "seed=0")
    )
    with pytest.MonkeyPatch.context() as patch, record_launches() as launches:
        patch.setattr(launchers, "BACKWARD", lambda *_: Tiling(rows=16, lanes=64, warps=4, span=16))
        actual = run(ours(*small, "kernels=triton", device=device))
    names = [launch.name for launch in launches]
    assert names.count("norm_backward_sums") == names.count("norm_backward_apply")
    assert worst_error(actual, emulated) < worst_error(emulated, exact)


def test_padding_the_two_ends_as_on_a_gpu_changes_nothing(monkeypatch):
    plain = run(ours(*SMALLEST))
    monkeypatch.setattr(layers, "_padding", lambda channels, _: -channels % layers.CHANNEL_MULTIPLE)
    assert worst_error(run(ours(*SMALLEST)), plain) < 1e-5


def field_and_points(*overrides, dtype=torch.float64, side=4):
    network, generator = ours(*SMALLEST, *overrides).to(dtype), torch.Generator().manual_seed(3)
    x, direction, probe = torch.randn(3, 2, 3, side, side, generator=generator, dtype=dtype)
    return network, x, torch.tensor([0.3, 0.9], dtype=dtype), direction, probe


def tangent(network, x, t, direction, _):
    return torch.func.jvp(network, (x, t), (direction, torch.ones_like(t)))[1]


def dual_tangent(network, x, t, direction, _):
    with forward_ad.dual_level():
        out = network(forward_ad.make_dual(x, direction), forward_ad.make_dual(t, torch.ones_like(t)))
        return forward_ad.unpack_dual(out).tangent


def curvature(network, x, t, direction, probe):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(torch.autograd.grad(network(x, t), x, probe, create_graph=True), x, direction)[0]


def by_differences(derivative, side, *overrides):
    network, x, t, direction, probe = field_and_points("kernels=reference", *overrides, side=side)

    def at(step):
        if derivative is not curvature:
            return network(x + step * direction, t + step)
        moved = (x + step * direction).requires_grad_()
        return torch.autograd.grad(network(moved, t), moved, probe)[0]

    return (at(1e-6) - at(-1e-6)) / 2e-6


@pytest.mark.parametrize("derivative", [tangent, dual_tangent, curvature])
@pytest.mark.parametrize("override, side", [("seed=0", 4), ("model.activation_checkpointing=true", 5)])
def test_the_reference_has_every_derivative(derivative, override, side):
    network, *points = field_and_points("kernels=reference", override, side=side)
    expected = by_differences(derivative, side)
    for trainable in (True, False):
        assert worst_error({0: derivative(network.requires_grad_(trainable), *points)}, {0: expected}) < 1e-6


def test_a_loss_on_a_tangent_or_a_gradient_trains_the_weights():
    network, x, t, direction, probe = field_and_points("kernels=reference")
    weight = network.blocks[0].conv1.weight
    change = torch.randn_like(weight)

    def loss():
        leaf = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(network(leaf, t), leaf, probe, create_graph=True)
        return gradient.square().sum() + tangent(network, x, t, direction, probe).square().sum()

    slope, ends = (torch.autograd.grad(loss(), weight)[0] * change).sum(), []
    for step in (1e-7, -2e-7):
        weight.data += step * change
        ends.append(loss())
    torch.testing.assert_close(slope, (ends[0] - ends[1]) / 2e-7, rtol=1e-5, atol=0)


@pytest.mark.parametrize("derivative", [tangent, dual_tangent, curvature])
@pytest.mark.parametrize("override", ["kernels=auto", "kernels=triton", "precision=fp8", "large norms"])
def test_elsewhere_a_derivative_is_right_or_raises(derivative, override, device, monkeypatch):
    if override == "large norms":
        monkeypatch.setattr(cpu, "SMALL", 0)
    overrides = ["model.multipliers=[1]", *[override] * ("=" in override)]
    network, *points = field_and_points(*overrides)
    try:
        actual = derivative(network.float().to(device), *(each.float().to(device) for each in points))
    except (ValueError, RuntimeError) as error:  # NotImplementedError is a RuntimeError
        assert re.search("second derivative|jvp|functorch", str(error))
        assert device.type == "cuda" or override != "kernels=auto"
    else:
        assert worst_error({0: actual.cpu()}, {0: by_differences(derivative, 4, overrides[0])}) < 1e-3


def test_the_mlp_has_five_hidden_layers_of_512_and_depends_on_time():
    network, x = build_network(load_config("checkerboard")), torch.randn(4, 2)
    assert [len(each) for each in network.parameters() if each.dim() == 2] == [512] * 5 + [2]
    assert not torch.allclose(network(x, torch.zeros(4)), network(x, torch.full((4,), 0.1)))


@pytest.mark.parametrize(
    ("override", "x", "t", "cond", "message"),
    [
        ("seed=0", (2, 1, 4, 4), (2,), None, r"x must be \[N, 3"),
        ("seed=0", (2, 3, 4, 4), (), None, "one time a sample"),
        ("seed=0", (2, 3, 4, 4), (2,), torch.zeros(2, dtype=torch.int64), "unconditional"),
        ("model.num_classes=2", (2, 3, 4, 4), (2,), torch.zeros(2), "int64 label"),
        ("model.low_resolution_size=2", (2, 3, 4, 4), (2,), None, "to enlarge"),
        ("model.low_resolution_size=2", (2, 3, 4, 4), (2,), torch.zeros(2, 3, 2, 2, dtype=torch.uint8), "floats"),
    ],
)
def test_bad_inputs(override, x, t, cond, message):
    with pytest.raises(FmengineError, match=message):
        ours(*SMALLEST, override)(torch.zeros(x), torch.zeros(t), cond)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.02), (torch.bfloat16, 0.15)])
def test_a_real_network_on_the_kernels(dtype, tolerance):
    with torch.device("cuda"):
        reference = randomised(build_network(load_config("cifar10", ["kernels=reference"])))
        network = build_network(load_config("cifar10")).to(dtype)
    network.load_state_dict(reference.state_dict())
    assert worst_error(run(network, side=32), run(reference, side=32)) < tolerance
