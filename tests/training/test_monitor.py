"""What evaluations cost a run: how often they open its data, what they connect to, and what they leave behind."""

import gc
import weakref
from unittest import mock

import jobs
import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import MLP, small

import fmengine
from fmengine.evaluation import monitor
from fmengine.evaluation.features import Features
from fmengine.ranks import Ranks
from fmengine.training import train


def fit_and_remove_the_data_after_one_evaluation(config, files):
    def remove(row):
        for file in files:
            file.unlink(missing_ok=True)

    def colours(images):
        return images.float().mean((2, 3)), None

    with mock.patch.object(monitor, "load_features", lambda _, device: Features("colours", "1", colours, device)):
        fmengine.fit(config, callbacks=[remove])


@pytest.mark.parametrize("given", ["model.low_resolution_size=2", "data.condition_path={}/given.npy"])
def test_conditions_originals_and_the_reference_are_opened_once(tmp_path, given):
    """A mapped file can be read after its removal, but not opened again."""
    files = [tmp_path / "data.npy", tmp_path / "given.npy"]
    np.save(files[0], np.random.default_rng(0).integers(256, size=(8, 4, 4, 3), dtype=np.uint8))
    np.save(files[1], np.random.default_rng(1).normal(size=(8, 2)))
    watched = "train.steps=2", "eval.every=1", "eval.grid_images=2", "eval.score_images=4", "eval.sample_nfe=2"
    config = small(tmp_path / "run", f"data.path={files[0]}", given.format(tmp_path), *watched)
    jobs.run(1, fit_and_remove_the_data_after_one_evaluation, config, files)
    assert [row["frechet_distance"] > 0 for row in jobs.rows(tmp_path / "run")] == [True, True]


def test_on_gpus_it_asks_nothing_of_gloo(tmp_path, monkeypatch):
    """A cluster may let only NCCL through, or give gloo a host name that the other machines cannot reach."""
    config = small(tmp_path / "run")
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 2))
    monkeypatch.setattr(Ranks, "device", torch.device("cuda", 0))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    for owner, name in ((dist, "new_group"), (torch.cuda, "set_device"), (monitor, "torch"), (monitor, "solve")):
        monkeypatch.setattr(owner, name, mock.Mock())
    monitor.Monitor(config)
    assert monitor.solve.called and not dist.new_group.called


def whether_the_field_is_alive_at_each_row(config):
    fields, alive = [], []

    def leave_a_cycle(field, step):
        fields.append(weakref.ref(field))
        cycle = [field]
        cycle.append(cycle)
        return {}

    gc.disable()
    train(config, leave_a_cycle, callbacks=[lambda row: alive.append(any(field() for field in fields))])
    return alive


def test_an_evaluations_copy_of_the_weights_is_freed_before_the_next_step(tmp_path):
    """The micro-batch is sized to fill a GPU, and the copy of in128 is 2.2 GB."""
    config = small(tmp_path / "run", "train.steps=3", "train.log_every=1", "eval.every=2", network=MLP)
    assert jobs.run(1, whether_the_field_is_alive_at_each_row, config) == [False] * 3
