"""Joining a job's ranks, and making them fail together instead of waiting for each other."""

import atexit
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from fmengine.errors import FmengineError
from fmengine.ranks import Ranks


@contextmanager
def connected() -> Iterator[Ranks]:
    """Join the other ranks, if any. The connection lasts as long as the process, since DeepSpeed caches it."""
    ranks = Ranks.from_environment()
    with _environment(ranks):
        try:
            if ranks.device.type == "cuda":
                torch.cuda.set_device(ranks.device)
            elif "OMP_NUM_THREADS" not in os.environ and "LOCAL_SIZE" in os.environ:
                torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_SIZE"])))
            if not dist.is_initialized():
                _connect(ranks)
            yield ranks
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            raise FmengineError(
                f"Rank {ranks.rank} lost contact with another rank, which has died or cannot be reached "
                f"({str(error).splitlines()[0][:200]}). Run the same command again to resume."
            ) from None
    # Only after a clean end: closing NCCL while other ranks wait in a collective would hang.
    atexit.unregister(_disconnect)
    atexit.register(_disconnect)


def _connect(ranks: Ranks) -> None:
    backend = "nccl" if ranks.device.type == "cuda" else "gloo"
    if ranks.world_size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    elif {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        dist.init_process_group(backend, rank=ranks.rank, world_size=ranks.world_size)
    else:
        raise FmengineError(f"A job of {ranks.world_size} ranks needs MASTER_ADDR and MASTER_PORT; export both.")


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _environment(ranks: Ranks) -> Iterator[None]:
    """What DeepSpeed, gloo and NCCL read from the environment, restored afterwards."""
    values = {"DS_ACCELERATOR": ranks.device.type}
    values["LOCAL_RANK"] = str(ranks.device.index if ranks.device.type == "cuda" else ranks.local_rank)
    if ranks.world_size == 1 or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
        # Both would listen on the machine's public address, even with nobody to talk to.
        loopback = socket.if_indextoname(1)
        values |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
