"""What a checkpoint holds besides the optimiser's state, and writing it behind the training's back."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fmengine.config import Config
from fmengine.models import stored_tensors
from fmengine.ranks import Ranks
from fmengine.store import ResumeState, RunFolder
from fmengine.store.run_folder import LossTrend
from fmengine.training.zero import free_host_bytes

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

    def save(self, step: int, parts: Parts, progress: ResumeState, trend: LossTrend, background: bool) -> None:
        self.wait()
        self._ranks.on_every_rank(lambda: self._save(step, parts, progress, trend.model_copy(), background))

    def wait(self) -> None:
        """Until the last checkpoint is whole. Its failure is raised on every rank."""
        pending, self._pending = self._pending, None
        self._ranks.on_every_rank(pending.result if pending else lambda: None)

    def close(self) -> None:
        self._writer.shutdown()

    def _save(self, step: int, parts: Parts, progress: ResumeState, trend: LossTrend, background: bool) -> None:
        if not self._ranks.is_first:
            deque(parts, maxlen=0)
        elif background and 2 * self._size_bytes < free_host_bytes():
            self._pending = self._writer.submit(
                self._folder.add_checkpoint, self._config, step, list(parts), progress, trend
            )
        else:
            try:
                self._folder.add_checkpoint(self._config, step, parts, progress, trend)
            finally:
                deque(parts, maxlen=0)  # after a failed write, the other ranks are still sending


class Untrained:
    """A module's buffers and frozen weights. Make this before ZeRO takes the module: stage 3 cuts those weights up."""

    def __init__(self, module: nn.Module, ranks: Ranks, weights: Mapping[str, Tensor] | None) -> None:
        self._module = module
        frozen = {name: one for name, one in module.named_parameters() if not one.requires_grad}
        if frozen or any(True for _ in module.buffers()):
            module.to(ranks.device)
        stored = stored_tensors(module)
        self._buffer_names = [name for name, _ in module.named_buffers() if name in stored]
        for name in [*frozen, *self._buffer_names] if weights else ():
            stored[name].detach().copy_(weights[name])  # type: ignore[index]
        # Ranks may have drawn different random features, and DeepSpeed broadcasts no buffer.
        _take_rank_0s([*frozen.values(), *module.buffers()])
        self._frozen = {name: _on_host(one) for name, one in frozen.items()}
        self._before: dict[str, Tensor] = {}

    def begin_step(self) -> None:
        self._before = {name: self._module.get_buffer(name).clone() for name in self._buffer_names}

    def undo_step(self) -> None:
        """A skipped step's NaN must not stay in a batch norm's statistics."""
        for name, before in self._before.items():
            self._module.get_buffer(name).copy_(before)

    def tensors(self) -> dict[str, Tensor]:
        """Rank 0's, on every rank."""
        _take_rank_0s(self._module.buffers())
        return self._frozen | {name: _on_host(self._module.get_buffer(name)) for name in self._buffer_names}


def _take_rank_0s(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        dist.broadcast(tensor.detach(), src=0)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
