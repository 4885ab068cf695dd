"""What only a GPU shows: the bf16 step on the Triton kernels, waits for the device, and repeatability."""

import sys
import traceback
import warnings
from unittest import mock

import jobs
import pytest
import torch

from fmengine.training import Learner, train

pytestmark = pytest.mark.gpu


def tiny(folder, *overrides):
    return jobs.small(folder, *overrides, network=[])


@pytest.mark.parametrize("overrides", [[], [jobs.stage(2)], [jobs.stage(3)], ["train.optimizer=muon"]], ids=str)
def test_bf16_on_the_kernels_follows_fp32_on_the_reference(tmp_path, overrides):
    train(tiny(tmp_path / "bf16", "train.micro_batch_size=4", *overrides))
    train(tiny(tmp_path / "fp32", "precision=fp32", "kernels=reference", *overrides))
    found, expected = jobs.state(tmp_path / "bf16"), jobs.state(tmp_path / "fp32")
    assert 0 < jobs.distance(found["ema"], expected["ema"]) < 0.02
    assert jobs.distance(found["exp_avg"], expected["exp_avg"]) < 0.15
    losses = [[row["loss"] for row in jobs.rows(tmp_path / name)] for name in ("bf16", "fp32")]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path):
    whole, resumed = (tiny(tmp_path / name, "deterministic=true") for name in ("whole", "resumed"))
    train(whole)
    jobs.train_until(resumed, 3)
    train(resumed)
    jobs.assert_same_run(resumed.output_dir, whole.output_dir)


def test_only_deepspeeds_overflow_check_waits_for_the_device_between_log_steps(tmp_path):
    take, waits = Learner.step, []

    def note(message, *_, **__):
        if "called a synchronizing" in str(message):
            stack = traceback.walk_stack(sys._getframe())
            packages = (frame.f_globals.get("__name__", "").split(".")[0] for frame, _ in stack)
            waits.append(next(name for name in packages if name in ("deepspeed", "fmengine", "fmkernels")))

    def take_watched(stepper, batches, step):
        torch.cuda.set_sync_debug_mode("warn" if 2 <= step < 5 else "default")
        return take(stepper, batches, step)

    with warnings.catch_warnings(), mock.patch.object(Learner, "step", take_watched):
        warnings.simplefilter("always")
        warnings.showwarning = note
        try:
            train(tiny(tmp_path / "run", "train.log_every=6", "train.micro_batch_size=4"))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert set(waits) == {"deepspeed"}
