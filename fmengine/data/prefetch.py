"""Batches made ahead on threads, and on a CUDA stream of their own, then handed over in order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it, which takes page-locked memory."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def put_rows(x: Tensor, rows: np.ndarray, values: Tensor) -> None:
    if x.is_cuda:
        x.index_copy_(0, upload(rows, x.device), values)
    else:
        x.numpy()[rows] = values.numpy()  # whole rows at a time, where torch would copy byte by byte


class Prefetcher(Generic[T]):
    """The results of `jobs`: objects whose attributes include tensors. An error surfaces in its job's turn."""

    def __init__(self, jobs: Iterable[Callable[[], T]], threads: int, device: torch.device) -> None:
        self._jobs: Iterator[Callable[[], T]] = iter(jobs)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # As in DataLoader's pinning thread, each worker stays off the cores that training uses. The limit binds
        # only threads that have not read their own count yet, so this one reads it first.
        torch.get_num_threads()
        self._pool = ThreadPoolExecutor(threads, "fmengine-data", initializer=torch.set_num_threads, initargs=(1,))
        self._pending: deque[Future[tuple[T, torch.cuda.Event | None]]] = deque()
        self._submit(threads + 2)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self._pending:
            self.close()
            raise StopIteration
        try:
            result, ready = self._pending.popleft().result()
        except BaseException:
            self.close()
            raise
        self._submit(1)
        if self._stream is not None and ready is not None:
            _hand_over(result, ready, torch.cuda.current_stream(self._stream.device))
        return result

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


def _run(job: Callable[[], T], stream: torch.cuda.Stream | None) -> tuple[T, torch.cuda.Event | None]:
    if stream is None:
        return job(), None
    torch.cuda.set_device(stream.device)  # a new thread starts on GPU 0, where it would create a context
    with torch.cuda.stream(stream):
        return job(), stream.record_event()


def _hand_over(result: object, ready: torch.cuda.Event, consumer: torch.cuda.Stream) -> None:
    """The device waits for the batch; the host does not."""
    consumer.wait_event(ready)
    for value in vars(result).values():
        if isinstance(value, Tensor):
            # Or the allocator would give this memory to a later batch while the consumer still reads it.
            value.record_stream(consumer)
