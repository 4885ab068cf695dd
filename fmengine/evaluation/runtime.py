"""How an evaluation is run: its precision and batch size, its share-out among ranks, and its cache."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.files import cache_folder, replacing
from fmengine.progress import progress_bar
from fmengine.ranks import Ranks
from fmengine.store import TrainedField, load

T = TypeVar("T")
Kernels = Literal["auto", "reference"]
Tensors = dict[str, Tensor]
Report = Callable[[float], object]
"""Told how many items of the current chunk are done."""

DEFAULT_TOLERANCE = 1e-5
"""The paper's atol and rtol."""
_LEAST_FP16_TOLERANCE = 1e-5  # below this, an adaptive solver takes fp16's rounding for error and pays in steps


def choose_precision(precision: str, tolerance: float | None, device: torch.device) -> str:
    """Resolve `auto`. fp16 is as fast as bf16, with an eighth of its rounding."""
    if precision != "auto":
        return precision
    return "fp32" if device.type == "cpu" or (tolerance or 1) < _LEAST_FP16_TOLERANCE else "fp16"


def open_field(
    run: str | Path, precision: str, tolerance: float | None, kernels: Kernels, network: nn.Module | None
) -> TrainedField:
    """On this rank's device."""
    device = Ranks.connected().device
    return load(run, device, choose_precision(precision, tolerance, device), network=network, kernels=kernels)


def device_of(field: TrainedField) -> torch.device:
    return next(field.parameters()).device


def default_batch_size(config: Config, device: torch.device, backward: bool = False) -> int:
    """Enough pixels to fill a GPU, or few enough to stay in a CPU's cache."""
    if not (sides := config.sample_shape[1:]):
        return 4096 if device.type == "cuda" else 1024
    pixels = 2**14 if device.type == "cpu" else 2**19 if backward else 2**20
    return max(1, min(256, pixels // math.prod(sides)))


def require_some_solved(solved: int) -> None:
    if not solved:
        raise FmengineError(
            "Every solve failed: the model's output is not finite, or the tolerance is beyond its precision. "
            "Try --precision fp32 or a looser --tol."
        )


def require_counts(most: int, least: int = 1, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not least <= count <= most:
            raise FmengineError(f"--{name.replace('_', '-')} must be from {least} to {most:,}, not {count:,}.")


def spread(work: Callable[[range, Report], T], count: int, chunk_size: int, label: str | None = None) -> Iterator[T]:
    """Yield `work(chunk, report)` for consecutive chunks of `range(count)`, in order, on every rank.

    Results cross between ranks by value: keep them on the CPU.
    """
    ranks = Ranks.connected()
    with progress_bar(label if ranks.is_first else None) as update:

        def report(items: float) -> None:
            update(min(count, start + items * ranks.world_size), count)

        for start in range(0, count, chunk_size * ranks.world_size):
            report(0)
            mine = range(count)[start + ranks.rank * chunk_size :][:chunk_size]
            for results in ranks.gather([work(mine, report)] if mine else []):
                yield from results


def even_chunk_size(count: int, most: int) -> int:
    """At most `most`, and such that every rank has work in every round of `spread`."""
    ranks = Ranks.connected().world_size
    return math.ceil(count / (ranks * math.ceil(count / (ranks * most))))


def digest(tensors: Tensors) -> str:
    state = hashlib.sha256()
    for tensor in tensors.values():
        state.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()


def cached(kind: str, key: object, compute: Callable[[], Tensors], together: bool = False) -> Tensors:
    """Costly tensors, kept on disk under a key that names everything they depend on.

    `together` says that all ranks must enter `compute`, even if only some of them lack the file.
    """
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:32] + ".safetensors"
    found = None
    with suppress(OSError, SafetensorError):
        found = load_file(cache_folder(kind) / name)
    all_found = all(Ranks.connected().gather(found is not None)) if together else True
    if found is not None and all_found:
        return found
    tensors = compute()
    with suppress(OSError, SafetensorError), replacing(cache_folder(kind) / name) as draft:
        save_file(tensors, draft)  # a cache that cannot be written costs time later, not this result
    return tensors
