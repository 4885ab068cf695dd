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
    wide = torch.promote_types(x.dtype, torch.float32)
    x, weight, bias = (each if each is None else each.to(wide) for each in (x, weight, bias))
    out = F.group_norm(x, groups, weight, bias, eps)
    if scale is not None:
        out = out * (1 + scale.to(wide))[:, :, None, None]
    if shift is not None:
        out = out + shift[:, :, None, None]
    return F.silu(out) if silu else out
