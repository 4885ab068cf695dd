"""This process's place in a job started by deepspeed, torchrun, Slurm or nothing, and its link to the other ranks."""

import atexit
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fmengine.errors import FmengineError

T = TypeVar("T")

# Ranks with little to do wait for as long as the busiest takes. A dead one is noticed at once, by its closed socket.
_PATIENCE = timedelta(days=365)
_gathering_group: ContextVar[dist.ProcessGroup | None] = ContextVar("gathering_group", default=None)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Ranks":
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
        # Only srun sets the step's task count. A batch script sees SLURM_NTASKS too, yet runs one process.
        if "SLURM_STEP_NUM_TASKS" in env:
            return cls(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]))
        return cls()

    @classmethod
    def connected(cls) -> "Ranks":
        """The ranks that can work together now: the job's once it has `joined`, else this process alone."""
        alone = cls(local_rank=cls.from_environment().local_rank)
        return cls(dist.get_rank(), dist.get_world_size(), alone.local_rank) if dist.is_initialized() else alone

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        # Slurm may show each task its own GPU alone.
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())

    def share(self, count: int) -> range:
        """This rank's consecutive part of `range(count)`."""
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, _gathering_group.get())
        return values

    def on_every_rank(self, work: Callable[[], T]) -> T:
        """This rank's result; but an FmengineError on any rank is raised on all."""
        try:
            result = work()
        except FmengineError as error:
            self.gather(error)
            raise
        failures: list[FmengineError | None] = self.gather(None)
        if failure := next(filter(None, failures), None):
            raise failure
        return result

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Only rank 0 works; every rank gets its result or its FmengineError."""
        results: list[T] = []
        self.on_every_rank(lambda: results.append(work()) if self.is_first else None)
        return self.gather(results)[0][0]


@contextmanager
def joined(training: bool = False) -> Iterator[Ranks]:
    """Connect to the job's other ranks, and make them fail together instead of waiting for each other.

    The connection lasts as long as the process: DeepSpeed caches it, and a second would meet the first's stale
    addresses. `training` needs one even alone, and on GPUs asks nothing of the network but NCCL.
    """
    ranks = Ranks.from_environment()
    on_gpu = ranks.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(ranks.device)
    if ranks.world_size == 1 and not training:
        yield ranks
        return
    if not on_gpu and "OMP_NUM_THREADS" not in os.environ and "LOCAL_SIZE" in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_SIZE"])))
    with environment(_interfaces(ranks)), _explaining_lost_contact(ranks):
        if not dist.is_initialized():
            _connect(ranks)
        patient = ranks.world_size > 1 and not (training and on_gpu)
        outer = _gathering_group.set(_patient_group(dist.group.WORLD) if patient else None)
        try:
            yield ranks
        except BaseException:
            atexit.unregister(_disconnect)  # closing NCCL while other ranks wait in a collective would hang
            raise
        finally:
            _gathering_group.reset(outer)


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    """Set variables that a library reads, and restore them afterwards."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _connect(ranks: Ranks) -> None:
    backend = "nccl" if ranks.device.type == "cuda" else "gloo"  # NCCL starts only at its first collective
    if ranks.world_size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    elif {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        dist.init_process_group(backend, rank=ranks.rank, world_size=ranks.world_size)
    else:
        raise FmengineError(f"A job of {ranks.world_size} ranks needs MASTER_ADDR and MASTER_PORT; export both.")
    atexit.register(_disconnect)


def _disconnect() -> None:
    _patient_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _patient_group(_world: object) -> Any:
    """Apart from the job's own group, whose timeout should still end a wait for a rank that never starts."""
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def _interfaces(ranks: Ranks) -> dict[str, str]:
    """Loopback for a job on one machine: gloo and NCCL would listen on its public address, even with nobody to call."""
    env, names = os.environ, ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
    if ranks.world_size > 1:
        # The first machine of several may well be told to find the master on loopback.
        here = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or ranks.world_size)
        one_machine = here == ranks.world_size and env.get("SLURM_STEP_NUM_NODES", "1") == "1"
        on_loopback = env.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
        names = [name for name in names if one_machine and on_loopback and name not in env]
    return dict.fromkeys(names, socket.if_indextoname(1))


@contextmanager
def _explaining_lost_contact(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
            raise
        # NCCL gives its reason in the last lines, and torch may add a C++ stack after them.
        reason = str(error).partition("\nException raised from")[0].strip()
        raise FmengineError(
            f"Rank {ranks.rank} lost contact with another rank, which has died or cannot be reached. "
            f"Put right any cause given below, then run the same command again.\n{reason}"
        ) from None
