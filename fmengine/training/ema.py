"""The moving average of this rank's master weights."""

import torch
from torch import Tensor


class Ema:
    """One kernel a shard and no communication. On a GPU it runs on its own stream, beside the next forward pass."""

    def __init__(self, masters: list[Tensor]) -> None:
        self._masters = [master.detach() for master in masters]
        self._shards = [master.clone() for master in self._masters]
        self._streams = torch.get_device_module(masters[0].device)
        self._stream = self._streams.Stream()

    def update(self, decay: float) -> None:
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            for average, master in zip(self._shards, self._masters, strict=True):
                average.lerp_(master, 1 - decay)

    def settled(self) -> list[Tensor]:
        """The shards, with later device work queued behind the last update. Call before the masters change too."""
        self._streams.current_stream().wait_stream(self._stream)
        return self._shards
