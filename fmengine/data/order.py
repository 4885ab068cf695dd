"""Which sample fills each place of each global batch: a pure function of (seed, step, index)."""

import threading
from functools import lru_cache

import numpy as np
import torch

from fmengine import rng


class SampleOrder:
    """Epochs follow one another without a gap, so a batch may span two of them, or many."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self._count, self._batch_size, self._seed = count, batch_size, seed
        self._shuffling = threading.Lock()  # or every reading thread would shuffle the same new epoch
        self._epoch = lru_cache(maxsize=2)(lambda epoch: _permutation(count, seed, epoch))

    def positions(self, step: int, indices: np.ndarray) -> np.ndarray:
        epochs, places = np.divmod(step * self._batch_size + indices, self._count)
        positions = np.empty_like(places)
        for epoch in np.unique(epochs):
            within = epochs == epoch
            with self._shuffling:
                positions[within] = self._epoch(int(epoch))[places[within]]
        return positions

    def substitutes(self, step: int, indices: np.ndarray, attempt: int) -> np.ndarray:
        """Stand-ins for unreadable files. Drawing them aside leaves every other sample in its place."""
        return self._keys(f"substitute {attempt}", step, indices) % self._count

    def flips(self, step: int, indices: np.ndarray) -> np.ndarray:
        return self._keys("flip", step, indices) < 0

    def _keys(self, stream: str, step: int, indices: np.ndarray) -> np.ndarray:
        return rng.keys(self._seed, stream, step, torch.from_numpy(indices)).numpy()


def _permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    # Keys are a bijection of the index, so there are no ties and any sorting algorithm gives the same order.
    return rng.keys(seed, "order", epoch, torch.arange(count)).numpy().argsort()
