"""What every source of samples offers, whatever its format."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Samples(NamedTuple):
    x: Tensor
    """One row for each position asked for, on the reader's device."""
    readable: np.ndarray
    """False where the file could not be read; that row of `x` is undefined."""


Reader = Callable[[np.ndarray], Samples]


class Dataset(ABC):
    """Samples at positions 0 to len − 1. Read them with `training_batches` or `read_batches`."""

    threads = 1
    """How many batches are worth reading at once."""

    def __init__(
        self, sample_shape: tuple[int, ...], labels: np.ndarray | None = None, class_names: tuple[str, ...] = ()
    ) -> None:
        self.sample_shape = sample_shape
        self.labels = labels
        self.class_names = class_names
        self.num_classes = None if labels is None else len(class_names) or int(labels.max()) + 1
        self.skipped: dict[str, str] = {}
        """The unreadable files that this process has met, each with the reason."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def reader(self, device: torch.device) -> Reader:
        """A function from positions to samples, which several threads may call at once."""

    @abstractmethod
    def _content(self) -> Iterator[bytes]:
        """What the fingerprint covers, besides the shape and the labels."""

    def name(self, position: int) -> str | None:
        """The sample's file, relative to the data set's folder, if it has one to itself."""
        return None

    def source_files(self) -> Iterable[str]:
        """The paths of the files that hold the samples."""
        return ()

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the samples, their order, labels or size; stays when the data is moved or copied."""
        digest = hashlib.sha256(json.dumps([len(self), self.sample_shape]).encode())
        if self.labels is not None:
            digest.update(self.labels.astype("<i8").tobytes())
        for piece in self._content():
            digest.update(piece)
        return digest.hexdigest()[:32]


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` positions, evenly spaced over `range(count)`."""
    taken = min(count, most)
    return np.arange(taken) * count // taken
