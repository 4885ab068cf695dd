"""What the norm kernels compute, in PyTorch. It is also what runs on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor


def join(x: Tensor, x_bias: Tensor | None, residual: Tensor | None, skip: Tensor | None) -> Tensor:
    """The norm's input: x + x_bias + residual, then skip's channels."""
    total = x if x_bias is None else x + x_bias[:, None, None]
    if residual is not None:
        total = total + (residual if residual.shape == x.shape else F.interpolate(residual, scale_factor=2))
    total = total.to(x.dtype)
    return total if skip is None else torch.cat([total, skip], dim=1)


def normalise(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    scale: Tensor | None,
    shift: Tensor | None,
    silu: bool,
) -> Tensor:
    """act(norm(x)·(1 + scale) + shift), computed in at least float32."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    # Not F.group_norm: in channels-last memory on a CPU it is several times slower, and it takes the variance as
    # E[x²] − E[x]², which cancels when the mean dwarfs the spread.
    centred = x + -_group_mean(x, groups)  # the gradient of a subtraction would take one more pass
    multiplier = (_group_mean(centred * centred, groups) + eps).rsqrt()
    offset = torch.zeros_like(multiplier)
    if weight is not None:
        multiplier = multiplier * weight[:, None, None]
    if bias is not None:
        offset = offset + bias[:, None, None]
    if scale is not None:
        gain = 1 + scale.to(x.dtype)[:, :, None, None]
        multiplier, offset = multiplier * gain, offset * gain
    if shift is not None:
        offset = offset + shift[:, :, None, None]
    out = torch.addcmul(offset, centred, multiplier)
    return F.silu(out) if silu else out


def _group_mean(x: Tensor, groups: int) -> Tensor:
    """[N, C, H, W] to [N, C, 1, 1]: the mean over each channel's group."""
    batch, channels, height, width = x.shape
    sums = x.sum((2, 3)).view(batch, groups, channels // groups)
    means = sums.mean(2, keepdim=True) / (height * width)
    return means.expand_as(sums).reshape(batch, channels, 1, 1)
