"""The norm ops: their arguments, the choice of back end, and autograd."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels.fp8_conv import has_fp8
from fmkernels.norm import cpu, reference
from fmkernels.norm.launchers import run_backward, run_forward
from fmkernels.runtime import refuse_double_backward, use_triton


class Normed(NamedTuple):
    """What `fused_norm` gives."""

    out: Tensor
    shortcut: Tensor | None = None
    """With `keep_input`: the norm's input, pooled if the output is."""
    fork: Tensor | None = None
    """With `keep_input`: the input again, never pooled. Using each once leaves autograd no gradients to add."""
    quantised: Tensor | None = None
    """With `quantise`, on Triton: the output in FP8. `out` then has no values; it is there to take the gradient."""


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    backend: str = "auto",
) -> Tensor:
    """act(norm(x)·(1 + scale) + shift), in x's dtype.

    x is [N, C, H, W] in channels-last memory (any other layout costs a copy), weight and bias are [C], scale and shift
    [N, C], and `activation` is None or "silu".
    """
    return fused_norm(
        x, groups, weight, bias, eps=eps, scale=scale, shift=shift, activation=activation, backend=backend
    ).out


def fused_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float = 1e-5,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    x_bias: Tensor | None = None,
    residual: Tensor | None = None,
    skip: Tensor | None = None,
    pool: bool = False,
    keep_input: bool = False,
    quantise: bool = False,
    backend: str = "auto",
) -> Normed:
    """`group_norm` of x + x_bias + residual with skip's channels appended, then 2×2 mean pooling if asked for.

    A residual of half x's height and width is enlarged by repeating its pixels. `quantise` is for an output that goes
    straight to `fp8_conv3x3`.
    """
    _check_images(x, residual, skip, pool)
    _check_vectors(x, skip, groups, x_bias, weight, bias, scale, shift)
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu', not {activation!r}")
    silu, keep_total = activation == "silu", keep_input or pool or residual is not None or skip is not None
    if use_triton(backend, x):
        quantise = quantise and has_fp8(x.device)
        out, shortcut, fork, quantised = _FusedNorm.apply(
            x, residual, skip, x_bias, weight, bias, scale, shift, groups, float(eps), silu, keep_total, pool, quantise
        )
        return Normed(out, shortcut, fork, quantised) if keep_input else Normed(out, quantised=quantised)

    by_hand = backend == "auto" and cpu.suits(x)
    late_bias = by_hand and not keep_total
    total = x if late_bias else reference.join(x, x_bias, residual, skip)
    arguments = (total, *reference.gain_and_offset(total, weight, bias, scale, shift), groups, eps, silu)
    out = cpu.Normalise.apply(*arguments, x_bias if late_bias else None) if by_hand else reference.normalise(*arguments)
    out, shortcut = (F.avg_pool2d(out, 2), F.avg_pool2d(total, 2)) if pool else (out, total)
    return Normed(out.to(x.dtype), shortcut, total) if keep_input else Normed(out.to(x.dtype))


def _check_images(x: Tensor, residual: Tensor | None, skip: Tensor | None, pool: bool) -> None:
    if x.dim() != 4 or not x.is_floating_point() or 0 in x.shape[1:]:
        raise ValueError(f"x must be floats of shape [N, C, H, W], not {x.dtype} of shape {list(x.shape)}")
    batch, channels, height, width = x.shape
    if pool and (height % 2 or width % 2):
        raise ValueError(f"pooling needs an even height and width, not {height}×{width}")
    if residual is not None and residual.shape not in (x.shape, (batch, channels, height / 2, width / 2)):
        raise ValueError(f"residual must be {list(x.shape)} or half as high and wide, not {list(residual.shape)}")
    if skip is not None and (skip.shape[2:] != x.shape[2:] or skip.shape[0] != batch or not skip.shape[1]):
        raise ValueError(f"skip must be [{batch}, channels, {height}, {width}], not {list(skip.shape)}")
    for other in (residual, skip):
        if other is not None and (other.dtype != x.dtype or other.device != x.device):
            raise ValueError(f"residual and skip must be {x.dtype} on {x.device}, not {other.dtype} on {other.device}")


