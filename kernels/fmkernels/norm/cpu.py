"""`reference.normalise` with its backward pass written out, for a CPU.

It makes half the passes that autograd would, mostly in place, and saves one tensor where autograd saves two. The
formulas are those of backward.py.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from fmkernels.norm.reference import channel_sums, group_mean
from fmkernels.runtime import refuse_double_backward


def suits(x: Tensor) -> bool:
    """Forward mode, torch.func and torch.compile are left to the reference, which they can see into."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32:
        return False
    return forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


class Normalise(torch.autograd.Function):
    """Of x + x_bias, with no pass spent on the sum."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, offset: Tensor, groups: int, eps: float, silu: bool, x_bias: Tensor | None
    ) -> Tensor:
        pixels, added = x.shape[2] * x.shape[3], 0 if x_bias is None else x_bias[:, None, None]
        centred = x - (group_mean(channel_sums(x) + pixels * added, groups, pixels) - added)
        out = centred * centred
        rstd = (group_mean(channel_sums(out), groups, pixels) + eps).rsqrt()
        multiplier = rstd * gain
        torch.addcmul(offset, centred, multiplier, out=out)
        ctx.save_for_backward(centred, multiplier, offset, rstd)
        ctx.groups, ctx.pixels, ctx.silu = groups, pixels, silu
        return F.silu(out, inplace=True) if silu else out

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        centred, multiplier, offset, rstd = ctx.saved_tensors
        if ctx.silu:
            z = torch.addcmul(offset, centred, multiplier)
            dz = torch.ops.aten.silu_backward.grad_input(dz, z, grad_input=z)
        dx = centred * dz
        d_offset, d_gain = channel_sums(dz), channel_sums(dx) * rstd
        level = group_mean(multiplier * d_offset, ctx.groups, ctx.pixels)
        slope = group_mean(multiplier * rstd * d_gain, ctx.groups, ctx.pixels)
        torch.addcmul(-level, dz, multiplier, out=dx).addcmul_(centred, slope, value=-1)
        return dx, d_gain, d_offset, None, None, None, dx.sum((0, 2, 3)) if ctx.needs_input_grad[6] else None
