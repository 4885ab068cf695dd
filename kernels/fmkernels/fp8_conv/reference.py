"""The FP8 convolution emulated in PyTorch: the same roundings, then ordinary convolutions.

e4m3 values times a power of two are exact in bfloat16 and float32, so only the sums differ from the kernels'.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fmkernels.fp8_conv.rounding import peak, quantise, scale_for
from fmkernels.runtime import differentiates_backward


def convolution_gradient(d_out: Tensor, x: Tensor, weight: Tensor, of_weight: bool) -> Tensor:
    """The library's gradient of a padded 3x3 convolution, with respect to either the weight or x."""
    wanted = (not of_weight, of_weight, False)
    gradients = torch.ops.aten.convolution_backward(
        d_out, x, weight, None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1, wanted
    )
    return gradients[1 if of_weight else 0]


def _round_scaled(x: Tensor, peaks: Tensor) -> Tensor:
    scale = scale_for(peaks)
    return (quantise(x.float() / scale).float() * scale).to(x.dtype)


def round_weight(weight: Tensor) -> Tensor:
    return _round_scaled(weight, peak(weight))


class EmulatedConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, quantised: Tensor, rounded_weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(quantised, weight, rounded_weight)
        rounded_weight = round_weight(weight) if rounded_weight is None else rounded_weight
        return F.conv2d(quantised.to(x.dtype), rounded_weight, padding=1)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        if differentiates_backward():
            raise ValueError("the FP8 convolution has no second derivative; use bf16 or fp32 with create_graph=True")
        quantised, weight, rounded_weight = ctx.saved_tensors
        x, d_x, d_weight = quantised.to(weight.dtype), None, None
        if ctx.needs_input_grad[0]:
            rounded = _round_scaled(d_out, peak(d_out, dim=(1, 2, 3)).view(-1, 1, 1, 1))
            rounded_weight = round_weight(weight) if rounded_weight is None else rounded_weight
            d_x = convolution_gradient(rounded, x, rounded_weight, of_weight=False)
        if ctx.needs_input_grad[1]:
            d_weight = convolution_gradient(d_out, x, weight, of_weight=True)
        return d_x, d_weight, None, None
