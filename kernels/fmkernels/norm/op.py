"""The norm ops: their arguments, the choice of back end, and autograd."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels.fp8_conv import has_fp8, notes
from fmkernels.norm import cpu, reference
from fmkernels.norm.launchers import Backward, run_backward, run_forward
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
    from_fp8: bool = False,
    x_bias_added: bool = False,
    backend: str = "auto",
) -> Normed:
    """`group_norm` of x + x_bias + residual with skip's channels appended, then 2×2 mean pooling if asked for.

    A residual of half x's height and width is enlarged by repeating its pixels. `quantise` is for an output that goes
    straight to `fp8_conv3x3`, and `from_fp8` for an x that comes straight from it: the backward pass then prepares
    that convolution's gradient. With `x_bias_added`, x already includes x_bias, which only takes its gradient.
    """
    _check_images(x, residual, skip, pool)
    _check_vectors(x, skip, groups, x_bias, weight, bias, scale, shift)
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu', not {activation!r}")
    silu = activation == "silu"
    if use_triton(backend, x):
        fp8 = has_fp8(x.device)
        # A compiled graph may reuse a tensor's memory and keep its notes.
        from_fp8 = from_fp8 and fp8 and not torch.compiler.is_compiling()
        options = (groups, float(eps), silu, keep_input, pool, quantise and fp8, from_fp8, x_bias_added)
        return Normed(*_FusedNorm.apply(x, residual, skip, x_bias, weight, bias, scale, shift, *options))

    total = reference.join(
        x, x_bias - x_bias.detach() if x_bias_added and x_bias is not None else x_bias, residual, skip
    )
    normalise = cpu.normalise if backend == "auto" and cpu.suits(x) else reference.normalise
    out = normalise(total, weight, bias, scale, shift, groups, eps, silu)
    out, shortcut = (F.avg_pool2d(out, 2), F.avg_pool2d(total, 2)) if pool else (out, total)
    out = out if out.dtype == x.dtype else out.to(x.dtype)
    return Normed(out, shortcut, total) if keep_input else Normed(out)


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
        groups: int, eps: float, silu: bool, keep_input: bool, pool: bool,
        quantise: bool, from_fp8: bool, x_bias_added: bool,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        x, vectors = _dense(x), (_rows(x_bias), _rows(weight), _rows(bias), _rows(scale), _rows(shift))
        x_bias = None if x_bias_added else vectors[0]
        keep_total = residual is not None or skip is not None or (x_bias is not None and (keep_input or pool))
        out, table, *totals = run_forward(
            x, _dense(skip), keep_total, pool, quantise, _dense(residual), x_bias, *vectors[1:], groups, eps, silu
        )
        total = totals[0] if keep_total else x
        ctx.save_for_backward(total, table, *vectors)
        ctx.groups, ctx.silu, ctx.x_channels, ctx.out_shape = groups, silu, x.shape[1], out.shape
        ctx.enlarged, ctx.from_fp8 = residual is not None and residual.shape != x.shape, from_fp8
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)

        shortcut = fork = quantised = None
        if keep_input:
            shortcut, fork = totals[-1] if pool else total.detach(), total if keep_total else x.detach()
        if quantise:
            ctx.mark_non_differentiable(out)
            out, quantised = x.new_empty(()).expand(out.shape), out
        if quantise and not pool and not torch.compiler.is_compiling() and any(ctx.needs_input_grad):
            backward = Backward(x.shape[1], groups, silu, any(ctx.needs_input_grad[3:8]), from_fp8)
            if backward.plan(total, pool)[0]:
                notes.leave(out, notes.Notes(remake=(backward.remake_output, total.detach(), table)))
        return out, shortcut, fork, quantised

    @staticmethod
    def backward(
        ctx: Any, d_out: Tensor | None, d_shortcut: Tensor | None, d_fork: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        total, table, *vectors = ctx.saved_tensors
        wants_residual, wanted = ctx.needs_input_grad[1], list(ctx.needs_input_grad[3:8])
        d_out = total.new_zeros(ctx.out_shape) if d_out is None else d_out
        outputs = run_backward(  # a saved-tensor hook, such as save_on_cpu, need not give back the same layout
            _dense(total), ctx.x_channels, vectors, wanted, table,
            _dense(d_out), _dense(d_shortcut), _dense(d_fork), ctx.groups, ctx.silu, ctx.from_fp8,
        )  # fmt: skip
        gradients = iter(outputs)
        dx, d_skip = next(gradients), next(gradients) if ctx.x_channels < total.shape[1] else None
        d_residual = (_sum_quads(dx) if ctx.enlarged else dx) if wants_residual else None
        return dx, d_residual, d_skip, *[next(gradients) if want else None for want in wanted], *[None] * 8


def _sum_quads(image: Tensor) -> Tensor:
    """The gradient of a nearest 2× enlargement, channels-last."""
    batch, channels, height, width = image.shape
    quads = image.permute(0, 2, 3, 1).view(batch, height // 2, 2, width // 2, 2, channels)
    return quads.sum((2, 4)).permute(0, 3, 1, 2)
