"""Full disks, damaged checkpoints, non-finite values, signals and dead ranks."""

import os
import resource
import signal
from pathlib import Path
from unittest import mock

import jobs
import pytest
import torch
from jobs import MLP, small, stage

from fmengine import FmengineError
from fmengine.flow import build_objective
from fmengine.store import RunFolder, read_model
from fmengine.training import Learner, TrainingStopped, train

ENDLESS = "train.steps=1000000", "train.checkpoint_every=1000000", "eval.every=1000000"


def train_with_no_room(config):
    """The kernel refuses a write past this size, as it does on a full disk. The JSON files still fit."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    train(config)


@pytest.mark.parametrize("steps", [3, 1_000_000], ids=["last checkpoint", "background checkpoint"])
def test_a_full_disk_stops_every_rank_and_costs_no_checkpoint(tmp_path, steps):
    folder = RunFolder(tmp_path / "run")
    overrides = "train.checkpoint_every=1", "train.keep_checkpoints=2"
    jobs.run(1, jobs.train_each, small(folder.path, *overrides, "train.steps=2"))
    for error in jobs.outcomes(2, train_with_no_room, small(folder.path, *overrides, f"train.steps={steps}")):
        assert f"Cannot write {folder.checkpoint(3)}" in str(error)
        assert "free space" in str(error)
    assert sorted((folder.path / "checkpoints").iterdir()) == [folder.checkpoint(1), folder.checkpoint(2)]
    assert folder.newest_checkpoint().step == 2


def train_and_collect_warnings(config):
    with mock.patch("fmengine.store.run_folder.log") as log:
        train(config)
    return [call.args[0] % call.args[1:] for call in log.warning.call_args_list]


def test_a_truncated_checkpoint_is_named_and_the_one_before_is_used(tmp_path):
    whole, damaged = (small(tmp_path / name, "train.checkpoint_every=3", network=MLP) for name in ("whole", "damaged"))
    jobs.run(1, jobs.train_each, whole, damaged)
    file = RunFolder(tmp_path / "damaged").checkpoint(6) / "exp_avg.safetensors"
    os.truncate(file, file.stat().st_size // 2)
    (warning,) = jobs.run(1, train_and_collect_warnings, damaged)
    assert str(file) in warning
    jobs.assert_same_run(damaged.output_dir, whole.output_dir)


def train_with_faults(configs, faults):
    """`faults` gives, by step counted from 1, what goes non-finite: only on rank 1, in its first micro-batch."""
    take, pending = Learner.step, []

    def take_with_fault(self, batches, step):
        pending[:] = [faults.get(step + 1)] if os.environ.get("RANK") != "0" else []
        return take(self, batches, step)

    def loss(*arguments):
        value, fault = build_objective(configs[0].flow)(*arguments), pending.pop() if pending else None
        if fault == "gradient":
            value.register_hook(lambda gradient: gradient * torch.nan)
        return value + torch.inf if fault == "loss" else value

    with mock.patch.object(Learner, "step", take_with_fault):
        for config in configs:
            train(config, loss=loss)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_non_finite_loss_or_gradient_on_one_rank_changes_nothing_on_any(tmp_path, number):
    overrides = stage(number), "train.micro_batch_size=2", "train.milestones=[2,4]"
    variants = {
        "fp32": ["precision=fp32"],
        "bf16": ["precision=bf16"],
        "muon": ["precision=bf16", "train.optimizer=muon"],
        "offloaded": ["precision=bf16", "train.optimizer=muon", jobs.OFFLOAD],
    }
    configs = [small(tmp_path / name, *variant, *overrides, network=MLP) for name, variant in variants.items()]
    jobs.run(2, train_with_faults, configs, {3: "gradient", 4: "loss"})
    for config in configs:
        folder = RunFolder(Path(config.output_dir))
        before, after, end = (folder.checkpoint(step) for step in (2, 4, 6))
        for file in before.glob("*.safetensors"):
            assert file.read_bytes() == (after / file.name).read_bytes() != (end / file.name).read_bytes()
        assert folder.newest_checkpoint().manifest.progress.updates == 4
        logged = [(row["loss"] is None, row.get("skipped_steps")) for row in jobs.rows(folder.path)]
        assert logged == [(False, None), (True, [3, 4]), (False, None)]


def test_a_streak_of_skipped_steps_stops_the_run(tmp_path):
    config = small(tmp_path / "run", "train.steps=50", "train.max_skipped_steps=3", "train.log_every=50", network=MLP)
    for error in jobs.outcomes(2, train_with_faults, [config], dict.fromkeys([2, 3, 5, 6, 7, 8], "gradient")):
        assert "Stopped at step 7: 3 steps in a row" in str(error)
    assert jobs.rows(config.output_dir)[-1]["skipped_steps"] == [2, 3, 5, 6, 7]


def has_logged(config):
    log = RunFolder(Path(config.output_dir)).metrics
    return lambda: log.exists() and log.stat().st_size > 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP], ids=str)
def test_a_signal_to_one_rank_makes_all_save_and_stop(tmp_path, number):
    config = small(tmp_path / "run", *ENDLESS, "train.log_every=1", network=MLP)
    with jobs.Running(2, train_as_from_a_terminal, config) as job:
        jobs.wait_until(has_logged(config))
        os.kill(job.processes[1].pid, number)
        stops = job.outcomes()
    step = read_model(config.output_dir).step
    assert all(
        isinstance(stop, TrainingStopped) and f"{number.name} and saved at step {step}." in str(stop) for stop in stops
    )
    assert [row["step"] for row in jobs.rows(config.output_dir)] == list(range(1, step + 1))


def train_adopted_by_init(config):
    with mock.patch("os.getppid", return_value=1), mock.patch.dict(os.environ, CROSS_RANK="0"):
        train(config)


def test_a_rank_whose_launcher_died_during_start_up_does_not_train_on(tmp_path):
    with pytest.raises(TrainingStopped, match="launcher's death and saved at step 1"):
        jobs.run(1, train_adopted_by_init, small(tmp_path / "run", network=MLP))


def test_weights_that_overflow_are_not_saved(tmp_path):
    config = small(tmp_path / "run", "train.learning_rate=1e39", "train.warmup_steps=0", network=MLP)
    with pytest.raises(FmengineError, match="were not saved"):
        jobs.run(1, jobs.train_each, config)
    assert RunFolder(tmp_path / "run").checkpoint_steps() == []


def train_as_from_a_terminal(config):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    train(config)


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_rank_ends_the_other_with_a_message(tmp_path, killed):
    config = small(tmp_path / "run", *ENDLESS, network=MLP)
    with jobs.Running(2, jobs.train_each, config) as job:
        jobs.wait_until(has_logged(config))
        job.processes[killed].kill()
        assert "lost contact with another rank" in str(job.outcome(1 - killed))


def test_a_folder_of_the_users_own_is_not_overwritten(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "metrics.jsonl").write_text("precious")
    with pytest.raises(FmengineError, match="would overwrite its metrics.jsonl"):
        jobs.run(1, jobs.train_each, small(tmp_path / "mine", network=MLP))
    assert [(file.name, file.read_text()) for file in (tmp_path / "mine").iterdir()] == [("metrics.jsonl", "precious")]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batch_size=7", "multiple of the 2 ranks"),
        ("train.optimizer=apex-adam", "apex"),
        ("model.num_classes=2", "data.path has 3 classes"),
        ("deepspeed.zero_optimization.overlap_com=true", "overlap_com"),
    ],
)
def test_impossible_settings_are_named_on_every_rank(tmp_path, override, message):
    for error in jobs.outcomes(2, jobs.train_each, small(tmp_path / "run", override)):
        assert isinstance(error, FmengineError)
        assert message in str(error)
