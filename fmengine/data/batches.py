"""The two ways to read a data set: shuffled without end for training, or given samples in order."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fmengine import rng
from fmengine.data.checkerboard import Checkerboard
from fmengine.data.dataset import Dataset, Reader
from fmengine.data.order import SampleOrder
from fmengine.data.prefetch import Prefetcher, put_rows, upload
from fmengine.data.skips import SkipRate
from fmengine.errors import FmengineError


@dataclass(frozen=True)
class Batch:
    x: Tensor
    """uint8 NHWC, or float32 [N, 2] from the checkerboard."""
    labels: Tensor | None
    indices: Tensor
    """In training, places in the global batch; from `read_batches`, positions in the data set."""
    step: int
    skipped: tuple[str, ...] = ()
    """The unreadable files met while filling this batch."""


def training_batches(
    dataset: Dataset,
    *,
    seed: int,
    batch_size: int,
    micro_batch: int | None = None,
    rank: int = 0,
    world_size: int = 1,
    start_step: int = 0,
    flip: bool = False,
    device: torch.device | str = "cpu",
) -> Prefetcher[Batch]:
    """This rank's micro-batches, without end. A global batch is the same however it is split."""
    share = batch_size // world_size
    micro_batch = micro_batch or max(share, 1)
    if batch_size % (world_size * micro_batch):
        raise FmengineError(
            f"A batch of {batch_size} does not split into micro-batches of {micro_batch} on {world_size} ranks. "
            "Change train.batch_size or train.micro_batch_size."
        )
    device = _resolve(device)
    load: Callable[[int, np.ndarray], Batch]
    if isinstance(dataset, Checkerboard):
        load = partial(_draw_points, seed, device)
    else:
        load = _TrainingLoader(dataset, SampleOrder(len(dataset), batch_size, seed), flip, device).load
    jobs = (
        partial(load, step, np.arange(first, first + micro_batch))
        for step in itertools.count(start_step)
        for first in range(rank * share, (rank + 1) * share, micro_batch)
    )
    return Prefetcher(jobs, dataset.threads, device)


def read_batches(
    dataset: Dataset,
    indices: Sequence[int] | np.ndarray | Tensor,
    batch_size: int,
    device: torch.device | str = "cpu",
) -> Prefetcher[Batch]:
    """The samples at `indices`, in order and unflipped. Unreadable files are left out; no batch is empty."""
    positions = np.array(indices.cpu().numpy() if isinstance(indices, Tensor) else indices, dtype=np.int64)
    if len(positions) and not 0 <= positions.min() <= positions.max() < len(dataset):
        raise FmengineError(f"The data set has {len(dataset):,} samples; ask only for those.")
    device = _resolve(device)
    load = partial(_load_in_order, dataset, dataset.reader(device), device)
    jobs = (
        partial(load, step, positions[first : first + batch_size])
        for step, first in enumerate(range(0, len(positions), batch_size))
    )
    return _WithoutEmpty(jobs, dataset.threads, device)


class _WithoutEmpty(Prefetcher[Batch]):
    def __next__(self) -> Batch:
        while not len((batch := super().__next__()).x):
            pass
        return batch


class _TrainingLoader:
    def __init__(self, dataset: Dataset, order: SampleOrder, flip: bool, device: torch.device) -> None:
        self._dataset, self._order, self._flip, self._device = dataset, order, flip, device
        self._read = dataset.reader(device)
        self._skip_rate = SkipRate(dataset.skipped)

    def load(self, step: int, indices: np.ndarray) -> Batch:
        positions = self._order.positions(step, indices)
        x, readable = self._read(positions)
        holes = np.flatnonzero(~readable)
        self._skip_rate.add(drawn=len(positions), unreadable=len(holes))
        skipped = _names(self._dataset, positions[holes])
        attempt = 0
        while len(holes):
            positions[holes] = self._order.substitutes(step, indices[holes], attempt)
            substitutes, readable = self._read(positions[holes])
            put_rows(x, holes, substitutes)
            holes, attempt = holes[~readable], attempt + 1
        if self._flip:
            flipped = np.flatnonzero(self._order.flips(step, indices))
            put_rows(x, flipped, x.index_select(0, upload(flipped, self._device)).flip(2))
        return Batch(x, _labels(self._dataset, positions, self._device), upload(indices, self._device), step, skipped)


def _draw_points(seed: int, device: torch.device, step: int, indices: np.ndarray) -> Batch:
    points = Checkerboard.draw(rng.keys(seed, "checkerboard", step, torch.from_numpy(indices)))
    return Batch(upload(points, device), None, upload(indices, device), step)


def _load_in_order(dataset: Dataset, read: Reader, device: torch.device, step: int, positions: np.ndarray) -> Batch:
    x, readable = read(positions)
    if not readable.all():
        x = x[upload(np.flatnonzero(readable), device)]
    kept = positions[readable]
    return Batch(x, _labels(dataset, kept, device), upload(kept, device), step, _names(dataset, positions[~readable]))


def _labels(dataset: Dataset, positions: np.ndarray, device: torch.device) -> Tensor | None:
    return None if dataset.labels is None else upload(dataset.labels[positions], device)


def _names(dataset: Dataset, positions: np.ndarray) -> tuple[str, ...]:
    return tuple(str(dataset.name(position)) for position in positions)


def _resolve(device: torch.device | str) -> torch.device:
    """Worker threads do not inherit the current GPU, so a bare "cuda" gets its number here."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device
