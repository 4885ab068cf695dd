"""However a run is spread over ranks, stages and micro-batches, it is the same run."""

import os
from collections import Counter
from unittest import mock

import jobs
import pytest
import torch
import torch.distributed as dist
from jobs import MLP, small, stage

from fmengine.data import training_batches
from fmengine.flow import Draws, build_objective
from fmengine.models import network_of
from fmengine.store import read_model
from fmengine.training import Learner, train
from fmengine.training.optimizers import ema_decay, learning_rate
from fmengine.training.settle import settle

STAGES = (1, 2, 3)
# Its default leaves every parameter of so small a network whole on all ranks, which would test nothing.
SHARD_ALL = "deepspeed.zero_optimization.stage3_param_persistence_threshold=10"
LAYOUTS = {
    **{f"stage {number}": [stage(number), SHARD_ALL] for number in STAGES},
    **{f"stage {number}, accumulating": [stage(number), "train.micro_batch_size=2"] for number in STAGES},
    "stage 3, recomputing": [stage(3), SHARD_ALL, "model.activation_checkpointing=true"],
    "stage 2, offloaded": [stage(2), jobs.OFFLOAD],
    "stage 2, round robin": [stage(2), "deepspeed.zero_optimization.round_robin_gradients=true"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    jobs.run(1, jobs.train_each, small(folder / "alone"))
    return folder


def plain_loop(config):
    """The same training in float64 with nothing but PyTorch: the weights and their EMA."""
    network, objective = network_of(config).initial().double(), build_objective(config.flow)
    adam = jobs.adamw(network.parameters(), config.train.weight_decay)
    ema = {name: torch.zeros_like(value) for name, value in network.state_dict().items()}
    dataset = settle(config).dataset
    with training_batches(dataset, seed=config.seed, batch_size=config.train.batch_size, flip=True) as batches:
        for step, batch in zip(range(config.train.steps), batches, strict=False):

            def in_float64(x, t, *cond):
                return network(x.double(), t.double(), *cond)

            objective(in_float64, *next(Draws(config).training([batch]))).mean().backward()
            if config.train.max_gradient_norm:
                torch.nn.utils.clip_grad_norm_(network.parameters(), config.train.max_gradient_norm)
            for group in adam.param_groups:
                group["lr"] = learning_rate(config.train, step)
            adam.step()
            adam.zero_grad()
            decay = ema_decay(config.train, step + 1)
            ema = {name: decay * ema[name] + (1 - decay) * value for name, value in network.state_dict().items()}
    return network.state_dict(), ema


@pytest.mark.parametrize(
    "overrides", [[], ["train.max_gradient_norm=0.5", "model.num_classes=3"], ["train.weight_decay=3"]]
)
def test_one_process_matches_a_plain_pytorch_loop(tmp_path, overrides):
    config = small(tmp_path / "run", *overrides)
    jobs.run(1, jobs.train_each, config)
    initial = network_of(config).initial().state_dict()
    for expected, ema in zip(plain_loop(config), (False, True), strict=True):
        found = read_model(config.output_dir, ema=ema).weights
        moved = [torch.cat([(end[name] - initial[name]).flatten() for name in initial]) for end in (found, expected)]
        assert jobs.distance(*moved) < 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_match_one_process(runs, layout):
    jobs.run(2, jobs.train_each, small(runs / layout, *LAYOUTS[layout]))
    jobs.assert_close_run(runs / layout, runs / "alone")


def test_resuming_on_two_then_one_then_two_ranks_across_stages(runs):
    folder = runs / "moved"
    jobs.run(2, jobs.train_until, small(folder, stage(3), SHARD_ALL), 3)
    jobs.run(1, jobs.train_until, small(folder, stage(1), "train.micro_batch_size=4"), 4)
    jobs.run(2, jobs.train_until, small(folder, stage(2)), 6)
    jobs.run(2, jobs.train_each, small(folder, stage(3)))
    jobs.assert_close_run(folder, runs / "alone")


def whole_and_resumed(whole, resumed):
    train(whole)
    jobs.train_until(resumed, 3)
    train(resumed)


@pytest.mark.parametrize("number", STAGES)
def test_bf16_keeps_float32_state_and_resumes_exactly(runs, number):
    overrides = "precision=bf16", stage(number), SHARD_ALL, "train.micro_batch_size=2"
    whole, resumed = runs / f"bf16 {number}", runs / f"bf16 {number} resumed"
    jobs.run(2, whole_and_resumed, small(whole, *overrides), small(resumed, *overrides))
    jobs.assert_same_run(resumed, whole)
    found, in_fp32 = jobs.state(whole), jobs.state(runs / "alone")
    for part in ("weights", "ema"):
        assert (found[part] != found[part].bfloat16()).float().mean() > 0.9
        assert 1e-4 < jobs.distance(found[part], in_fp32[part]) < 1e-2
    assert jobs.distance(found["exp_avg"], in_fp32["exp_avg"]) < 0.05


def elements_sent(*configs):
    """For each config, the float32 and bf16 elements that this rank handed to collectives during its steps."""
    take, totals = Learner.step, []

    def counting(collective):
        def call(*args, **kwargs):
            tensor = args[0] if args else next(iter(kwargs.values()))
            totals[-1][tensor.dtype] += tensor.numel()
            return collective(*args, **kwargs)

        return call

    def take_counted(*args):
        with mock.patch.multiple(dist, all_reduce=counting(dist.all_reduce), reduce=counting(dist.reduce)):
            return take(*args)

    with mock.patch.object(Learner, "step", take_counted):
        for config in configs:
            totals.append(Counter())
            train(config)
    return totals


def test_by_default_gradients_are_reduced_once_a_step_in_float32(tmp_path):
    configs = [
        small(
            tmp_path / f"{precision}{micro}", f"precision={precision}", f"train.micro_batch_size={micro}", network=MLP
        )
        for precision in ("fp32", "bf16")
        for micro in (4, 1)
    ]
    parameters = sum(parameter.numel() for parameter in network_of(configs[0]).initial().parameters())
    for sent in jobs.run(2, elements_sent, *configs):
        assert set(sent) <= {torch.float32, torch.uint8}
        assert sent[torch.float32] / configs[0].train.steps == pytest.approx(parameters, abs=8)


def train_under_srun(config):
    rank = os.environ.pop("RANK")
    del os.environ["LOCAL_RANK"]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_STEP_NUM_TASKS=os.environ.pop("WORLD_SIZE"))
    train(config)
    return dist.get_world_size()


def test_ranks_with_only_slurms_variables_train_as_one_job(runs):
    assert jobs.run(2, train_under_srun, small(runs / "slurm")) == 2
    jobs.assert_close_run(runs / "slurm", runs / "alone")
