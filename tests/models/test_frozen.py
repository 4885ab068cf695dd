"""A frozen network does no work on weights alone, and never uses weights that it no longer has."""

import copy
import ctypes
import io
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fmengine.config import load_config
from fmengine.models import build_network, frozen, layers
from fmengine.models.build import meta_inputs, meta_network
from fmkernels.runtime import record_launches

SMALLEST = ["data.image_size=4", "model.multipliers=[1,1]", "model.groups=4", "kernels=reference"]
X, T = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0)), torch.tensor([0.3, 0.9])


@pytest.fixture(autouse=True)
def padded_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(layers, "_padding", lambda channels, _: -channels % layers.CHANNEL_MULTIPLE)


def network_of(*overrides, seed=0):
    torch.manual_seed(seed)
    network = build_network(load_config("tiny", [*SMALLEST, *overrides])).requires_grad_(False)
    for weight in network.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return network


def evaluate(network, x=X, t=T):
    x = x.clone().requires_grad_()
    out = network(x, t)
    return torch.stack([out.detach(), *torch.autograd.grad(out, x, torch.ones_like(out))])


def afresh(network):
    """Nothing is kept for weights that are trained."""
    return evaluate(copy.deepcopy(network).requires_grad_(True))


class WorkOnWeights(TorchDispatchMode):
    """Lists the ops that read a weight and nothing that depends on the `inputs`."""

    def __init__(self, network, inputs):
        super().__init__()
        self.weights, self.found = {each.untyped_storage() for each in network.parameters()}, []
        self.live = {each.untyped_storage() for each in inputs}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        read, written = ({x.untyped_storage() for x in tree_leaves(y) if torch.is_tensor(x)} for y in (args, out))
        if read & self.live or "empty" in op.__name__:  # what is empty is a kernel's to fill
            self.live |= written - self.weights
        elif read & self.weights and not op.is_view:
            self.found.append(op.__name__)
        return out


def work_on_weights(network, x, t, with_gradient):
    with WorkOnWeights(network, [x, t]) as mode, record_launches() as launches:
        evaluate(network, x, t) if with_gradient else network(x, t)
    return mode.found + [each.name for each in launches if each.args[0].untyped_storage() in mode.weights]


@pytest.mark.parametrize("with_gradient", [False, True], ids=["sampling", "likelihood"])
@pytest.mark.parametrize("dtype, precision", [("float16", "fp32"), ("float32", "fp32"), ("bfloat16", "fp8")])
def test_a_gpus_second_evaluation_does_no_work_on_weights_alone(dtype, precision, with_gradient):
    config = load_config("tiny", [*SMALLEST, "kernels=triton", f"precision={precision}"])
    network, (x, t, _) = meta_network(config, getattr(torch, dtype)).requires_grad_(False), meta_inputs(config, 2)
    assert {"add.Tensor", "constant_pad_nd.default"} <= set(work_on_weights(network, x, t, with_gradient))
    assert not work_on_weights(network, x, t, with_gradient)


@pytest.mark.parametrize("override", ["kernels=auto", "kernels=reference", "precision=fp8"])
def test_nor_does_a_cpus(override):
    network = network_of(override)
    assert work_on_weights(network, X, T, True)
    assert not work_on_weights(network, X, T, True)
    assert torch.equal(evaluate(network), afresh(network))


def each_weight(change):
    return lambda network: [change(weight) for weight in network.parameters()]