def _check_vectors(x: Tensor, skip: Tensor | None, groups: int, *vectors: Tensor | None) -> None:
    (batch, x_channels, height, width), device = x.shape, x.device
    channels = x_channels + (0 if skip is None else skip.shape[1])
    if groups < 1 or channels % groups:
        raise ValueError(f"groups must divide the {channels} channels, and {groups} does not")
    if channels * height * width >= 2**31:
        raise ValueError(f"one sample must have under 2³¹ elements, not {channels}×{height}×{width}")
    shapes = ((x_channels,), (channels,), (channels,), (batch, channels), (batch, channels))
    for name, vector, shape in zip(("x_bias", "weight", "bias", "scale", "shift"), vectors, shapes, strict=True):
        if vector is not None and (vector.shape != shape or vector.device != device):
            raise ValueError(f"{name} must be {list(shape)} on {device}, not {list(vector.shape)} on {vector.device}")


def _dense(image: Any) -> Any:
    return image if image is None else image.contiguous(memory_format=torch.channels_last)


def _rows(vector: Any) -> Any:
    """Rows may lie apart, as slices of one wide projection do."""
    return vector if vector is None or vector.stride(-1) == 1 else vector.contiguous()


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, skip: Tensor | None,
        x_bias: Tensor | None, weight: Tensor | None, bias: Tensor | None, scale: Tensor | None, shift: Tensor | None,
        groups: int, eps: float, silu: bool, keep_total: bool, pool: bool, quantise: bool,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        x, vectors = _dense(x), (_rows(x_bias), _rows(weight), _rows(bias), _rows(scale), _rows(shift))
        out, table, *totals = run_forward(
            x, _dense(skip), keep_total, pool, quantise, _dense(residual), *vectors, groups, eps, silu
        )
        ctx.save_for_backward(totals[0] if keep_total else x, table, *vectors)
        ctx.groups, ctx.silu, ctx.x_channels, ctx.out_shape = groups, silu, x.shape[1], out.shape
        ctx.enlarged = residual is not None and residual.shape != x.shape
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)

        shortcut = fork = quantised = None
        if keep_total:
            shortcut, fork = totals[1] if pool else totals[0].detach(), totals[0]
        if quantise:
            ctx.mark_non_differentiable(out)
            out, quantised = x.new_empty(()).expand(out.shape), out
        return out, shortcut, fork, quantised

    @staticmethod
    def backward(
        ctx: Any, d_out: Tensor | None, d_shortcut: Tensor | None, d_fork: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        total, table, *vectors = ctx.saved_tensors
        wants_residual, wanted = ctx.needs_input_grad[1], list(ctx.needs_input_grad[3:8])
        d_out = total.new_zeros(ctx.out_shape) if d_out is None else d_out
        dx, *rest = run_backward(
            total, ctx.x_channels, vectors, wanted, table,
            _dense(d_out), _dense(d_shortcut), _dense(d_fork), ctx.groups, ctx.silu,
        )  # fmt: skip
        d_skip = rest.pop(0) if ctx.x_channels < total.shape[1] else None
        d_residual = (_sum_quads(dx) if ctx.enlarged else dx) if wants_residual else None
        return dx, d_residual, d_skip, *[rest.pop(0) if want else None for want in wanted], *[None] * 6


def _sum_quads(image: Tensor) -> Tensor:
    """The gradient of a nearest 2× enlargement, channels-last."""
    batch, channels, height, width = image.shape
    quads = image.permute(0, 2, 3, 1).view(batch, height // 2, 2, width // 2, 2, channels)
    return quads.sum((2, 4)).permute(0, 3, 1, 2)
