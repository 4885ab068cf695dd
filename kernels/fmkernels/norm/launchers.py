"""The host side of the norm kernels: allocate, then launch. Images arrive dense and channels-last."""

from typing import Any

import torch
from torch import Tensor

from fmkernels.fp8_conv.rounding import E4M3
from fmkernels.norm.backward import norm_backward, norm_backward_apply, norm_backward_parameters, norm_backward_sums
from fmkernels.norm.forward import norm_forward, norm_forward_apply, norm_forward_sums
from fmkernels.norm.tiling import BACKWARD, FORWARD, plan
from fmkernels.runtime import define_op, launch

_PARAMETER_TILE = {"SAMPLES": 64, "LANES": 16, "num_warps": 8, "maxnreg": 128}  # left alone, ptxas spills at 80


def _image(like: Tensor, channels: int, shrink: int = 1, dtype: torch.dtype | None = None) -> Tensor:
    batch, _, height, width = like.shape
    shape = (batch, channels, height // shrink, width // shrink)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=like.device)


def _pixels(image: Tensor | None) -> int:
    return 0 if image is None else image.shape[2] * image.shape[3]


def _row_stride(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.stride(0)


def _stand_in(tensor: Tensor | None, other: Tensor) -> Tensor:
    """A pointer for an input that the kernel masks off. None would have it compiled once more."""
    return other if tensor is None else tensor


def _forward_outputs(x: Tensor, skip: Tensor | None, keep_total: bool, pool: bool, fp8: bool, *_: Any) -> list[Tensor]:
    channels = x.shape[1] + (0 if skip is None else skip.shape[1])
    outputs = [_image(x, channels, 2 if pool else 1, E4M3 if fp8 else None), _floats(x, x.shape[0], 4, channels)]
    if keep_total:
        outputs.append(_image(x, channels))
    if pool:
        outputs.append(_image(x, channels, 2))
    return outputs


@define_op("norm_forward", fake=_forward_outputs)
def run_forward(
    x: Tensor, skip: Tensor | None, keep_total: bool, pool: bool, fp8: bool,
    residual: Tensor | None, x_bias: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    scale: Tensor | None, shift: Tensor | None, groups: int, eps: float, silu: bool,
) -> list[Tensor]:  # fmt: skip
    """The output and the table of coefficients, then the total if kept, then the total pooled if pooling.

    A residual, a skip and pooling each need `keep_total`.
    """
    outputs = _forward_outputs(x, skip, keep_total, pool, fp8)
    out, table = outputs[:2]
    total, pooled = outputs[2] if keep_total else None, outputs[3] if pool else None
    (batch, x_channels, height, width), channels = x.shape, out.shape[1]
    tiling = FORWARD(height * width, channels // groups, pool, x.dtype)
    programs, splits, sizes, constants = plan(tiling, height, width, channels, x_channels, groups)
    grid = (batch * programs,)

    others = (_stand_in(residual, x), _stand_in(skip, x)) if keep_total else (None, None)
    inputs = (x, x_bias, *others, total, _pixels(residual))
    finish = (weight, bias, scale, shift, _row_stride(scale), _row_stride(shift), out, table, eps, silu)
    if not tiling.span:
        launch(norm_forward, grid, *inputs, *finish, *sizes, **constants)
        return outputs
    partials = _floats(x, batch, splits, 2, groups)
    launch(norm_forward_sums, grid, *inputs, partials, *sizes, **constants)
    source = (total, None) if keep_total else (x, x_bias)
    launch(norm_forward_apply, grid, *source, partials, pooled, *finish, *sizes, **constants)
    return outputs


def _backward_outputs(
    total: Tensor, x_channels: int, vectors: list[Tensor | None], wanted: list[bool], *_: Any
) -> list[Tensor]:
    outputs = [_image(total, channels) for channels in (x_channels, total.shape[1] - x_channels) if channels]
    for vector, want in zip(vectors, wanted, strict=True):
        if want and vector is not None:
            outputs.append(torch.empty(vector.shape, dtype=vector.dtype, device=vector.device))
    return outputs


@define_op("norm_backward", fake=_backward_outputs)
def run_backward(
    total: Tensor, x_channels: int, vectors: list[Tensor | None], wanted: list[bool],
    table: Tensor, d_out: Tensor, d_shortcut: Tensor | None, d_fork: Tensor | None, groups: int, silu: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of x, of the skip if there is one, and of those `vectors` that are `wanted`.

    `total` is x itself where none was kept. `vectors` are x_bias, weight, bias, scale and shift.
    """
    outputs = _backward_outputs(total, x_channels, vectors, wanted)
    gradients = iter(outputs)
    batch, channels, height, width = total.shape
    dx, d_skip = next(gradients), next(gradients) if x_channels < channels else None
    pooled, keep_sums = d_out.shape[2] < height, any(wanted)
    tiling = BACKWARD(height * width, channels // groups, pooled, total.dtype)
    programs, splits, sizes, constants = plan(tiling, height, width, channels, x_channels, groups)
    grid = (batch * programs,)

    sums = _floats(total, batch, splits, 3, channels) if keep_sums else table
    inputs = (total, table, d_out, silu, sums, keep_sums)
    finish: tuple[Any, ...] = (None, None, False, False, dx, None)
    if not (d_shortcut is None and d_fork is None and d_skip is None):
        forks = (_stand_in(d_shortcut, total), _stand_in(d_fork, total), d_shortcut is not None, d_fork is not None)
        finish = (*forks, dx, _stand_in(d_skip, dx))
    if not tiling.span:
        launch(norm_backward, grid, *inputs, *finish, *sizes, **constants)
    else:
        partials = _floats(total, batch, splits, 2, groups)
        launch(norm_backward_sums, grid, *inputs, partials, *sizes, POOLED=pooled, **constants)
        launch(norm_backward_apply, grid, *inputs, *finish, partials, *sizes, POOLED=pooled, **constants)
    if keep_sums:
        _, weight, bias, scale, _ = vectors
        targets = [next(gradients) if want else None for want in wanted]
        launch(
            norm_backward_parameters, (-(-channels // _PARAMETER_TILE["LANES"]),),
            sums, weight, bias, scale, _row_stride(scale), *targets, batch, channels, x_channels, splits,
            **_PARAMETER_TILE,
        )  # fmt: skip
    return outputs
