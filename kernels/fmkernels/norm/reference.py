"""What the norm kernels compute, in plain PyTorch that every kind of differentiation can follow."""

import torch
import torch.nn.functional as F
from torch import Tensor


def join(x: Tensor, x_bias: Tensor | None, residual: Tensor | None, skip: Tensor | None) -> Tensor:
    """The norm's input: x + x_bias + residual, then skip's channels."""
    total = x if x_bias is None else x + x_bias[:, None, None]
    if residual is not None:
        total = total + (residual if residual.shape == x.shape else F.interpolate(residual, scale_factor=2))
    total = total if total.dtype == x.dtype else total.to(x.dtype)
    return total if skip is None else torch.cat([total, skip], dim=1)


def gain_and_offset(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, scale: Tensor | None, shift: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The norm's affine map and the modulation as one map, [N or 1, C, 1, 1], in at least float32 if modulated."""
    gain = x.new_ones(x.shape[1]) if weight is None else weight
    offset = x.new_zeros(x.shape[1]) if bias is None else bias
    wide = torch.promote_types(x.dtype, torch.float32)
    if scale is not None:
        factor = 1 + scale.to(wide)
        gain, offset = factor * gain, factor * offset
    if shift is not None:
        offset = offset + shift.to(wide)
    return gain.reshape(-1, x.shape[1], 1, 1), offset.reshape(-1, x.shape[1], 1, 1)


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, scale: Tensor | None, shift: Tensor | None,
    groups: int, eps: float, silu: bool,
) -> Tensor:  # fmt: skip
    """act(norm(x)·gain + offset), in at least float32."""
    # Not F.group_norm: in channels-last memory on a CPU it is several times slower, and it takes the variance as
    # E[x²] − E[x]², which cancels when the mean dwarfs the spread.
    x, pixels = x.to(torch.promote_types(x.dtype, torch.float32)), x.shape[2] * x.shape[3]
    gain, offset = gain_and_offset(x, weight, bias, scale, shift)
    centred = x - group_mean(channel_sums(x), groups, pixels)
    rstd = (group_mean(channel_sums(centred * centred), groups, pixels) + eps).rsqrt()
    out = torch.addcmul(offset, centred, rstd * gain)
    return F.silu(out) if silu else out


def channel_sums(x: Tensor) -> Tensor:
    return x.sum((2, 3), keepdim=True)


def group_mean(sums: Tensor, groups: int, pixels: int) -> Tensor:
    """From each channel's sum to the mean over its group, both [N, C, 1, 1]."""
    grouped = sums.view(sums.shape[0], groups, sums.shape[1] // groups)
    return (grouped.mean(2, keepdim=True) / pixels).expand_as(grouped).reshape(sums.shape)
