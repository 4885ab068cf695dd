"""The schedule, the batch's split, what is logged and shown, and what a lone process leaves untouched."""

import io
import os
import signal
import sys
from contextlib import redirect_stdout
from unittest import mock

import jobs
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import MLP, small
from PIL import Image

import fmengine
from fmengine.config import TrainConfig, load_config
from fmengine.models import Workload, network_of
from fmengine.ranks import Ranks
from fmengine.training import Learner, choose_layout, train
from fmengine.training.optimizers import ema_decay, learning_rate, parameter_groups
from fmengine.training.sizing import CPU_ACTIVATION_BYTES, with_affordable_evaluation


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0: 0, 10: 0.5, 20: 1, 60: 0.5, 100: 0}),
        ({"schedule": "constant"}, {10: 0.5, 20: 1, 99: 1}),
        ({"decay_share": 0.2}, {10: 0.5, 50: 1, 80: 1, 90: 0.5}),
        ({"steps": 10}, {9: 0.45}),
    ],
)
def test_the_learning_rate_is_piecewise_linear_between_1e_8_and_the_peak(options, expected):
    config = TrainConfig(**{"steps": 100, "warmup_steps": 20, "learning_rate": 1e-4, **options})
    for step, share in expected.items():
        assert learning_rate(config, step) == pytest.approx(1e-8 + share * (1e-4 - 1e-8))


@pytest.mark.parametrize("updates", [1, 30, 3000])
def test_the_ema_of_a_short_run_forgets_the_start_and_trails_by_a_ninth(updates):
    average = 1e9
    for update in range(1, updates + 1):
        average += (1 - ema_decay(TrainConfig(), update)) * (update - average)
    assert average == pytest.approx(updates * 8 / 9, abs=0.5)
    assert ema_decay(TrainConfig(), 100_000) == 0.9999


@settings(derandomize=True, deadline=None, max_examples=50)
@given(batch=st.integers(1, 2048), saved_bytes=st.integers(10**5, 10**10))
def test_a_batch_is_split_evenly_into_micro_batches_that_fit(batch, saved_bytes):
    config = load_config({"train": {"batch_size": batch}})
    with mock.patch("torch.cuda.is_available", return_value=False):
        layout = choose_layout(config, network_of(config), Workload(1, 1, saved_bytes), Ranks())
    assert layout.micro_batch * layout.accumulation == batch
    assert layout.micro_batch == 1 or layout.micro_batch * saved_bytes <= CPU_ACTIVATION_BYTES
    assert layout.accumulation == 1 or 2 * batch * saved_bytes > CPU_ACTIVATION_BYTES


def test_every_parameter_of_a_preset_starts_on_16_bytes_in_the_flat_buffer():
    config = load_config("in128")
    (group,) = parameter_groups(config.train, network_of(config).skeleton(), [])
    assert not (np.cumsum([parameter.numel() for parameter in group["params"]])[:-1] % 8).any()


def train_and_probe(config):
    def probe(field, step):
        return {"probe": field(torch.ones(1, *config.sample_shape), torch.tensor([0.3])).sum(), "seen": step}

    train(config, probe)


def test_evaluations_get_the_stored_ema_and_the_held_out_loss_falls_alike_on_any_ranks(tmp_path):
    overrides = "train.steps=60", "train.log_every=25", "eval.every=30", "eval.held_out_images=501"
    faster = "train.learning_rate=0.01", "train.batch_size=64"
    for ranks in (1, 2):
        jobs.run(ranks, train_and_probe, small(tmp_path / str(ranks), *overrides, *faster, network=MLP))
    alone, shared = jobs.rows(tmp_path / "1"), jobs.rows(tmp_path / "2")
    assert [(row["step"], row.get("seen")) for row in alone] == [(25, None), (30, 30), (50, None), (60, 60)]
    assert alone[3]["held_out_loss"] < alone[1]["held_out_loss"]
    assert shared[3]["held_out_loss"] == pytest.approx(alone[3]["held_out_loss"], rel=1e-5)
    stored = fmengine.load(tmp_path / "2", device="cpu")(torch.ones(1, 2), torch.tensor([0.3]))
    assert shared[3]["probe"] == pytest.approx(stored.sum().item(), rel=1e-6)


def test_super_resolution_trains_on_a_folder_and_counts_an_unreadable_file(tmp_path):
    pytest.importorskip("nvidia.dali")
    (images := tmp_path / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (15, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(images / f"{index}.png")
    (images / "broken.png").write_bytes((images / "0.png").read_bytes()[:60])
    config = small(tmp_path / "run", f"data.path={images}", "model.low_resolution_size=2", "eval.held_out_images=16")
    jobs.run(2, jobs.train_each, config)
    assert [row["unreadable_images"] for row in jobs.rows(config.output_dir)] == [1, 1, 1]  # a row is one epoch


def host_reads_by_step(config):
    """How often fmengine's own code reads a tensor's value on the host, which on a GPU would wait for it."""
    take, reads = Learner.step, [0]

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if getattr(func, "__name__", "") in ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__"):
                reads[-1] += sys._getframe(1).f_globals["__name__"].startswith(("fmengine", "fmkernels"))
            return func(*args, **kwargs or {})

    def take_counted(*args):
        reads.append(0)
        return take(*args)

    with mock.patch.object(Learner, "step", take_counted), Counting():
        train(config)
    return reads[1:]


def test_our_code_reads_no_tensor_between_log_steps(tmp_path):
    reads = jobs.run(1, host_reads_by_step, small(tmp_path / "run", "train.log_every=3", "train.micro_batch_size=4"))
    assert [count > 0 for count in reads] == [False, False, True, False, False, True]


def train_twice_and_look_around(first, second):
    def surroundings():
        return dict(os.environ), signal.getsignal(signal.SIGINT), torch.get_rng_state().tolist()

    before = surroundings()
    with redirect_stdout(io.StringIO()) as output:
        jobs.train_each(first, second)
    addresses = {connection.laddr.ip for connection in psutil.Process().net_connections()}
    return surroundings() == before, addresses, output.getvalue().splitlines()


def test_a_lone_process_stays_on_loopback_prints_little_and_restores_its_surroundings(tmp_path):
    configs = (small(tmp_path / f"[red]{name}", f"precision={name}", network=MLP) for name in ("fp32", "bf16"))
    unchanged, addresses, lines = jobs.run(1, train_twice_and_look_around, *configs)
    assert unchanged
    assert addresses <= {"127.0.0.1", "::1"}
    assert len(lines) == 2 * 6
    assert "checkerboard" in lines[0]
    assert lines[1].endswith("/[red]fp32")
    assert all(word in lines[3] for word in ("step 2/6", "loss", "img/s", "TFLOP/s", "left"))


@pytest.mark.parametrize(
    ("device", "overrides", "counts"),
    [("cuda", [], (1024, 64)), ("cpu", [], (2, 0)), ("cpu", ["eval.grid_images=64"], (2, 64))],
)
def test_a_cpu_evaluates_a_large_network_on_few_images_unless_told_otherwise(device, overrides, counts):
    config, workload = load_config("in128", overrides), Workload(543_000_000, 2.3e12, 0)
    chosen = with_affordable_evaluation(config, workload, torch.device(device)).eval
    assert (chosen.held_out_images, chosen.grid_images) == counts
