"""The benchmarks' baselines, and the counts of a step. The timings are rehearsed with the GPU report."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fmengine import load_config
from fmengine.models import build_network

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TWO_LEVELS = ["data.image_size=8", "model.multipliers=[1,1]", "model.attention_sizes=[4]"]

pytest.importorskip("torchcfm")


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_the_tuned_baseline_is_the_stock_one_and_has_our_parameter_count(benchmark_module):
    baselines, config = benchmark_module("baselines"), load_config("tiny", TWO_LEVELS)
    stock, tuned = baselines.stock_unet(config), baselines.tuned_unet(config)
    torch.manual_seed(0)
    for parameter, twin in zip(stock.parameters(), tuned.parameters(), strict=True):
        twin.detach().copy_(parameter.detach().normal_(std=0.1))
    graphs = []
    baselines.compile_blocks(*baselines.blocks_of(tuned).values(), backend=lambda graph, _: graphs.append(1) or graph)
    x, t = torch.randn(2, 3, 8, 8), torch.rand(2)
    torch.testing.assert_close(tuned(t, x.contiguous(memory_format=torch.channels_last)), stock(t, x))
    assert 0 < len(graphs) < len(baselines.blocks_of(tuned))
    assert sum(map(torch.numel, stock.parameters())) == sum(map(torch.numel, build_network(config).parameters()))


@pytest.mark.slow
@pytest.mark.parametrize("step", ["train", "sample", "likelihood"])
def test_blocks_compiled_ahead_are_found_in_the_cache(tmp_path, monkeypatch, step):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    setting = f"""
import harness, ahead, baselines, fmengine, torch
from solving import libraries, networks
setting = baselines.Setting(fmengine.load_config("tiny", harness.TOY_NETWORK), "{step}", "bf16")
"""
    compiling = "for job in ahead.block_jobs(setting, 3): job()"
    using = """
x = torch.randn(3, 3, 8, 8, device=harness.DEVICE)
if setting.step == "train":
    network = setting.unet(tuned=True).to(harness.DEVICE)
    baselines.compile_blocks(*baselines.blocks_of(network).values())
    with setting.autocast():
        out = network(x[:, 0, 0, 0], x.contiguous(memory_format=torch.channels_last))
    out.sum().backward()
else:
    libraries.flow_matching(networks.build("compiled", setting), libraries.Job(setting.step, "heun", 1))(x)
counts = torch._dynamo.utils.counters["aot_autograd"]
assert counts["autograd_cache_hit"] == counts["total"] > 0, counts
"""
    for script in (compiling, using):
        subprocess.run([sys.executable, "-c", setting + script], cwd=BENCHMARKS, check=True)


def test_fused_adam_is_counted_as_four_reads_and_three_writes(benchmark_module):
    counted = benchmark_module("counting.optimiser").count_adam(load_config("in128"), fused=True)
    assert counted["bytes_a_parameter"] == pytest.approx(7 * 4, rel=0.01) and counted["ops"] < 5


def test_inductor_fuses_what_follows_a_norm(benchmark_module):
    step_cost, config = (
        benchmark_module("step_cost"),
        load_config("tiny", ["data.image_size=8", "model.multipliers=[1]"]),
    )
    compiled = step_cost.count_compiled(config, "sample", 48)
    stock = step_cost.count_traced(config, "sample", 48, with_stock=True)[-1]
    assert stock["non_matmul_gb"] / 10 < compiled["non_matmul_gb"] < stock["non_matmul_gb"] / 2
    assert compiled["matmul_gb"] == pytest.approx(stock["matmul_gb"], rel=0.2)
