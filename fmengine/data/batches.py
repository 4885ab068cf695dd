"""Reading a data set: shuffled without end for training, or given samples in order, and made ahead on threads."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fmengine import rng
from fmengine.data.checkerboard import Checkerboard
from fmengine.data.dataset import (
    MOST_UNREADABLE_SHARE,
    UNREADABLE_ALWAYS_ALLOWED,
    Dataset,
    Reader,
    put_rows,
    too_many_unreadable,
    upload,
)
from fmengine.errors import FmengineError

_MOST_SUBSTITUTES = 300
_VALUES_SUMMARISED = 2**26


@dataclass(frozen=True)
class Batch:
    x: Tensor
    """uint8 NHWC pixels. Other images, NHWC, and tables, [N, D], are floats in their own units."""
    labels: Tensor | None
    indices: Tensor
    """In training, places in the global batch; from `read_batches`, positions in the data set."""
    step: int
    skipped: tuple[str, ...] = ()
    """The unreadable files met while filling this batch."""
    condition: Tensor | None = None
    """From a `paired` data set, in the same form as `x`."""


class Summary(NamedTuple):
    """One value for each channel or column, in the data's own units."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]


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
) -> "Prefetcher":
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
        load = TrainingLoader(dataset, SampleOrder(len(dataset), batch_size, seed), flip, device).load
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
) -> "Prefetcher":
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
    return Prefetcher(jobs, dataset.threads, device)


