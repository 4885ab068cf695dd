"""`reference.normalise` for float32 on a CPU, where PyTorch's own channels-last GroupNorm is slow.

A small tensor costs its number of ops, so it is transposed for PyTorch's NCHW kernel. A large one costs its passes, so
it gets a written-out backward pass, which makes half those of autograd. The formulas are those of backward.py.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels.norm.reference import channel_sums, gain_and_offset
from fmkernels.runtime import refuse_double_backward, transformed

SMALL = 2**16  # elements


def suits(x: Tensor) -> bool:
    """Forward mode, torch.func and torch.compile are left to the reference, which they can see into."""
    return x.is_cpu and x.dtype == torch.float32 and not (torch.compiler.is_compiling() or transformed())


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, scale: Tensor | None, shift: Tensor | None,
    groups: int, eps: float, silu: bool,
) -> Tensor:  # fmt: skip
    usual = weight is not None and bias is not None and weight.dtype == bias.dtype == x.dtype
    if not (usual and 0 < x.numel() <= SMALL):
        return _ByHand.apply(x, *gain_and_offset(x, weight, bias, scale, shift), groups, eps, silu)
    out = torch.group_norm(x.contiguous(), groups, weight, bias, eps).contiguous(memory_format=torch.channels_last)
    if scale is not None:
        out = out * (scale.float() + 1).view(*scale.shape, 1, 1)
    if shift is not None:
        out += shift.view(*shift.shape, 1, 1)
    return F.silu(out) if silu else out


def _group_sums(sums: Tensor, groups: int) -> Tensor:
    """From each channel's sum to its group's, both [N, C, 1, 1]."""
    batch, channels = sums.shape[:2]
    if channels == groups:
        return sums
    grouped = sums.view(batch, groups, channels // groups)
    return grouped.sum(2, keepdim=True).expand_as(grouped).contiguous().view(batch, channels, 1, 1)


class _ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, offset: Tensor, groups: int, eps: float, silu: bool) -> Tensor:
        _, channels, height, width = x.shape
        share = groups / (channels * height * width)  # of one element in its group's mean
        centred = x - _group_sums(channel_sums(x), groups).mul_(share)
        out = centred * centred
        rstd = _group_sums(channel_sums(out), groups).mul_(share).add_(eps).rsqrt_()
        multiplier = rstd * gain
        torch.addcmul(offset, centred, multiplier, out=out)
        ctx.save_for_backward(centred, multiplier, offset, rstd)
        ctx.groups, ctx.share, ctx.silu = groups, share, silu
        return F.silu(out, inplace=True) if silu else out

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        centred, multiplier, offset, rstd = ctx.saved_tensors
        if ctx.silu:
            z = torch.addcmul(offset, centred, multiplier)
            dz = torch.ops.aten.silu_backward.grad_input(dz, z, grad_input=z)
        dx = centred * dz
        d_offset, d_gain = channel_sums(dz), channel_sums(dx).mul_(rstd)
        factor = multiplier * -ctx.share
        level, slope = _group_sums(factor * d_offset, ctx.groups), _group_sums(factor * d_gain, ctx.groups).mul_(rstd)
        torch.addcmul(level, dz, multiplier, out=dx).addcmul_(centred, slope)
        return dx, d_gain, d_offset, None, None, None
