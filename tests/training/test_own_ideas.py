"""A user's loss, data set and callbacks; dropout and minibatch OT; W&B."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import jobs
import numpy as np
import pytest
import torch
from jobs import MLP, small, stage

from fmengine import FmengineError
from fmengine.training import train


def flow_matching(network, x0, x1, t, cond):
    """With no noise left at t = 1, as flow.sigma_min=0 has it."""
    share = t.view(-1, *[1] * (x1.ndim - 1))
    return (network(share * x1 + (1 - share) * x0, t) - (x1 - x0)).square().flatten(1).mean(1)


def train_on_a_tensor_with_a_shifted_loss(built_in, own):
    train(built_in)
    rows, images = [], torch.from_numpy(np.load(built_in.data.path)["images"])
    train(own, dataset=images, loss=lambda *draw: flow_matching(*draw) + 7, callbacks=[rows.append, dict.clear])
    return rows


def test_a_users_loss_data_and_callbacks_take_the_place_of_ours(tmp_path):
    shared = "flow.sigma_min=0", "eval.held_out_images=5", "train.micro_batch_size=2"
    built_in, own = small(tmp_path / "built in", *shared), small(tmp_path / "own", *shared, "data.path=null")
    first, second = jobs.outcomes(2, train_on_a_tensor_with_a_shifted_loss, built_in, own)
    assert not isinstance(first, FmengineError), first
    assert (first, second) == (jobs.rows(own.output_dir), [])
    assert jobs.distance(jobs.state(own.output_dir)["ema"], jobs.state(built_in.output_dir)["ema"]) < 1e-5
    for name in ("loss", "ema_training_loss"):
        assert first[-1][name] == pytest.approx(jobs.rows(built_in.output_dir)[-1][name] + 7, rel=1e-5)


def errors_of_misuse(config):
    misuses = {
        r"shape \[8\], not shape \[\]": {"loss": lambda *draw: flow_matching(*draw).mean()},
        r"shape \[8\], not shape \[8, 2\]": {"loss": lambda network, x0, x1, t, cond: network(x0, t) - x1},
        "not float": {"loss": lambda *draw: 1.0},
        "does not depend on the network": {"loss": lambda *draw: flow_matching(*draw).detach()},
        "loss must be a function": {"loss": "mse"},
        "list of functions": {"callbacks": print},
    }
    for message, options in misuses.items():
        with pytest.raises(FmengineError, match=message):
            train(config, **options)


def test_a_loss_of_the_wrong_shape_is_explained(tmp_path):
    jobs.run(1, errors_of_misuse, small(tmp_path / "run", network=MLP))


def train_with_derivatives(*configs):
    def loss(network, x0, x1, t, cond):
        x = x0.clone().requires_grad_()
        (slope,) = torch.autograd.grad(network(x, t).sum(), x, create_graph=True)
        _, rate = torch.func.jvp(network, (x0, t), (x1, torch.ones_like(t)))
        return flow_matching(network, x0, x1, t, cond) + (slope + rate).square().mean(1)

    for config in configs:
        train(config, loss=loss)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_loss_may_call_the_network_many_times_and_differentiate_it(tmp_path, precision):
    shared = f"precision={precision}", "eval.held_out_images=4", "train.micro_batch_size=2"
    for ranks in (1, 2):
        jobs.run(ranks, train_with_derivatives, small(tmp_path / str(ranks), *shared, network=MLP))
    jobs.assert_close_run(tmp_path / "2", tmp_path / "1")


def test_minibatch_ot_is_one_run_on_any_ranks_and_micro_batches(tmp_path):
    def config(name, *overrides):
        return small(tmp_path / name, "train.batch_size=32", "flow.coupling=ot", *overrides, network=MLP)

    independent = config("independent", "flow.coupling=independent")
    jobs.run(1, jobs.train_each, config("alone"), config("accumulating", "train.micro_batch_size=8"), independent)
    jobs.run(2, jobs.train_each, config("two"), config("two, accumulating", "train.micro_batch_size=4", stage(2)))
    for name in ("accumulating", "two", "two, accumulating"):
        jobs.assert_close_run(tmp_path / name, tmp_path / "alone")
    assert jobs.rows(tmp_path / "alone")[0]["loss"] < jobs.rows(tmp_path / "independent")[0]["loss"] / 2


def train_with_and_without_dropout(plain, whole, recomputing):
    jobs.train_each(plain, whole)
    torch.manual_seed(1)
    jobs.train_until(recomputing, 3)
    train(recomputing)


def test_dropout_resumes_exactly_and_is_recomputed_with_the_same_mask(tmp_path):
    plain, whole = small(tmp_path / "plain"), small(tmp_path / "whole", "model.dropout=0.5")
    recomputing = small(tmp_path / "recomputing", "model.dropout=0.5", "model.activation_checkpointing=true")
    jobs.run(1, train_with_and_without_dropout, plain, whole, recomputing)
    jobs.assert_same_run(recomputing.output_dir, whole.output_dir)
    assert jobs.distance(jobs.state(whole.output_dir)["ema"], jobs.state(plain.output_dir)["ema"]) > 1e-4


def train_offline_in_two_parts(config):
    import wandb

    homes = dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], config.output_dir + "-home")
    os.environ.update(homes, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    jobs.train_until(config, 3)
    train(config)
    wandb.teardown()


def wandb_records(file):
    """W&B's log is LevelDB's: after 7 bytes, records with a checksum, a length and a type. These fit in one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        yield Record.FromString(data[7:end])
        data = data[end:]


def test_wandb_gets_every_row_in_one_run_across_a_resume(tmp_path):
    pytest.importorskip("wandb")
    config = small(tmp_path / "run", "train.wandb_project=flows", network=MLP)
    jobs.run(1, train_offline_in_two_parts, config)
    records = [
        record for file in Path(config.output_dir).glob("wandb/offline-*/*.wandb") for record in wandb_records(file)
    ]
    first, second = ((record.run.project, record.run.run_id) for record in records if record.HasField("run"))
    assert first == second
    assert first[0] == "flows"
    histories = [record.history.item for record in records if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]
    assert {row["step"]: row["loss"] for row in rows} == {
        row["step"]: row["loss"] for row in jobs.rows(config.output_dir)
    }


def test_a_missing_wandb_is_named_before_any_work(tmp_path):
    with mock.patch.dict(sys.modules, wandb=None), pytest.raises(FmengineError, match="pip install wandb"):
        train(small(tmp_path / "run", "train.wandb_project=flows", network=MLP))
