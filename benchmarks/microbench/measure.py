"""Device time, the device's two ceilings, and the distance between two results."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from harness import DEVICE, ON_GPU, median_seconds
from microbench.cases import DTYPE

_HEAD_START_CYCLES = 4_000_000  # about 2 ms


def device_seconds(work: Callable[[], object], repeats: int = 9) -> float:
    """The median time that `work` keeps the GPU busy, from a cold L2 cache and without Python's launch time."""
    if not ON_GPU:
        return median_seconds(work, warmup=0, repeats=1)
    work()
    evictor = torch.ones(2**26, device=DEVICE)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        evictor.sum()  # reading leaves no dirty lines to be written back during the timing
        torch.cuda._sleep(_HEAD_START_CYCLES)  # the host queues all of `work` meanwhile
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def ceilings() -> dict[str, float]:
    """Bytes read plus written a second by a large copy, and FLOPs a second of a large matmul."""
    side = 8192 if ON_GPU else 256
    source = torch.randn(4, side, side, dtype=DTYPE, device=DEVICE)
    target = torch.empty_like(source)
    return {
        "copy_gb_s": 2 * source.nbytes / device_seconds(lambda: target.copy_(source)) / 1e9,
        "matmul_tflop_s": 2 * side**3 / device_seconds(lambda: source[0] @ source[1].T) / 1e12,
    }


def relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """The largest ‖got − want‖ / ‖want‖ of the pairs, or NaN if any is."""
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(got, want, strict=True)]
    return torch.stack(errors).max().item()
