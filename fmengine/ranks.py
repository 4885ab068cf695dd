"""This process's place in a job started by deepspeed, torchrun, Slurm or nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from fmengine.errors import FmengineError

T = TypeVar("T")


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
        """The ranks that can work together now: the job's inside `joined` or training, else this process alone."""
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
            dist.all_gather_object(values, value)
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
def joined() -> Iterator[Ranks]:
    """Connect to the job's other ranks, if it has any and they are not connected yet."""
    ranks = Ranks.from_environment()
    if ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
    if ranks.world_size == 1 or dist.is_initialized():
        yield ranks
        return
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise FmengineError(f"A job of {ranks.world_size} ranks needs MASTER_ADDR and MASTER_PORT; export both.")
    dist.init_process_group("gloo", rank=ranks.rank, world_size=ranks.world_size)
    try:
        yield ranks
    finally:
        dist.destroy_process_group()
