"""What we assume of DeepSpeed, what its settings may do, and how much a step costs outside the network."""

from contextlib import closing
from dataclasses import replace
from unittest import mock

import jobs
import pytest
import torch
from jobs import MLP, small, stage
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fmengine import FmengineError, load_config
from fmengine.data import Batch
from fmengine.flow import build_objective
from fmengine.models import Network, Workload, network_of
from fmengine.ranks import joined
from fmengine.training import Learner, choose_layout, train
from fmengine.training.zero import Zero


def errors_with_a_wrong_map(config):
    """Two of the U-Net's biases start as zeros of one length, so the weights alone cannot tell them apart."""
    true_map, names = Zero._slice_of_all_parameters, ["blocks.0.conv2.bias", "blocks.0.norm2.bias"]
    weights = network_of(config).initial().state_dict()
    assert torch.equal(weights[names[0]], weights[names[1]])
    swap = dict(zip(names, reversed(names), strict=True))
    faults = [
        lambda found: [replace(one, name=swap.get(one.name, one.name)) for one in found],
        lambda found: [one for one in found if one.name != names[0]],
        lambda found: found + [one for one in found if one.name == names[0]],
    ]
    errors = []
    for fault in faults:
        wrong_map = lambda *arguments, fault=fault: fault(list(true_map(*arguments)))  # noqa: E731
        with mock.patch.object(Zero, "_slice_of_all_parameters", wrong_map), pytest.raises(FmengineError) as error:
            train(config)
        errors.append(str(error.value))
    return errors


def test_fragments_that_are_swapped_missing_or_doubled_stop_every_rank_at_the_start(tmp_path):
    for errors in jobs.outcomes(2, errors_with_a_wrong_map, small(tmp_path / "run")):
        assert all("does not keep blocks.0." in error for error in errors)
    assert not (tmp_path / "run").exists()


def test_muon_is_the_same_when_offloaded(tmp_path):
    variants = [[], *([stage(number), jobs.OFFLOAD] for number in (1, 2, 3))]
    muon = "train.optimizer=muon", "train.weight_decay=1", "train.micro_batch_size=2"
    configs = [small(tmp_path / str(index), *muon, *one, network=MLP) for index, one in enumerate(variants)]
    jobs.run(2, jobs.train_each, *configs)
    for config in configs[1:]:
        jobs.assert_close_run(config.output_dir, configs[0].output_dir)


BAD_SETTINGS = {
    "zero_optimization.offload_optimizer.device": "moon",
    "zero_optimization.reduce_bucket_size": "auto",
    "zero_optimization.overlap_comm": "sometimes",
    "communication_data_type": "fp7",
    "data_types": "3",
    "data_types.grad_accum_dtype": "wide",
    "steps_per_prnt": "10",
    "steps_per_print": "often",
    "wall_clock_breakdown": "[1]",
}


def errors_of(configs):
    errors = []
    for config in configs:
        with pytest.raises(FmengineError) as error:
            train(config)
        errors.append(str(error.value))
    return errors


def test_a_bad_value_is_named_whenever_deepspeed_trips_over_it(tmp_path):
    harmless = "deepspeed.zero_optimization.allgather_bucket_size=1000"
    settings = [f"deepspeed.{key}={value}" for key, value in BAD_SETTINGS.items()]
    configs = [small(tmp_path / str(index), harmless, one, network=MLP) for index, one in enumerate(settings)]
    errors = jobs.run(1, errors_of, configs)
    for key, error in zip(BAD_SETTINGS, errors, strict=True):
        assert f"deepspeed.{key}" in error
    assert not any("allgather_bucket_size" in error for error in errors[:4])


def train_with_a_frozen_layer_at_times(*configs):
    """On each rank at other steps, so that the ranks' buckets fill in different orders."""

    def loss(network, x0, x1, t, cond):
        network.stem.requires_grad_(bool(t[0] < 0.5))
        return build_objective(configs[0].flow)(network, x0, x1, t, cond)

    for config in configs:
        train(config, loss=loss)


