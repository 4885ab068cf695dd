"""A loss that climbs is reported and costs no good checkpoint; one that is merely noisy raises no alarm."""

import logging
from itertools import islice

import jobs
import pytest
import torch
from jobs import MLP, small

from fmengine import FmengineError, load_config
from fmengine.data import Checkerboard, training_batches
from fmengine.flow import Draws, build_objective
from fmengine.store import RunFolder, read_model
from fmengine.store.run_folder import LossTrend
from fmengine.training import TrainingDiverged
from fmengine.training.stopping import DIVERGED_STEPS, follow

CLIMBING = "train.batch_size=64", "train.checkpoint_every=5", "train.keep_checkpoints=2", "train.schedule=constant"


def test_a_run_whose_loss_climbs_says_so_and_stands_for_its_best_checkpoint(tmp_path, caplog):
    rate = "train.steps=100", "train.warmup_steps=100", "train.learning_rate=1", "train.log_every=5"
    rate += "train.optimizer=muon", "model.channels=64", "model.blocks=4"  # Adam would kill the units and settle
    config, folder = small(tmp_path / "run", *CLIMBING, *rate, network=MLP), RunFolder(tmp_path / "run")
    errors = jobs.outcomes(2, jobs.train_each, config) + jobs.outcomes(1, jobs.train_each, config)
    with caplog.at_level(logging.WARNING):
        best = read_model(folder.path).step
    assert "diverged" in caplog.text
    for error in errors:
        assert isinstance(error, TrainingDiverged)
        assert "diverged" in str(error)
        assert str(folder.checkpoint(best)) in str(error)
    losses = {row["step"]: row["loss"] for row in folder.rows()}
    assert losses[100] > 100 * losses[best]
    assert losses[best] < 1.2 * min(losses.values())
    assert folder.checkpoint_steps() == sorted({100, 95, best, 100 // 16}, reverse=True)
    assert read_model(folder.checkpoint(100)).step == 100


def test_a_run_that_is_lost_from_the_start_stops_early_and_is_not_sampled(tmp_path):
    rate = "train.steps=100000", "train.warmup_steps=0", "train.learning_rate=100", "train.log_every=50"
    with pytest.raises(TrainingDiverged, match="no good checkpoint"):
        jobs.run(
            1, jobs.train_each, small(tmp_path / "run", *CLIMBING, "train.checkpoint_every=99", *rate, network=MLP)
        )
    assert RunFolder(tmp_path / "run").checkpoint_steps()[0] <= DIVERGED_STEPS + 50
    with pytest.raises(FmengineError, match="diverged before its first checkpoint"):
        read_model(tmp_path / "run")


def alarms(losses, batch_size):
    trend = LossTrend()
    return [follow(trend, loss, batch_size) or trend.steps_diverged > 0 for loss in losses]


@pytest.mark.parametrize("method", ["fm-ot", "score-matching", "scoreflow"])
@pytest.mark.parametrize("batch_size", [1, 2, 8, 64])
def test_the_noise_of_a_network_that_stands_still_is_no_alarm_at_any_step(method, batch_size):
    """Two coordinates a sample and no progress to hide behind: the noisiest that a healthy loss gets."""
    config = load_config("checkerboard", [f"flow.method={method}"])
    with training_batches(Checkerboard(), seed=0, batch_size=300 * batch_size) as batches:
        for draw in Draws(config).training(islice(batches, 8)):
            losses = build_objective(config.flow)(lambda x, t: torch.zeros_like(x), *draw).view(-1, batch_size).mean(1)
            assert not any(alarms(losses.tolist(), batch_size))
            assert alarms([*losses.tolist(), *(1e3 * losses[:150]).tolist()], batch_size)[-1]


@pytest.mark.parametrize(
    ("losses", "diverged"),
    [
        ([1.0] + [1e-4] * 50 + [0.01] * 50, False),
        ([1.0] + [0.1] * 50 + [100.0] * 20 + [0.1] * 20, False),
        ([1 - step / 20 for step in range(100)], False),
        ([1.0] + [0.05] * 50 + [1.0] * 50, True),
        ([1.0] * 20 + [1e4] * 20 + [3.0] * 50, True),
        ([-1.0] * 50 + [1e3] * 5, True),
    ],
    ids=[
        "wobbling near zero",
        "a spike that passes",
        "falling through zero",
        "forgetting everything",
        "half recovered",
        "negative",
    ],
)
def test_what_counts_as_diverged(losses, diverged):
    assert alarms(losses, 64)[-1] == diverged
