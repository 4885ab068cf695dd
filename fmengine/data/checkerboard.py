"""The paper's 2-D example: uniform on the 8 dark cells of a 4×4 board over [−2, 2]²."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fmengine import rng
from fmengine.data.dataset import Dataset, Reader, Rows, upload

_GRID = 2**20  # places across a cell: few enough that float32 cannot round a point onto the cell's edge


class Checkerboard(Dataset):
    """Training draws fresh points without end. Positions name fixed points that training never sees."""

    def __init__(self) -> None:
        super().__init__((2,), dtype=np.dtype(np.float32), axes="D")

    def __len__(self) -> int:
        return 65_536

    def reader(self, device: torch.device) -> Reader:
        def read(positions: np.ndarray) -> Rows:
            points = self.draw(rng.keys(0, "held-out checkerboard", 0, torch.from_numpy(positions)))
            return Rows(upload(points, device), np.ones(len(positions), bool))

        return read

    @staticmethod
    def draw(keys: Tensor) -> Tensor:
        """One float32 point for each key, [N, 2]."""
        uniform = rng.uniform(keys, (4,))
        column = (4 * uniform[:, 0]).floor()
        row = 2 * (2 * uniform[:, 1]).floor() + column % 2
        within = ((_GRID * uniform[:, 2:]).floor() + 0.5) / _GRID
        return torch.stack([column, row], dim=1) - 2 + within

    @staticmethod
    def log_density(x: Tensor) -> Tensor:
        """Exact, in nats, for points [..., 2]: −log 8 on a dark cell and −inf elsewhere."""
        dark = (x.floor().sum(-1) % 2 == 0) & ((x >= -2) & (x < 2)).all(-1)
        return x.new_full(dark.shape, -math.inf).masked_fill(dark, -math.log(8))

    def _content(self) -> Iterator[bytes]:
        yield b"checkerboard"
