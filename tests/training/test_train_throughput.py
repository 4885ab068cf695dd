"""The benchmark's peers. The benchmark itself is rehearsed with the GPU report."""

import runpy

import jobs
import pytest
import torch

from fmengine import load_config
from fmengine.models import build_network


def test_the_tuned_peer_is_the_stock_peer_and_has_our_parameter_count():
    pytest.importorskip("torchcfm")
    peers = runpy.run_path(str(jobs.ROOT / "benchmarks" / "peers.py"))
    config = load_config("tiny", ["data.image_size=8", "model.attention_sizes=[4]"])
    stock, tuned = peers["stock_unet"](config), peers["tuned_unet"](config)
    torch.manual_seed(0)
    for parameter, twin in zip(stock.parameters(), tuned.parameters(), strict=True):
        twin.detach().copy_(parameter.detach().normal_(std=0.1))
    x, t = torch.randn(2, 3, 8, 8), torch.rand(2)
    assert jobs.distance(tuned(t, x), stock(t, x)) < 1e-5
    assert sum(map(torch.numel, stock.parameters())) == sum(map(torch.numel, build_network(config).parameters()))
