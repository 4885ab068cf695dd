"""A user's module, with everything that ours lack: batch norm, dropout, and frozen, tied and channels-last weights."""

import os

import jobs
import pytest
import torch
from jobs import small, stage
from torch import nn

import fmengine
from fmengine import FmengineError
from fmengine.store import read_model
from fmengine.training import train


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 6, 3, padding=1)
        self.norm = nn.BatchNorm2d(6)
        self.frozen = nn.Conv2d(6, 6, 1).requires_grad_(False)
        self.hidden = nn.Conv2d(6, 6, 1)
        self.tied = self.hidden
        self.last = nn.Conv2d(6, 3, 3, padding=1)
        self.register_buffer("floor", torch.tensor(-torch.inf))
        self.register_buffer("frequency", torch.randn(1))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.unused = nn.Parameter(torch.ones(5))
        self.to(memory_format=torch.channels_last)

    def forward(self, x, t):
        t = (t * self.frequency).sin()
        h = self.norm(self.first(torch.cat([x, t.view(-1, 1, 1, 1).expand_as(x[:, :1])], dim=1)))
        h = nn.functional.dropout(self.hidden(self.frozen(h).relu()), 0.2, self.training)
        return self.gain * self.last(self.tied(h.maximum(self.floor)))


def seeded(seed):
    torch.manual_seed(seed)
    return Awkward()


def train_whole_and_resumed(whole, resumed):
    network = seeded(int(os.environ.get("RANK", 0)))  # only rank 0's draws may count
    train(whole, network=network)
    jobs.train_until(resumed, 3, network=seeded(0))
    train(resumed, network=seeded(1))
    return {name: tensor.tolist() for name, tensor in network.state_dict().items()}


@pytest.mark.parametrize(
    ("ranks", "overrides"), [(1, ["train.optimizer=muon"]), (2, ["precision=bf16"]), (2, [stage(3)])], ids=str
)
def test_it_trains_resumes_exactly_and_loads(tmp_path, ranks, overrides):
    whole, resumed = (small(tmp_path / name, "eval.held_out_images=4", *overrides) for name in ("whole", "resumed"))
    left_in_the_module = jobs.run(ranks, train_whole_and_resumed, whole, resumed)
    jobs.assert_same_run(resumed.output_dir, whole.output_dir)

    blank = seeded(2)
    field = fmengine.load(resumed.output_dir, device="cpu", network=blank)
    assert {name: tensor.tolist() for name, tensor in field.network.state_dict().items()} == left_in_the_module
    assert torch.equal(blank.first.weight, seeded(2).first.weight)
    assert torch.equal(field.network.frozen.weight, seeded(0).frozen.weight)
    assert not torch.equal(field.network.hidden.weight, seeded(0).hidden.weight)
    assert field.network.norm.num_batches_tracked == whole.train.steps

    x, t = torch.randn(2, 3, 4, 4), torch.rand(2)
    in_bf16 = fmengine.load(resumed.output_dir, device="cpu", precision="bf16", network=blank)(x, t)
    assert 0 < jobs.distance(in_bf16, field(x, t)) < 0.05
    with pytest.raises(FmengineError, match=r"network=YourModule\(\)"):
        fmengine.load(resumed.output_dir)


def train_with_a_bad_third_step(config):
    network = seeded(0)
    network.first.register_forward_hook(lambda *args: args[-1] * (torch.nan if next(calls) == 3 else 1))
    calls = iter(range(100))  # the first call measures the network
    train(config, network=network)


def test_a_skipped_step_leaves_no_nan_in_a_batch_norm(tmp_path):
    jobs.run(1, train_with_a_bad_third_step, small(tmp_path / "run"))
    weights = read_model(tmp_path / "run").weights
    assert jobs.rows(tmp_path / "run")[1]["skipped_steps"] == [3]
    assert weights["norm.running_mean"].isfinite().all()
    assert weights["norm.num_batches_tracked"] == 5


def train_one_channel_short(config):
    network = seeded(0)
    network.last = nn.Conv2d(6, 1, 1)
    train(config, network=network)


def test_an_output_that_would_broadcast_is_refused(tmp_path):
    with pytest.raises(FmengineError, match=r"shaped like x, \[2, 3, 4, 4\], not \[2, 1, 4, 4\]"):
        jobs.run(1, train_one_channel_short, small(tmp_path / "run"))
