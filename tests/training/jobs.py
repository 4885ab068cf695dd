"""Runs functions as the ranks of a CPU job, forked from a server that has already imported torch and DeepSpeed."""

import gc
import hashlib
import json
import multiprocessing
import os
import pickle
import signal
import socket
import time
import traceback
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from fmengine import FmengineError, load_config
from fmengine.config import DATA_PATHS
from fmengine.files import cache_folder, replacing
from fmengine.models import network as networks
from fmengine.models.cost import count_cost
from fmengine.store import RunFolder
from fmengine.training import Learner, TrainingStopped, train

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "kernels", Path(__file__).parent])),
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_PRELOAD = [
    "jobs",
    "pytest",
    "fmengine.api",
    "fmengine.evaluation.plots",
    "scipy.optimize",
    "torch.utils.tensorboard",
    "deepspeed.runtime.zero.muon.muon_optimizer",
]
_TIMEOUT_S = 300

UNET = ["model.channels=8", "model.multipliers=[1,2]", "model.head_channels=16", "model.groups=2", "data.image_size=4"]
MLP = ["model.kind=mlp", "data.kind=checkerboard", "model.channels=18", "model.blocks=2"]
SHORT = [
    "train.steps=6",
    "train.batch_size=8",
    "train.warmup_steps=2",
    "train.learning_rate=1e-3",
    "train.log_every=2",
    "train.checkpoint_every=100",
    "eval.held_out_images=0",
    "eval.grid_images=0",
]


def settings(folder, *overrides, network=UNET):
    """`--set` values, on top of `tiny`, for a short run in `folder` on random images kept beside it."""
    images = folder.parent / "images.npz"
    if not images.exists():
        draw = np.random.default_rng(0)
        np.savez(images, images=draw.integers(0, 256, (21, 4, 4, 3), np.uint8), labels=np.arange(21) % 3)
    data = [] if network is MLP else [f"data.path={images}"]
    return [f"output_dir={folder}", *data, *network, *SHORT, *overrides]


def small(folder, *overrides, network=UNET):
    return load_config("tiny", settings(folder, *overrides, network=network))


OFFLOAD = "deepspeed.zero_optimization.offload_optimizer.device=cpu"


def stage(number):
    return f"deepspeed.zero_optimization.stage={number}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + _TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


class Running:
    """`work(*arguments)` on each of `ranks` new processes."""

    def __init__(self, ranks, work, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOAD)
        with mock.patch.dict(os.environ, ENVIRONMENT):
            forkserver.ensure_running()
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes, self._pipes = [], []
        for rank in range(ranks):
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            receiver, sender = context.Pipe(duplex=False)
            self.processes.append(context.Process(target=_rank, args=(environment, sender, work, arguments)))
            self.processes[-1].start()
            self._pipes.append(receiver)
            sender.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def outcome(self, rank):
        """What that rank returned, or the FmengineError that it raised."""
        assert self._pipes[rank].poll(_TIMEOUT_S), f"rank {rank} hangs"
        value = self._pipes[rank].recv()
        if isinstance(value, AssertionError):
            raise value
        return value

    def outcomes(self):
        return [self.outcome(rank) for rank in range(len(self.processes))]


def _cost_counted_once(config):
    """Counting is most of a short job's time, so the session's jobs share their counts."""
    left_out = {"output_dir": True, "train": True, "eval": True, "deepspeed": True, "data": set(DATA_PATHS)}
    file = cache_folder("costs") / hashlib.sha256(config.model_dump_json(exclude=left_out).encode()).hexdigest()
    if not file.exists():
        with replacing(file) as draft:
            draft.write_bytes(pickle.dumps(count_cost(config)))
    return pickle.loads(file.read_bytes())


def _rank(environment, pipe, work, arguments):
    os.environ.update(environment)
    gc.freeze()  # or the collection that ends each run would walk all of torch, for half a second
    networks.count_cost = _cost_counted_once
    try:
        pipe.send(work(*arguments))
    except FmengineError as error:
        pipe.send(error)
    except BaseException:
        pipe.send(AssertionError(traceback.format_exc()))


def outcomes(ranks, work, *arguments):
    with Running(ranks, work, *arguments) as job:
        return job.outcomes()


def run(ranks, work, *arguments):
    """Rank 0's result; an error on any rank is raised here."""
    results = outcomes(ranks, work, *arguments)
    for result in results:
        if isinstance(result, FmengineError):
            raise result
    return results[0]


def train_each(*configs):
    for config in configs:
        train(config)


def train_until(config, step, **options):
    """Stop as a pre-emption would, with the schedule still that of the whole run."""
    take = Learner.step
    # Several ranks act on a signal one step later than a lone one does.
    signal_at = step - 1 - ("RANK" in os.environ)

    def take_and_signal(self, batches, index):
        if index == signal_at and os.environ.get("RANK") != "0":
            signal.raise_signal(signal.SIGUSR1)
        return take(self, batches, index)

    with mock.patch.object(Learner, "step", take_and_signal), suppress(TrainingStopped):
        train(config, **options)
    assert RunFolder(Path(config.output_dir)).checkpoint_steps()[0] == step


def adamw(parameters, decay):
    """torch's, with the decay on matrices alone."""
    groups = [{"params": [one], "weight_decay": decay if one.ndim > 1 else 0} for one in parameters]
    return torch.optim.AdamW(groups, lr=1e-3)


def state(folder):
    """The newest checkpoint's parts, each as one vector."""
    checkpoint = RunFolder(Path(folder)).newest_checkpoint()
    parts = {part: checkpoint.read(part) for part in checkpoint.manifest.sha256}
    return {
        part: torch.cat([tensors[name].flatten().float() for name in sorted(tensors)])
        for part, tensors in parts.items()
    }


def rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def untimed_rows(folder):
    timed = ("images_per_second", "tflops_per_device", "peak_memory_gb")
    return [{key: value for key, value in row.items() if key not in timed} for row in rows(folder)]


def distance(value, reference):
    return ((value - reference).norm() / reference.norm()).item()


def assert_same_run(folder, reference):
    """Bit for bit."""
    found, expected = state(folder), state(reference)
    differing = [part for part in expected if not torch.equal(found[part], expected[part])]
    assert not differing, differing
    assert untimed_rows(folder) == untimed_rows(reference), (rows(folder), rows(reference))


def assert_close_run(folder, reference):
    found, expected = state(folder), state(reference)
    distances = {part: distance(found[part], expected[part]) for part in expected}
    assert max(distances["weights"], distances["ema"]) < 1e-5, distances
    # Adam's step hides a wrong gradient scale, but its moments show it.
    assert max(distances["exp_avg"], distances["exp_avg_sq"]) < 1e-4, distances
    np.testing.assert_allclose(*([row["loss"] for row in rows(run)] for run in (folder, reference)), rtol=1e-5)
