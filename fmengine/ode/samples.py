"""What goes into a solve, and how samples are held while it runs."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmengine.errors import FmengineError

Rows = dict[str, Tensor]  # named tensors with one row a sample
OnProgress = Callable[[float], object]  # told how many samples are solved, with those under way as fractions


class Samples(NamedTuple):
    """One batch of a stream."""

    x: Tensor
    cond: Tensor | None = None  # labels or images, one a sample
    indices: Tensor | None = None  # for likelihood: what a sample's probe follows. By default its place in the stream


class Status(enum.IntEnum):
    """How a sample's solve ended. The result of any but OK is NaN."""

    OK = 0
    NON_FINITE = 1
    OUT_OF_STEPS = 2
    STEP_TOO_SMALL = 3  # the solution blows up, or the tolerance is beyond the field's precision


def as_samples(batch: Samples | Tensor) -> Samples:
    """The batch, checked, detached and all on x's device."""
    x, *others = Samples(*batch) if isinstance(batch, tuple) else Samples(batch)
    if not isinstance(x, Tensor) or x.dtype not in (torch.float32, torch.float64):
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise FmengineError(f"x must be a float32 or float64 tensor, not {found}. A field may cast it further itself.")
    if x.ndim == 0 or 0 in x.shape[1:]:
        raise FmengineError(f"x has shape {list(x.shape)}. Give [N, ...]: one row a sample, and no empty sample.")
    cond, indices = (None if other is None else torch.as_tensor(other, device=x.device).detach() for other in others)
    if cond is not None and cond.shape[:1] != x.shape[:1]:
        raise FmengineError(f"cond has shape {list(cond.shape)}. Give one row for each of the {len(x)} samples.")
    if indices is not None and (indices.shape != x.shape[:1] or indices.is_floating_point()):
        raise FmengineError(f"indices must be {len(x)} integers, not {indices.dtype} of shape {list(indices.shape)}.")
    return Samples(x.detach(), cond, indices)


def count(rows: Rows) -> int:
    return rows["x"].shape[0]


def window(rows: Rows, start: int, stop: int) -> Rows:
    if start == 0 and stop >= count(rows):
        return rows
    return {name: tensor[start:stop] for name, tensor in rows.items()}


def empty_like(rows: Rows, length: int) -> Rows:
    return {name: tensor.new_empty((length, *tensor.shape[1:])) for name, tensor in rows.items()}


def assign(target: Rows, source: Rows) -> None:
    for name, tensor in source.items():
        target[name].copy_(tensor)


def concatenate(pieces: Sequence[Rows]) -> Rows:
    return pieces[0] if len(pieces) == 1 else {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


def layout(rows: Rows) -> dict[str, tuple[torch.Size, torch.dtype, torch.device]]:
    """All that buffers depend on but the number of samples."""
    return {name: (tensor.shape[1:], tensor.dtype, tensor.device) for name, tensor in rows.items()}


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """`values` with trailing axes of length 1, to broadcast against `like`."""
    return values.view(values.shape + (1,) * (like.ndim - values.ndim))
