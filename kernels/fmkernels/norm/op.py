from typing import NamedTuple
import torch.nn.functional as F
from torch import Tensor
from fmkernels.norm import reference


class Normed(NamedTuple):
    out: Tensor
    shortcut: Tensor | None = None
    fork: Tensor | None = None
    quantised: Tensor | None = None


def group_norm(x, groups, weight, bias, eps=1e-5, scale=None, shift=None, activation=None, backend="auto"):
    return fused_norm(
        x, groups, weight, bias, eps=eps, scale=scale, shift=shift, activation=activation, backend=backend
    ).out


def fused_norm(
    x,
    groups,
    weight,
    bias,
    *,
    eps=1e-5,
    scale=None,
    shift=None,
    activation=None,
    x_bias=None,
    residual=None,
    skip=None,
    pool=False,
    keep_input=False,
    quantise=False,
    backend="auto",
):
    total = reference.join(x, x_bias, residual, skip)
    out = reference.normalise(total, groups, weight, bias, eps, scale, shift, activation == "silu")
    out, shortcut = (F.avg_pool2d(out, 2), F.avg_pool2d(total, 2)) if pool else (out, total)
    return Normed(out.to(x.dtype), shortcut, total) if keep_input else Normed(out.to(x.dtype))