@pytest.mark.parametrize(
    ("work", "clipping"),
    [(jobs.train_each, 0.5), (train_with_a_frozen_layer_at_times, "null")],
    ids=["clipped", "unused"],
)
def test_our_buckets_give_the_bits_of_deepspeeds_own_reduction(tmp_path, work, clipping):
    shared = "precision=bf16", "train.micro_batch_size=2", f"train.max_gradient_norm={clipping}", "train.weight_decay=1"
    ours = small(tmp_path / "ours", *shared, "deepspeed.zero_optimization.reduce_bucket_size=100", network=MLP)
    theirs = small(tmp_path / "theirs", *shared, "deepspeed.communication_data_type=fp32", network=MLP)
    jobs.run(2, work, ours, theirs)
    assert max(row["gradient_norm"] for row in jobs.rows(ours.output_dir)) > 0.5
    torch.testing.assert_close(jobs.state(ours.output_dir), jobs.state(theirs.output_dir), rtol=0, atol=0)


class Idle(nn.Module):
    """As many parameters as in128 has tensors, and no op of its own."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *weights):
            ctx.gradients = [torch.from_numpy(weight.detach().view(torch.int16).numpy().copy()) for weight in weights]
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return None, *(one.view(torch.bfloat16) for one in ctx.gradients)

    def __init__(self, count):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(64) for _ in range(count))

    def forward(self, x, t):
        return self.Function.apply(x, *self.weights)


def ops_of_a_default_step():
    class Counting(TorchDispatchMode):
        ops = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.ops += not func.is_view
            return func(*args, **kwargs or {})

    count = len(list(network_of(load_config("in128")).skeleton().parameters()))
    config = load_config("tiny", ["precision=bf16", "train.batch_size=2"])
    with joined(training=True) as ranks, mock.patch.object(Network, "initial", lambda _: Idle(count)):
        layout = choose_layout(config, network_of(config), Workload(1, 1, 1), ranks)
        pixels = torch.zeros(layout.micro_batch, 16, 16, 3, dtype=torch.uint8)
        batch = Batch(pixels, None, torch.arange(layout.micro_batch), 0)
        with closing(Learner(config, network_of(config), layout, ranks)) as learner, Counting() as counting:
            assert learner.step(iter([batch]), 0).applied
            return counting.ops, count


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_default_step_issues_no_op_for_each_parameter(ranks):
    ops, parameters = jobs.run(ranks, ops_of_a_default_step)
    assert ops < parameters


def checks_and_tf32_by_first_step(config):
    checked, seen = [], []

    def loss(*arguments):
        seen.append((list(checked), torch.backends.cudnn.allow_tf32))
        return build_objective(config.flow)(*arguments)

    with mock.patch.object(Network, "check", lambda _, device, dtype: checked.append(str(dtype))):
        train(config, loss=loss)
    return seen[0], seen[-1][1], torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("precision", "checked"), [("fp32", []), ("bf16", ["torch.bfloat16"])])
def test_evaluations_kernels_are_checked_before_step_1_and_fp32_is_never_tf32(tmp_path, precision, checked):
    config = small(tmp_path / "run", f"precision={precision}", "train.steps=1", "eval.held_out_images=2", network=MLP)
    first_step, tf32_in_evaluation, tf32_afterwards = jobs.run(1, checks_and_tf32_by_first_step, config)
    assert first_step == ([*checked, "torch.float32"], precision == "bf16")
    assert (tf32_in_evaluation, tf32_afterwards) == (False, True)


def train_on_two_reentrant_checkpoints(config):
    def loss(network, x0, x1, t, cond):
        x = x0.requires_grad_()
        for _ in range(2):
            x = x + checkpoint(network, x, t, use_reentrant=True)
        return (x - x1).square().mean(1)

    train(config, loss=loss)


def test_a_weight_that_gets_two_gradients_in_one_pass_is_refused_and_does_not_lose_one(tmp_path):
    config = small(tmp_path / "run", "precision=bf16", network=MLP)
    with pytest.raises(FmengineError, match="use_reentrant=False"):
        jobs.run(1, train_on_two_reentrant_checkpoints, config)