CHANGES = {
    "in place": each_weight(lambda weight: weight.mul_(1.5)),
    "through .data": each_weight(lambda weight: weight.data.mul_(1.5)),
    "new .data": each_weight(lambda weight: setattr(weight, "data", weight * 1.5)),
    "through NumPy": each_weight(lambda weight: weight.numpy().__imul__(1.5)),
    "loaded": lambda network: network.load_state_dict(network_of(seed=1).state_dict()),
    "assigned": lambda network: network.load_state_dict(network_of(seed=1).state_dict(), assign=True),
    "moved and back": lambda network: network.bfloat16().float(),
    "one bias": lambda network: network.blocks[-1].shortcut.bias.data.add_(torch.arange(32)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_used(change):
    network = network_of("precision=fp8")
    before = evaluate(network)
    CHANGES[change](network)
    assert torch.equal(evaluate(network), afresh(network)) and not torch.equal(before, afresh(network))


def scale_unmarked(network):
    """As CUDA's multi-tensor kernels do, which take a const pointer to what they write (MultiTensorApply.cuh)."""
    for weight in network.parameters():
        scaled = (1.5 * weight).detach()
        ctypes.memmove(torch._C._data_address(weight), scaled.data_ptr(), scaled.nbytes)


def test_weights_written_as_by_a_foreach_op_on_cuda_are_used():
    network = network_of("precision=fp8")
    evaluate(network)
    scale_unmarked(network)
    torch.autograd.graph.increment_version(list(network.parameters()))
    assert torch.equal(evaluate(network), afresh(network))


def test_weights_written_as_by_fused_adam_between_two_likelihoods_are_used():
    network = network_of("precision=fp8")
    evaluate(network)
    network.requires_grad_(True)(X, T)
    scale_unmarked(network)
    assert torch.equal(evaluate(network.requires_grad_(False)), afresh(network))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_an_optimisers_step_on_cuda_is_seen(kind):
    network, x, t = network_of().cuda(), X.cuda(), T.cuda()
    network(x, t)
    network.requires_grad_(True)(x, t).sum().backward()
    torch.optim.Adam(network.parameters(), lr=0.1, **{kind: True}).step()
    out = network.requires_grad_(False)(x, t)
    torch.testing.assert_close(out, copy.deepcopy(network)(x, t), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("alias", ["one buffer", "NumPy"])
def test_weights_may_be_written_through_an_older_alias(alias):
    network = network_of()
    aliases = [torch.nn.utils.parameters_to_vector(network.parameters())]
    torch.nn.utils.vector_to_parameters(aliases[0], network.parameters())
    aliases = aliases if alias == "one buffer" else [aliases[0].numpy()]
    evaluate(network)
    aliases[0] *= 1.5
    assert torch.equal(evaluate(network), afresh(network))


def test_nothing_kept_shows_in_a_copy_or_stands_in_the_way_of_a_gradient():
    network, file = network_of("precision=fp8"), io.BytesIO()
    names = list(network.state_dict())
    with torch.inference_mode():
        network(X, T)
    assert torch.equal(evaluate(network), afresh(network))
    torch.save(network.state_dict(), file)
    assert list(torch.load(io.BytesIO(file.getvalue()))) == names and not list(network.buffers())
    network.requires_grad_(True)(X, T).sum().backward()
    assert all(weight.grad is not None for weight in network.parameters())


def test_a_graph_reads_what_is_kept_only_while_it_is_held(monkeypatch):
    layer, calls = torch.nn.Linear(2, 2).requires_grad_(False), []

    def double(weight):
        calls.append(1)
        return [2 * weight]

    (kept,) = frozen.derived(double, [layer.weight])
    with monkeypatch.context() as patch:
        patch.setattr(frozen, "_capturing", lambda _: True)
        assert frozen.derived(double, [layer.weight])[0] is not kept
        with frozen.held(layer):
            assert frozen.derived(double, [layer.weight])[0] is kept and len(calls) == 2
    address = kept.data_ptr()
    layer.weight.data += 1
    with frozen.held(layer):  # as before a replay, which calls no Python
        assert torch.equal(kept, 2 * layer.weight) and kept.data_ptr() == address


@pytest.mark.gpu
@pytest.mark.parametrize("hold", [nullcontext, frozen.held])
def test_a_captured_graph_follows_new_weights(hold):
    network, x, t = network_of("kernels=auto").to("cuda", torch.bfloat16), X.cuda(), T.cuda()
    network(x, t)
    with hold(network), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = network(x, t)
    CHANGES["through .data"](network)
    with hold(network):
        graph.replay()
    torch.testing.assert_close(out, copy.deepcopy(network)(x, t), atol=0.03, rtol=0.03)
