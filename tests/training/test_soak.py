"""Long and brutal runs: SIGKILL at random moments, and memory over thousands of steps."""

import gc
import random
import time

import jobs
import psutil
import pytest
from jobs import MLP, UNET, small

from fmengine.store import RunFolder
from fmengine.training import train

MOMENTS = "writing", "training", "starting", "writing", "training", "training"


def kill_once(config, folder, draw, moment):
    """Start two ranks and kill one, then the other. True if that left a checkpoint half written or half removed."""

    def drafts():
        return set((folder.path / "checkpoints").glob(".*"))

    old_drafts, old_logs = drafts(), set(folder.tensorboard.glob("*"))
    # By progress and not by the clock, so that a slow machine gets as far as a fast one.
    rows = (max(folder.checkpoint_steps(), default=0) + draw.randint(2, 10)) // config.train.log_every
    with jobs.Running(2, jobs.train_each, config) as job:
        if moment != "starting":
            jobs.wait_until(lambda: set(folder.tensorboard.glob("*")) - old_logs)  # each job's loop opens its own
            jobs.wait_until(lambda: folder.metrics.read_bytes().count(b"\n") >= rows)
        if moment == "writing":
            jobs.wait_until(lambda: drafts() - old_drafts)
        time.sleep(draw.uniform(0, {"writing": 0.005, "training": 0.1, "starting": 0.4}[moment]))
        job.processes[0 if moment == "writing" else draw.randrange(2)].kill()
    return bool(drafts() - old_drafts)


@pytest.mark.parametrize(("kills", "steps"), [(4, 60), pytest.param(30, 240, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_equals_an_unbroken_one_bit_for_bit(tmp_path, kills, steps):
    overrides = f"train.steps={steps}", "train.checkpoint_every=3", "eval.every=10", "eval.held_out_images=4"
    overrides += "model.dropout=0.1", "flow.coupling=ot", "train.weight_decay=0.01"
    unbroken, killed = small(tmp_path / "unbroken", *overrides), small(tmp_path / "killed", *overrides)
    folder, draw = RunFolder(tmp_path / "killed"), random.Random(0)
    torn, reached = 0, []
    for kill in range(kills):
        torn += kill_once(killed, folder, draw, MOMENTS[kill % len(MOMENTS)])
        reached.append(max(folder.checkpoint_steps(), default=0))
    print(f"{torn} of {kills} kills fell within a checkpoint write; newest checkpoint after each: {reached}")
    assert torn > 0
    assert reached[-1] < steps
    jobs.run(2, jobs.train_each, killed, unbroken)
    jobs.assert_same_run(killed.output_dir, unbroken.output_dir)
    assert not list((folder.path / "checkpoints").glob(".*"))


def train_and_log_memory(config):
    def measure(field, step):
        gc.collect()
        process = psutil.Process()
        return {"rss": process.memory_info().rss, "objects": len(gc.get_objects()), "files": process.num_fds()}

    train(config, measure)


@pytest.mark.slow
@pytest.mark.parametrize("network", [MLP, UNET], ids=["mlp", "unet"])
def test_memory_is_flat_over_5000_steps(tmp_path, network):
    overrides = "train.steps=5000", "train.log_every=50", "train.checkpoint_every=300", "eval.every=1000"
    jobs.run(1, train_and_log_memory, small(tmp_path / "run", *overrides, "eval.held_out_images=8", network=network))
    _, first, *_, last = (row for row in jobs.rows(tmp_path / "run") if "rss" in row)
    print(f"resident MB at steps 2,000 and 5,000: {first['rss'] / 1e6:.1f}, {last['rss'] / 1e6:.1f}")
    assert last["rss"] - first["rss"] < 10e6  # the allocator wanders by a few MB; the counts below catch small leaks
    assert last["objects"] - first["objects"] < 1000
    assert last["files"] <= first["files"]
