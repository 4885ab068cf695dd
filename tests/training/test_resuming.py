"""Running a command again continues its run exactly, or says why it will not."""

import shutil
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from jobs import MLP, small
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fmengine import FmengineError, export, load_config
from fmengine.store import RunFolder, read_model
from fmengine.training import train

EVALUATED = "eval.every=4", "eval.held_out_images=5"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming") / "finished"
    jobs.run(1, jobs.train_each, small(folder, *EVALUATED, "train.checkpoint_every=3"))
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    """The finished run and its data, moved elsewhere."""
    shutil.copy(finished.parent / "images.npz", tmp_path)
    return shutil.copytree(finished, tmp_path / "copy")


def stop_after_every_step(config):
    for step in range(1, config.train.steps + 1):
        jobs.train_until(config, step)
    train(config)


def test_a_run_stopped_after_every_step_is_the_unbroken_run(finished, tmp_path):
    jobs.run(1, stop_after_every_step, small(tmp_path / "run", *EVALUATED))
    jobs.assert_same_run(tmp_path / "run", finished)
    assert [row["step"] for row in jobs.rows(finished)] == [2, 4, 6]


def test_rows_past_the_checkpoint_are_replaced_in_both_logs(finished, copy):
    shutil.rmtree(RunFolder(copy).checkpoint(6))
    with RunFolder(copy).metrics.open("a") as log:
        log.write('{"step": 8, "lo')
    jobs.run(1, jobs.train_each, small(copy, *EVALUATED))
    jobs.assert_same_run(copy, finished)
    events = EventAccumulator(str(RunFolder(copy).tensorboard)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (row["step"], pytest.approx(row["loss"])) for row in jobs.rows(finished)
    ]


def test_a_finished_run_is_left_as_it_is(finished, copy):
    jobs.run(1, jobs.train_each, small(copy, *EVALUATED))
    assert jobs.rows(copy) == jobs.rows(finished)


def test_a_run_may_be_lengthened_and_logged_at_another_interval(copy):
    jobs.run(1, jobs.train_each, small(copy, "train.steps=9", "train.log_every=1"))
    assert [row["step"] for row in jobs.rows(copy)] == [2, 4, 6, 7, 8, 9]
    assert load_config(copy / "config.json").train.steps == 9


def test_a_change_of_meaning_is_refused_with_every_key_and_nothing_is_touched(copy):
    before = {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}
    changed = small(copy, "seed=1", "train.batch_size=4", "flow.method=ddpm", "train.log_every=1")
    for error in jobs.outcomes(2, jobs.train_each, changed):
        assert "seed was 0 and is now 1; flow.method was 'fm-ot' and is now 'ddpm'; train.batch_size was 8" in str(
            error
        )
        assert "log_every" not in str(error)
    assert before == {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}


def test_the_log_of_a_run_whose_checkpoints_were_deleted_is_not_erased_by_another(finished, copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(FmengineError, match="seed was 0 and is now 1"):
        jobs.run(1, jobs.train_each, small(copy, "seed=1"))
    assert jobs.rows(copy) == jobs.rows(finished)


def test_other_images_under_the_same_name_are_refused(copy):
    np.savez(copy.parent / "images.npz", images=np.zeros((21, 4, 4, 3), np.uint8), labels=np.arange(21) % 3)
    with pytest.raises(FmengineError, match="does not hold the images"):
        jobs.run(1, jobs.train_each, small(copy, "train.steps=8"))


def test_two_jobs_cannot_write_one_folder(copy):
    with RunFolder(copy).claimed():
        errors = jobs.outcomes(2, jobs.train_each, small(copy, "train.steps=8"))
    assert all("Another job is writing" in str(error) for error in errors)


def train_with_failing_evaluation(config):
    def fail(field, step):
        raise FmengineError("no feature network")

    train(config, fail)


def test_a_failed_evaluation_costs_no_training_and_is_made_up(finished, tmp_path):
    config = small(tmp_path / "run", *EVALUATED, "train.checkpoint_every=4")
    with pytest.raises(FmengineError, match="no feature network"):
        jobs.run(1, train_with_failing_evaluation, config)
    assert read_model(config.output_dir).step == 4
    jobs.run(1, jobs.train_each, config)
    jobs.assert_same_run(config.output_dir, finished)


@pytest.mark.parametrize("layout", [[], ["precision=bf16", jobs.stage(3)]])
def test_fine_tuning_starts_from_an_exports_exact_weights_with_a_new_optimiser(finished, tmp_path, layout):
    export(finished, tmp_path / "export")
    # The first step of a warm-up moves a weight by 1e-8; bf16 would round it by up to 1 part in 512.
    config = small(tmp_path / "run", f"train.init_from={tmp_path / 'export'}", "train.steps=1", "seed=5", *layout)
    jobs.run(2, jobs.train_each, config)
    found = jobs.state(config.output_dir)
    torch.testing.assert_close(found["weights"], jobs.state(finished)["ema"], atol=2e-8, rtol=2e-7)
    torch.testing.assert_close(found["exp_avg"].square() / 10, found["exp_avg_sq"], atol=0, rtol=1e-3)


def test_fine_tuning_another_network_names_the_key(finished, tmp_path):
    with pytest.raises(FmengineError, match="model.kind is 'mlp'"):
        jobs.run(1, jobs.train_each, small(tmp_path / "run", f"train.init_from={finished}", network=MLP))


def test_the_last_few_checkpoints_the_milestones_and_an_earlier_end_are_kept(tmp_path):
    often = "train.checkpoint_every=2", "train.keep_checkpoints=2"
    first = small(tmp_path / "run", *often, "train.milestones=[3]", network=MLP)
    without_the_milestone = small(tmp_path / "run", *often, "train.steps=11", network=MLP)
    jobs.run(1, jobs.train_each, first, without_the_milestone)
    names = sorted(path.name for path in Path(first.output_dir, "checkpoints").iterdir())
    assert names == ["step-00000003", "step-00000006", "step-00000010", "step-00000011"]


def test_a_lower_keep_checkpoints_removes_none_that_were_kept_before(tmp_path):
    first = small(tmp_path / "run", "train.checkpoint_every=1", "train.keep_checkpoints=100", network=MLP)
    fewer = small(
        tmp_path / "run", "train.checkpoint_every=1", "train.keep_checkpoints=2", "train.steps=11", network=MLP
    )
    jobs.run(1, jobs.train_each, first, fewer)
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [11, 10, 6, 5, 4, 3, 2, 1]


def test_odd_lines_in_the_log_cost_no_row(finished, copy):
    first, second, third = RunFolder(copy).metrics.read_bytes().splitlines()
    odd = [b"", b"# caf\xe9", b"[1]", b'{"note": "mine"}', b'{"step": 3, "lo', b"[" * 5000]
    RunFolder(copy).metrics.write_bytes(b"\r\n".join([b"\xef\xbb\xbf" + first, *odd, second, third]))
    jobs.run(1, jobs.train_each, small(copy, *EVALUATED, "train.steps=8"))
    *earlier, last = RunFolder(copy).rows()
    assert (earlier, last["step"]) == (jobs.rows(finished), 8)
    assert b"# caf\xe9" in RunFolder(copy).metrics.read_bytes()
