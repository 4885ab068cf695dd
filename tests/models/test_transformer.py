import math

import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn
from torch._dynamo.utils import counters

from fmengine import FmengineError, load_config
from fmengine.flow import condition_of
from fmengine.models import build_network, network_of
from fmengine.training.plan import make_plan

SMALL = ["model.channels=16", "model.head_channels=8", "model.blocks=3", "model.patch_size=2", "data.image_size=4x6"]
FULL = ["model.num_classes=3", "model.class_tokens=2", "model.bottleneck=5"]


def randomised(*settings, preset="in256-transformer"):
    config = load_config(preset, [*SMALL, *FULL, *settings])
    network, generator = build_network(config), torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        weight.data = 0.3 * torch.randn(weight.shape, generator=generator) + name.endswith("gain")
    x = torch.randn(3, *config.sample_shape, generator=generator)
    cond = torch.tensor([2, 0, 3]) if config.model.num_classes else condition_of(config).example(3, "cpu")
    return network, (x, torch.tensor([0.1, 0.5, 0.9]), cond)


def waves(value, count):
    angles = value * 10_000 ** -(torch.arange(count // 2).double() / (count // 2))
    return torch.cat([angles.cos(), angles.sin()])


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def plain_block(w, h, modulation, places):
    """One sample and one head at a time, with positions as complex phases."""
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.view(6, -1)
    qkv = ((rms(h) * (1 + scale) + shift) @ w["qkv_weight"].T + w["qkv_bias"]).view(len(h), 3, 2, 8)
    angles = torch.tensor([[axis * rate for axis in place for rate in (1, 0.01)] for place in places], dtype=h.dtype)
    heads = []
    for q, k, v in qkv.permute(2, 1, 0, 3):
        q, k = (torch.complex(*x.chunk(2, 1)) for x in (rms(q) * w["query_gain"], rms(k) * w["key_gain"]))
        scores = ((q * (1j * angles).exp()) @ (k * (1j * angles).exp()).conj().T).real / math.sqrt(8)
        heads.append(scores.softmax(1) @ v)
    h = h + gate * (torch.cat(heads, 1) @ w["mix_weight"].T + w["mix_bias"])
    a, b = ((rms(h) * (1 + mlp_scale) + mlp_shift) @ w["up_weight"].T + w["up_bias"]).chunk(2, 1)
    return h + mlp_gate * ((a * a.sigmoid() * b) @ w["down_weight"].T + w["down_bias"])


def plain_network(w, x, t, label):
    def linear(name, value):
        return w[f"{name}.weight"] @ value + w.get(f"{name}.bias", 0)

    embedding = linear("time.2", torch.nn.functional.silu(linear("time.0", waves(t, 16)))) + w["labels.weight"][label]
    modulation = linear("modulation", embedding * embedding.sigmoid())
    places = [(row, column) for row in range(2) for column in range(3)]
    patches = [x[:, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2].flatten() for row, column in places]
    h = torch.stack([linear("stem.1", linear("stem.0", patch)) for patch in patches])
    h = h + torch.stack([torch.cat([waves(row, 8), waves(column, 8)]) for row, column in places])
    for index in range(3):
        if index == 1:
            h, places = torch.cat([embedding + w["class_tokens"].view(2, 16), h]), [(0, 0)] * 2 + places
        own = {name.removeprefix(f"blocks.{index}."): weight for name, weight in w.items()}
        h = plain_block(own, h, modulation[96 * index : 96 * (index + 1)], places)
    out = [linear("head", rms(token) * (1 + modulation[-16:]) + modulation[-32:-16]).view(3, 2, 2) for token in h[2:]]
    return torch.cat([torch.cat(out[:3], 2), torch.cat(out[3:], 2)], 1)


def with_gradients(out, network):
    weights = list(network.parameters())
    return out, *torch.autograd.grad(out, weights, torch.linspace(-1, 1, out.numel()).view_as(out).to(out.dtype))


def test_it_agrees_with_a_plain_float64_version():
    network, (x, t, labels) = randomised()
    network, x, t = network.double(), x.double(), t.double()
    plain = torch.stack(
        [plain_network(dict(network.named_parameters()), *one) for one in zip(x, t, labels, strict=True)]
    )
    torch.testing.assert_close(with_gradients(network(x, t, labels), network), with_gradients(plain, network))


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compiler(request):
    """Inductor spends a minute in g++. Without it, all tracing and every guard are the same."""
    from fmengine.models import transformer

    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend=request.param):
        yield
    transformer._compiled.cache_clear()


def test_compiled_equals_eager_in_three_graphs_whatever_the_depth(compiler):
    (eager, inputs), (compiled, _) = randomised("model.blocks=6"), randomised("model.blocks=6", "compile=true")
    assert list(compiled.state_dict()) == list(eager.state_dict())
    for _ in range(2):
        found, expected = (with_gradients(network(*inputs), network) for network in (compiled, eager))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert counters["stats"]["unique_graphs"] == 3 and not counters["graph_break"]


def test_a_frozen_network_compiles_once_for_any_batch_and_goes_back_twice(compiler):
    (eager, (x, t, labels)), (compiled, _) = (
        randomised("model.class_tokens=0", f"compile={on}") for on in ("false", "true")
    )
    x, t, labels = (torch.cat([one, one, one]) for one in (x, t, labels))
    compiled.eval().requires_grad_(False)
    for size in (7, 5, 3):
        inputs = [one[:size].clone() for one in (x, t, labels)]
        torch.testing.assert_close(compiled(*inputs), eager(*inputs), rtol=1e-3, atol=1e-3)
    out = compiled(x.requires_grad_(), t, labels).sum()
    assert torch.equal(*(torch.autograd.grad(out, x, retain_graph=True)[0] for _ in range(2)))
    assert counters["stats"]["unique_graphs"] == 2 and not counters["graph_break"]


def test_patch_gains_filter_each_patch_by_its_cosine_transform():
    network, (x, t, labels) = randomised("model.patch_gains=true")
    for weight in (*network.head.parameters(), network.gains.weight):
        weight.data.zero_()
    past = network.gains.bias[24:].detach().view(3, 2, 2).numpy()
    out = network(x, t, labels).detach()
    for corner in (np.s_[0, :, :2, :2], np.s_[2, :, 2:, 4:]):
        expected = idctn(past * dctn(x[corner].numpy(), norm="ortho"), norm="ortho")
        np.testing.assert_allclose(out[corner], expected, atol=1e-5)


def test_only_the_gates_start_open():
    bias = build_network(load_config("tiny-transformer", SMALL)).modulation.bias
    assert bias.view(-1, 16).mean(1).tolist() == [0, 0, 1] * 6 + [0, 0]


def test_the_tiny_preset_trains_on_a_quarter_of_the_unets_flops():
    ours, unet = (make_plan(load_config(name, ["data.image_size=32"])) for name in ("tiny-transformer", "tiny-fast"))
    assert 4 * ours.steps * ours.batch_size * ours.train_flops_per_image <= 1000 * 32 * unet.train_flops_per_image


def test_the_reference_kernels_are_never_compiled():
    counters.clear()
    network, inputs = randomised("kernels=reference", "compile=true")
    network(*inputs)
    assert not counters["frames"]


def test_an_odd_size_is_the_corner_of_a_padded_one():
    network, (x, t, labels) = randomised()
    x[..., 3:, :], x[..., 5:] = 0, 0
    torch.testing.assert_close(network(x[..., :3, :5], t, labels), network(x, t, labels)[..., :3, :5])


@pytest.mark.parametrize(
    "settings",
    [
        ['data.condition={"shape": [5]}', "data.kind=table", "data.channels=7"],
        ['data.condition={"shape": [2, 4, 6]}', "data.kind=fields", "data.channels=5"],
        ["model.low_resolution_size=2"],
    ],
    ids=["table given a vector", "field given a field", "super-resolution"],
)
def test_every_output_follows_its_own_samples_condition(settings):
    network, (x, t, cond) = randomised("model.num_classes=null", "model.patch_gains=true", *settings)
    before = network(x, t, cond)
    cond[1] += 1
    moved = (network(x, t, cond) != before).flatten(1)
    assert before.shape == x.shape and moved[1].all() and not moved[[0, 2]].any()


def test_dropout_is_for_training_and_recomputing_repeats_it():
    results = []
    for recompute in ("true", "false"):
        network, inputs = randomised("model.dropout=0.5", f"model.activation_checkpointing={recompute}")
        torch.manual_seed(0)
        results.append(with_gradients(network(*inputs), network))
    torch.testing.assert_close(*results)
    without = randomised()[0](*inputs)
    assert not torch.allclose(results[0][0], without) and torch.equal(network.eval()(*inputs), without)


def test_muon_gets_the_hidden_matrices_alone():
    config = load_config("in256-transformer", [*SMALL, *FULL, "model.blocks=1", "model.patch_gains=true"])
    module = build_network(config)
    hidden = set(network_of(config).muon_matrices(module))
    names = {name.removesuffix("weight")[:-1] for name, weight in module.named_parameters() if weight in hidden}
    assert names == {"time.0", "time.2", "modulation", "blocks.0.qkv", "blocks.0.mix", "blocks.0.up", "blocks.0.down"}


def test_the_large_presets_have_the_published_size_and_a_fourteenth_of_the_flops():
    large, small, unet = (make_plan(load_config(name)) for name in ("in256-transformer", "in128-transformer", "in128"))
    assert large.parameters == pytest.approx(131e6, rel=0.01)
    assert large.forward_flops_per_image == pytest.approx(50e9, rel=0.02)
    assert 14 * small.forward_flops_per_image <= unet.forward_flops_per_image
    assert 14 * small.train_flops_per_image <= unet.train_flops_per_image


@pytest.mark.parametrize(
    ("setting", "cure"),
    [
        ("precision=fp8", "bf16"),
        ("model.head_channels=10", "multiple of 4"),
        ("flow.method=ddpm", "prediction=velocity"),
    ],
)
def test_what_it_cannot_honour_is_refused(setting, cure):
    with pytest.raises(FmengineError, match=cure):
        load_config("in256-transformer", [setting])
