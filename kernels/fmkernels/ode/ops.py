"""Checks, the choice of back end and the launches."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmkernels.ode import kernels, reference
from fmkernels.runtime import launch, use_triton

_TILE = 1024  # elements a program: two 128-bit loads a thread at four warps
_NARROW = (32, 8)  # samples and elements a program
_TOLERANCE = 1e-4  # of a kernel against its reference. They differ only in the order of a sum


class StageSums:
    """Σⱼ weights[stage, j]·slopes[j], bound to two buffers whose contents change from step to step.

    `slopes` is [terms, N, ...], each term contiguous. `weights` is [stages, terms], or [stages, terms, N] for a step
    size a sample. As in a Butcher tableau, the last stage sums all terms and each earlier stage one fewer.
    Binding once keeps checks and views out of the solver's inner loop.
    """

    def __init__(self, slopes: Tensor, weights: Tensor, backend: str = "auto") -> None:
        shape = weights.shape
        if slopes.ndim < 2 or shape[1:] not in (slopes.shape[:1], slopes.shape[:2]) or not 0 < shape[0] <= shape[1]:
            raise ValueError(
                f"weights {list(shape)} must be [stages, terms] or [stages, terms, N] for {list(slopes.shape)}"
            )
        if weights.dtype != slopes.dtype:
            raise ValueError(f"weights are {weights.dtype} but slopes are {slopes.dtype}")
        self._fused = _fuse(backend, slopes)
        self.slopes = slopes.unbind()
        lengths = range(shape[1] - shape[0] + 1, shape[1] + 1)
        if self._fused:
            strides = slopes.stride(0), weights.stride(1), weights.stride(2) if weights.ndim == 3 else 0
            self._operands = [(slopes, row, length, *strides) for row, length in zip(weights, lengths, strict=True)]
        else:
            rows = weights.view(*shape, *[1] * (slopes.ndim + 1 - weights.ndim)).unbind()
            self._terms = [
                list(zip(self.slopes[:n], row.unbind(), strict=False)) for row, n in zip(rows, lengths, strict=True)
            ]

    def add_to(self, stage: int, x: Tensor, out: Tensor | None = None) -> Tensor:
        """x plus one stage's sum. `out` may be x itself."""
        if not self._fused:
            return reference.add_terms(x, self._terms[stage], out)
        out = torch.empty_like(x) if out is None else out
        _check_alike(self.slopes[0], x, out)
        _launch(kernels.stage_sum, x, out, *self._operands[stage])
        return out

    def error_norm(self, before: Tensor, after: Tensor, atol: float, rtol: float) -> Tensor:
        """Each sample's root mean square of the last stage's sum / (atol + rtol·max(|before|, |after|)), as [N]."""
        if not self._fused:
            return reference.error_norm(before, after, self._terms[-1], atol, rtol)
        _check_alike(self.slopes[0], before, after)
        partial = _partial_sums(before)
        _launch(kernels.squared_error, before, after, partial, float(atol), float(rtol), *self._operands[-1])
        return partial.sum(1).div_(_width(before)).sqrt_()


def row_dot(a: Tensor, b: Tensor, backend: str = "auto") -> Tensor:
    """Each sample's inner product, as [N], of two contiguous tensors [N, ...]."""
    _check_alike(a, b)
    if not _fuse(backend, a):
        return reference.row_dot(a.view(len(a), _width(a)), b.view(len(b), _width(b)))
    partial = _partial_sums(a)
    _launch(kernels.probe_product, a, b, partial)
    return partial.sum(1)


def compare_with_reference(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with the kernels that `backend` would run on such states, or None if nothing is."""
    try:
        if not use_triton(backend, torch.empty(0, device=device, dtype=dtype)):
            return None
    except ValueError as error:
        return f"The solver's kernels cannot run here: {error}"
    generator = torch.Generator().manual_seed(0)
    for count, width in ((35, 3), (2, _TILE + 16)):  # each kind of tile, in a grid that is more than one and ragged
        drawn = (torch.randn(shape, generator=generator) for shape in ((5, count, width), (2, 3, count)))
        states, weights = (tensor.to(device, dtype) for tensor in drawn)
        for name, op in _USES.items():
            try:
                ours, expected = (
                    op(states[:3], weights, states[3], states[4], each) for each in (backend, "reference")
                )
                gap = ((ours - expected).abs().max() / expected.abs().max()).item()
            except Exception as failure:  # Triton's compiler and CUDA raise many kinds
                return f"The kernel {name} failed ({failure})"
            if not gap <= _TOLERANCE:
                return f"The kernel {name} is off by {gap:.2g} from its reference, where {_TOLERANCE:g} is allowed"
    return None


_USES: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor, str], Tensor]] = {
    "stage_sum": lambda slopes, weights, x, _, backend: torch.stack(
        [StageSums(slopes, each, backend).add_to(1, x) for each in (weights, weights[..., 0])]
    ),
    "squared_error": lambda slopes, weights, x, y, backend: StageSums(slopes, weights, backend).error_norm(x, y, 1, 2),
    "probe_product": lambda slopes, weights, x, y, backend: row_dot(x, x + y, backend),
}


def _fuse(backend: str, x: Tensor) -> bool:
    if x.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"an ODE's state must be float32 or float64, not {x.dtype}")
    return use_triton(backend, x)


def _check_alike(first: Tensor, *others: Tensor) -> None:
    for tensor in (first, *others):
        if (tensor.shape, tensor.dtype, tensor.device) != (first.shape, first.dtype, first.device):
            raise ValueError(
                f"expected {first.dtype} {list(first.shape)} on {first.device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
        if not tensor.is_contiguous():
            raise ValueError(f"expected a contiguous tensor, not strides {tensor.stride()}")


def _width(x: Tensor) -> int:
    return math.prod(x.shape[1:])


def _partial_sums(x: Tensor) -> Tensor:
    return x.new_empty(len(x), math.ceil(_width(x) / _TILE))


def _launch(kernel: Any, x: Tensor, *operands: Any) -> None:
    """Narrow samples share a tile, so that points in the plane do not take a program each."""
    width = _width(x)
    rows, columns = _NARROW if width <= _NARROW[1] else (1, _TILE)
    grid = (math.ceil(len(x) / rows) * math.ceil(width / columns),)
    launch(kernel, grid, x, *operands, len(x), width, ROWS=rows, COLUMNS=columns)