def summarise(dataset: Dataset) -> Summary:
    """Over every sample, or over a fixed random choice of them if that would take more than seconds."""
    values_each = math.prod(dataset.sample_shape)
    count = min(max(_VALUES_SUMMARISED // values_each, 64), 4096 if dataset.costly else 2**20, len(dataset))
    positions = np.sort(np.random.default_rng(0).choice(len(dataset), count, replace=False))
    parts = []
    with read_batches(
        dataset, positions, min(max(2**20 // values_each, 1), 64 if dataset.costly else 2**16)
    ) as batches:
        for batch in batches:
            x = dataset.typical(batch.x).flatten(0, -2).T.contiguous().double().numpy()
            parts.append((np.full(len(x), x.shape[1]), x.mean(1), x.var(1), x.min(1), x.max(1)))
    if not parts:
        raise too_many_unreadable(dataset.skipped, f"{count:,} of {count:,} samples")
    counts, means, variances, lows, highs = np.moveaxis(np.array(parts), 1, 0)
    low, high = lows.min(0), highs.max(0)
    mean = np.average(means, 0, counts).clip(low, high)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts)) * (low < high)  # a constant's is exactly 0
    return Summary(*(tuple(values.tolist()) for values in (mean, std, low, high)))


class SampleOrder:
    """Which sample fills each place of each global batch: a pure function of (seed, step, index).

    Epochs follow one another without a gap, so a batch may span two of them, or many.
    """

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


class TrainingLoader:
    """Any places of any step's batch, with stand-ins for unreadable files."""

    def __init__(self, dataset: Dataset, order: SampleOrder, flip: bool, device: torch.device) -> None:
        self._dataset, self._order, self._flip, self._device = dataset, order, flip, device
        self._read = dataset.reader(device)
        self._skip_rate = SkipRate(dataset.skipped)

    def load(self, step: int, indices: np.ndarray) -> Batch:
        positions = self._order.positions(step, indices)
        x, readable, condition = self._read(positions)
        holes = np.flatnonzero(~readable)
        self._skip_rate.add(drawn=len(positions), unreadable=len(holes))
        skipped = _names(self._dataset, positions[holes])
        attempt = 0
        while len(holes):
            if attempt == _MOST_SUBSTITUTES:  # each of a few pairs may have one bad half
                raise too_many_unreadable(self._dataset.skipped, f"{attempt:,} samples in a row")
            positions[holes] = self._order.substitutes(step, indices[holes], attempt)
            substitutes = self._read(positions[holes])
            put_rows(x, holes, substitutes.x)
            if condition is not None and substitutes.condition is not None:
                put_rows(condition, holes, substitutes.condition)
            holes, attempt = holes[~substitutes.readable], attempt + 1
        if self._flip and x.ndim == 4:
            flipped = np.flatnonzero(self._order.flips(step, indices))
            for images, source in ((x, self._dataset), (condition, self._dataset.conditions)):
                if images is not None and source is not None and images.ndim == 4:
                    put_rows(images, flipped, source.mirrored(images.index_select(0, upload(flipped, self._device))))
        labels = _labels(self._dataset, positions, self._device)
        return Batch(x, labels, upload(indices, self._device), step, skipped, condition)


class SkipRate:
    """Random draws show a share of bad files above the limit long before one rank has met that many."""

    def __init__(self, skipped: Mapping[str, str]) -> None:
        self._skipped, self._counting = skipped, threading.Lock()
        self._drawn = self._unreadable = 0

    def add(self, drawn: int, unreadable: int) -> None:
        with self._counting:
            self._drawn += drawn
            self._unreadable += unreadable
            expected = MOST_UNREADABLE_SHARE * self._drawn
            # Six standard deviations: chance alone must not stop a run on a set within the limit.
            is_unlikely = self._unreadable > expected + 6 * math.sqrt(expected) + 6
            if is_unlikely and len(self._skipped) > UNREADABLE_ALWAYS_ALLOWED:
                count = f"{self._unreadable:,} of the {self._drawn:,} files drawn so far"
                raise too_many_unreadable(self._skipped, count)


def _draw_points(seed: int, device: torch.device, step: int, indices: np.ndarray) -> Batch:
    points = Checkerboard.draw(rng.keys(seed, "checkerboard", step, torch.from_numpy(indices)))
    return Batch(upload(points, device), None, upload(indices, device), step)


def _load_in_order(dataset: Dataset, read: Reader, device: torch.device, step: int, positions: np.ndarray) -> Batch:
    x, readable, condition = read(positions)
    if not readable.all():
        rows = upload(np.flatnonzero(readable), device)
        x, condition = x[rows], None if condition is None else condition[rows]
    kept, skipped = positions[readable], _names(dataset, positions[~readable])
    return Batch(x, _labels(dataset, kept, device), upload(kept, device), step, skipped, condition)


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


class Prefetcher:
    """Batches made ahead on threads, and on a CUDA stream of their own, then handed over in order.

    An error surfaces in its job's turn, and an empty batch is dropped.
    """

    def __init__(self, jobs: Iterable[Callable[[], Batch]], threads: int, device: torch.device) -> None:
        self._jobs: Iterator[Callable[[], Batch]] = iter(jobs)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # As in DataLoader's pinning thread, each worker stays off the cores that training uses. The limit binds
        # only threads that have not read their own count yet, so this one reads it first.
        torch.get_num_threads()
        self._pool = ThreadPoolExecutor(threads, "fmengine-data", initializer=torch.set_num_threads, initargs=(1,))
        self._pending: deque[Future[tuple[Batch, torch.cuda.Event | None]]] = deque()
        self._submit(threads + 2)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        while self._pending:
            try:
                batch, ready = self._pending.popleft().result()
            except BaseException:
                self.close()
                raise
            self._submit(1)
            if len(batch.x):
                if self._stream is not None and ready is not None:
                    _hand_over(batch, ready, torch.cuda.current_stream(self._stream.device))
                return batch
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Stop the threads and release the decoders."""
        self._pool.shutdown(cancel_futures=True)
        self._pending.clear()
        self._jobs = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, count: int) -> None:
        for job in itertools.islice(self._jobs, count):
            self._pending.append(self._pool.submit(_run, job, self._stream))


def _run(job: Callable[[], Batch], stream: torch.cuda.Stream | None) -> tuple[Batch, torch.cuda.Event | None]:
    if stream is None:
        return job(), None
    torch.cuda.set_device(stream.device)  # a new thread starts on GPU 0, where it would create a context
    with torch.cuda.stream(stream):
        return job(), stream.record_event()


def _hand_over(batch: Batch, ready: torch.cuda.Event, consumer: torch.cuda.Stream) -> None:
    """The device waits for the batch; the host does not."""
    consumer.wait_event(ready)
    for value in vars(batch).values():
        if isinstance(value, Tensor):
            # Or the allocator would give this memory to a later batch while the consumer still reads it.
            value.record_stream(consumer)
