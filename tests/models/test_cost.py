"""The counter against closed forms and PyTorch's own, and what it counts for the paper's largest network."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fmengine.config import load_config
from fmengine.models import build_network
from fmengine.models.cost import BATCH, count_cost, trace_step
from fmengine.models.counting import trace

COPIES = {"cat", "stack", "clone", "copy_", "_to_copy"}


def test_a_linear_layer_and_an_activation():
    x, weight = torch.empty(5, 7, device="meta"), torch.empty(7, 3, device="meta", requires_grad=True)
    counted = trace(lambda: torch.autograd.grad((x @ weight).sigmoid(), weight, x.new_empty(5, 3)), [weight])
    assert [op.name for op in counted.ops] == ["mm", "sigmoid", "sigmoid_backward", "mm"]
    assert counted.flops == 2 * (2 * 5 * 7 * 3)
    assert counted.non_matmul_bytes == 4 * 15 * (2 + 3)
    assert counted.saved_bytes == 4 * (35 + 15)


def test_flops_are_what_pytorch_counts_on_real_tensors():
    config = load_config("tiny", ["data.image_size=8"])
    network, x, t = build_network(config).requires_grad_(False), torch.randn(2, 3, 8, 8), torch.rand(2)
    network(x, t)  # folds its weights
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        network(x, t)
    padding = 2 * 2 * (2 * 64 * 9 * 32 * 5)  # a GPU's two ends have 8 channels for the CPU's 3
    assert trace_step(config, "sample", batch=2).flops == counter.get_total_flops() + padding


def test_in128_copies_no_activation_and_recomputes_no_convolution():
    config = load_config("in128")
    train, sample, likelihood = (trace_step(config, step) for step in ("train", "sample", "likelihood"))
    for counted in (train, sample, likelihood):
        copied = {op.shape for op in counted.ops if op.name in COPIES and len(op.shape) > 2}
        assert all(shape[0] != BATCH or min(shape[1], shape[-1]) <= 8 for shape in copied)  # the image's own channels
        assert not [op for op in counted.ops if op.name.startswith("add") and not op.flops and op.bytes_moved > 1e8]
    convolutions = [sum(op.name == "convolution" for op in each.ops) for each in (train, sample)]
    assert convolutions == [92, 92]
    assert likelihood.flops <= 2.1 * sample.flops
    assert "norm_backward_parameters" not in {op.name for op in likelihood.ops}


def test_fp8_makes_few_passes_of_its_own():
    counted = trace_step(load_config("in128", ["precision=fp8"]))
    assert counted.non_matmul_bytes / BATCH <= 2.9e9
    assert sum(op.bytes_moved for op in counted.ops) / BATCH <= 5.0e9  # so they are gone, not moved into the matmuls
    assert counted.saved_bytes / BATCH <= 0.4e9
    assert sum(op.name == "linalg_vector_norm" for op in counted.ops) == 86  # the weights' peaks, and no gradient's


def test_the_meta_device_makes_the_launches_that_real_tensors_do(device):
    config = load_config("tiny", ["data.image_size=4", "model.multipliers=[1,1]", "model.groups=4", "kernels=triton"])
    network = build_network(config).to(device).requires_grad_(False)
    x, t = torch.randn(1, 3, 4, 4, device=device, requires_grad=True), torch.rand(1, device=device)
    real = trace(lambda: torch.autograd.grad(network(x, t), x, torch.empty_like(x).zero_()))
    meta = trace_step(config, "likelihood", batch=1, dtype=torch.float32)
    assert [(each.name, each.bytes_moved) for each in real.launches] == [
        (each.name, each.bytes_moved) for each in meta.launches
    ]
    assert not [
        op for op in real.ops if op.name in COPIES and op.shape in {(1, 32, 4, 4), (1, 4, 4, 32), (1, 32, 2, 2)}
    ]


def test_checkpointing_trades_flops_for_memory():
    plain, checkpointed = (
        count_cost(load_config("tiny", [f"model.activation_checkpointing={on}"])) for on in ("false", "true")
    )
    assert checkpointed.saved_bytes_per_image < 0.5 * plain.saved_bytes_per_image
    assert 1.1 < checkpointed.train_flops_per_image / plain.train_flops_per_image <= 4 / 3


def test_in128_beside_torchcfm(tmp_path):
    pytest.importorskip("torchcfm")
    script = Path(__file__).parents[2] / "benchmarks" / "step_cost.py"
    options = ["--parts", "networks", "--steps", "train", "--json", tmp_path / "cost.json"]
    subprocess.run([sys.executable, script, *options], check=True)
    headline = json.loads((tmp_path / "cost.json").read_bytes())["headline"]
    assert headline["in128_train_non_matmul_gb_ours"] <= 3.0
    assert headline["in128_train_gflop_ours"] <= 0.97 * headline["in128_train_gflop_stock"]
    assert headline["in128_train_saved_gb_ours"] <= 0.5 * headline["in128_train_saved_gb_stock"]
