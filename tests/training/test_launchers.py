"""fmengine/train.py under the real launchers, with every address on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import jobs
import psutil
import pytest
from jobs import MLP, small

from fmengine.store import read_model

DEEPSPEED = ["deepspeed.launcher.runner", "--master_addr=127.0.0.1"]
TORCHRUN = ["torch.distributed.run", "--master_addr=127.0.0.1"]


@contextmanager
def launched(launcher, settings, output):
    """With no `bin` folder of ours on PATH, and in a session of its own so that nothing outlives the test."""
    command = [sys.executable, "-m", *launcher, jobs.ROOT / "fmengine" / "train.py", "--config", "tiny"]
    command += [word for setting in settings for word in ("--set", setting)]
    environment = os.environ | jobs.ENVIRONMENT | {"PATH": os.defpath, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    with output.open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_two_deepspeed_nodes_train_as_one_job(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    launcher = [*DEEPSPEED, f"--master_port={jobs.free_port()}", f"--hostfile={tmp_path / 'hosts'}", "--no_ssh"]
    settings, logs = jobs.settings(tmp_path / "nodes"), [tmp_path / "0.log", tmp_path / "1.log"]
    with (
        launched([*launcher, "--node_rank=0"], settings, logs[0]) as first,
        launched([*launcher, "--node_rank=1"], settings, logs[1]) as second,
    ):
        assert (first.wait(300), second.wait(300)) == (0, 0), [log.read_text() for log in logs]
    assert "ZeRO 1, 2 × cpu" in logs[0].read_text()
    assert "loss" not in logs[1].read_text()
    jobs.run(1, jobs.train_each, small(tmp_path / "alone"))
    jobs.assert_close_run(tmp_path / "nodes", tmp_path / "alone")


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ([*DEEPSPEED, "--num_accelerators=2"], signal.SIGTERM),
        pytest.param([*TORCHRUN, "--nproc_per_node=2"], signal.SIGKILL, marks=pytest.mark.slow),
    ],
    ids=["deepspeed", "torchrun"],
)
def test_ranks_save_and_exit_when_their_launcher_dies(tmp_path, launcher, number):
    settings = jobs.settings(tmp_path / "run", "train.steps=1000000", "train.checkpoint_every=1000000", network=MLP)
    metrics, output = tmp_path / "run" / "metrics.jsonl", tmp_path / "log"
    with launched([*launcher, f"--master_port={jobs.free_port()}"], settings, output) as process:
        jobs.wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.stat().st_size))
        assert process.poll() is None, output.read_text()
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        try:
            jobs.wait_until(lambda: all(map(has_ended, descendants)))
        finally:
            for descendant in descendants:  # torchrun gives each rank a session of its own
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
    step = read_model(tmp_path / "run").step
    assert f"Stopped by the launcher's death and saved at step {step}." in output.read_text()
    assert "Traceback" not in output.read_text()
