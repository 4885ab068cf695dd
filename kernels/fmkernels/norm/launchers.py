"""The host side of the norm kernels: allocate, then launch. Images arrive dense and channels-last."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels.fp8_conv import notes
from fmkernels.fp8_conv.notes import Notes
from fmkernels.fp8_conv.rounding import E4M3
from fmkernels.norm.backward import norm_backward, norm_backward_apply, norm_backward_parameters, norm_backward_sums
from fmkernels.norm.forward import norm_forward, norm_forward_apply, norm_forward_sums
from fmkernels.norm.tiling import BACKWARD, FORWARD, Plan, plan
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

    A residual and a skip each need `keep_total`, and so does pooling with an x_bias.
    """
    outputs = _forward_outputs(x, skip, keep_total, pool, fp8)
    out, table = outputs[:2]
    total, pooled = outputs[2] if keep_total else None, outputs[-1] if pool else None
    (batch, x_channels, height, width), channels = x.shape, out.shape[1]
    tiling = FORWARD(height * width, channels // groups, pool, x.dtype)
    programs, splits, sizes, constants = plan(tiling, height, width, channels, x_channels, groups)
    grid = (batch * programs,)
    if keep_total and (x.data_ptr() | _stand_in(skip, x).data_ptr()) % 16:  # the kernels take ALIGN's word for these
        constants = constants | {"ALIGN": 1}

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


class Backward(NamedTuple):
    """What a backward pass must know besides tensors."""

    x_channels: int
    groups: int
    silu: bool
    keep_sums: bool
    from_fp8: bool

    def plan(self, total: Tensor, pooled: bool) -> tuple[bool, Plan]:
        """Whether it takes two passes, and their plan."""
        _, channels, height, width = total.shape
        tiling = BACKWARD(height * width, channels // self.groups, pooled, total.dtype)
        return tiling.span > 0, plan(tiling, height, width, channels, self.x_channels, self.groups)

    def begin(self, total: Tensor, table: Tensor, d_out: Tensor, out: Tensor | None = None) -> tuple[Any, Any, Any]:
        """The sums, the partials and the peaks (the lead's, then d_input's), after the first of two passes."""
        (batch, channels), pooled = total.shape[:2], d_out.shape[2] < total.shape[2]
        two_passes, (programs, splits, sizes, constants) = self.plan(total, pooled)
        sums = _floats(total, batch, splits, 3, channels) if self.keep_sums else table
        peaks = total.new_zeros(2, batch, dtype=torch.int32).unbind() if self.from_fp8 else (None, None)
        partials = _floats(total, batch, splits, 2, self.groups) if two_passes else None
        if two_passes:
            inputs = (total, table, d_out, self.silu, sums, self.keep_sums, partials, peaks[0], out)
            launch(norm_backward_sums, (batch * programs,), *inputs, *sizes, POOLED=pooled, **constants)
        return sums, partials, peaks

    def remake_output(self, total: Tensor, table: Tensor, d_out: Tensor) -> Tensor:
        """The FP8 output in total's dtype, from the first of two passes, made early. `run_backward` goes on from it."""
        total, out = total.contiguous(memory_format=torch.channels_last), _image(total, total.shape[1])
        notes.leave(d_out, Notes(sums=self.begin(total, table, d_out, out)))
        return out


def _rounding(dx: Tensor, lead: Tensor | None, paths: tuple[Tensor | None, ...]) -> tuple[Any, ...]:
    """The second pass's arguments for writing dx in FP8 too, which needs the peaks of all its terms."""
    if lead is None:
        return (None,) * 5
    lead = lead.view(torch.float32)
    peaks = [lead if path is None else notes.read(path).peaks for path in paths]
    if any(each is None for each in peaks):
        return (None,) * 5
    return lead, *peaks, _image(dx, dx.shape[1], dtype=E4M3), _floats(dx, len(dx))


@define_op("norm_backward", fake=_backward_outputs)
def run_backward(
    total: Tensor, x_channels: int, vectors: list[Tensor | None], wanted: list[bool],
    table: Tensor, d_out: Tensor, d_shortcut: Tensor | None, d_fork: Tensor | None, groups: int, silu: bool,
    from_fp8: bool = False,
) -> list[Tensor]:  # fmt: skip
    """The gradients of x, of the skip if there is one, and of those `vectors` that are `wanted`.

    `total` is x itself where none was kept. `vectors` are x_bias, weight, bias, scale and shift. With `from_fp8` the
    images' gradients carry notes.
    """
    outputs = _backward_outputs(total, x_channels, vectors, wanted)
    gradients = iter(outputs)
    batch, channels, height, _ = total.shape
    dx, d_skip = next(gradients), next(gradients) if x_channels < channels else None
    pooled, keep_sums = d_out.shape[2] < height, any(wanted)
    backward = Backward(x_channels, groups, silu, keep_sums, from_fp8)
    two_passes, (programs, splits, sizes, constants) = backward.plan(total, pooled)
    sums, partials, (lead, peaks) = notes.read(d_out).sums or backward.begin(total, table, d_out)

    grid, inputs = (batch * programs,), (total, table, d_out, silu, sums, keep_sums)
    finish: tuple[Any, ...] = (None, None, False, False, dx, None, peaks)
    if not (d_shortcut is None and d_fork is None and d_skip is None):
        forks = (_stand_in(d_shortcut, total), _stand_in(d_fork, total), d_shortcut is not None, d_fork is not None)
        finish = (*forks, dx, _stand_in(d_skip, dx), peaks)
    rounding = _rounding(dx, lead if two_passes and d_skip is None else None, (d_shortcut, d_fork))
    if two_passes:
        launch(norm_backward_apply, grid, *inputs, *finish, partials, *rounding, *sizes, POOLED=pooled, **constants)
    else:
        launch(norm_backward, grid, *inputs, *finish, *sizes, **constants)
    if peaks is not None:
        peaks = peaks.view(torch.float32)
        notes.leave(dx, Notes(peaks, None if rounding[0] is None else rounding[3:]))
        if d_skip is not None:
            notes.leave(d_skip, Notes(peaks))
    if keep_sums:
        _, weight, bias, scale, _ = vectors
        targets = [next(gradients) if want else None for want in wanted]
        launch(
            norm_backward_parameters, (-(-channels // _PARAMETER_TILE["LANES"]),),
            sums, weight, bias, scale, _row_stride(scale), *targets, batch, channels, x_channels, splits,
            **_PARAMETER_TILE,
        )  # fmt: skip
    return outputs
