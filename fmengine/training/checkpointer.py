"""Writing checkpoints behind the training's back."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from fmengine.config import Config
from fmengine.ranks import Ranks
from fmengine.store import Progress, RunFolder

Parts = Iterator[tuple[str, dict[str, Tensor]]]

_BYTES_A_PARAMETER = 4 * 4


class Checkpointer:
    """Training waits only while the state is copied to rank 0's memory; a thread checks, writes and hashes it."""

    def __init__(self, config: Config, folder: RunFolder, ranks: Ranks, parameters: int) -> None:
        self._config = config
        self._folder = folder
        self._ranks = ranks
        self._size_bytes = parameters * _BYTES_A_PARAMETER
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    @property
    def has_failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def save(self, step: int, parts: Parts, progress: Progress, background: bool) -> None:
        self.wait()
        self._ranks.on_every_rank(lambda: self._save(step, parts, progress, background))

    def wait(self) -> None:
        """Until the last checkpoint is whole. Its failure is raised on every rank."""
        pending, self._pending = self._pending, None
        self._ranks.on_every_rank(pending.result if pending else lambda: None)

    def close(self) -> None:
        self._writer.shutdown()

    def _save(self, step: int, parts: Parts, progress: Progress, background: bool) -> None:
        if not self._ranks.is_first:
            deque(parts, maxlen=0)
        elif background and 2 * self._size_bytes < _free_host_bytes():
            self._pending = self._writer.submit(self._folder.add_checkpoint, self._config, step, list(parts), progress)
        else:
            try:
                self._folder.add_checkpoint(self._config, step, parts, progress)
            finally:
                deque(parts, maxlen=0)  # after a failed write, the other ranks are still sending


def _free_host_bytes() -> int:
    """Within the job's cgroup limit, which under Slurm may be far below the node's memory."""
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    return CPU_Accelerator().available_memory()
