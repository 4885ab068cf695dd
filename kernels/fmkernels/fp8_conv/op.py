"""The FP8 kernels as a differentiable op. Shapes are NCHW and memory is channels-last."""

import math
from typing import Any

import torch
from torch import Tensor

from fmkernels.fp8_conv import kernels, settings
from fmkernels.fp8_conv.reference import convolution_gradient
from fmkernels.fp8_conv.rounding import E4M3, peak
from fmkernels.runtime import define_op, launch, refuse_double_backward

_SAMPLE_BLOCK = 4096
_MIRROR_BLOCK = 64


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _quantise_scaled(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """x as e4m3, and a scale for each of `groups` equal runs of its memory."""
    runs = x.permute(0, 2, 3, 1).contiguous().view(groups, -1)
    out, scales, size = _empty(x, x.shape, E4M3), x.new_empty(groups, dtype=torch.float32), runs.shape[1]
    grid = (groups * math.ceil(size / _SAMPLE_BLOCK),)
    launch(kernels.fp8_quantise_samples, grid, runs, peak(runs, dim=(1,)), out, scales, size, BLOCK=_SAMPLE_BLOCK)
    return out, scales


def _quantise_mirrored(weight: Tensor, scale: Tensor) -> Tensor:
    outputs, inputs = weight.shape[:2]
    out = _empty(weight, (inputs, outputs, 3, 3), E4M3)
    grid = (math.ceil(inputs / _MIRROR_BLOCK), math.ceil(outputs / _MIRROR_BLOCK), 9)
    launch(
        kernels.fp8_quantise_mirrored, grid, _channels_last(weight), scale, out, inputs, outputs, BLOCK=_MIRROR_BLOCK
    )
    return out


def _convolve(x: Tensor, weight: Tensor, scales: Tensor, out: Tensor) -> Tensor:
    (batch, inputs, height, width), outputs = x.shape, weight.shape[0]
    pixels = batch * height * width
    tiles = settings.CONVOLVE(inputs, outputs)
    launch(
        kernels.fp8_convolve,
        (math.ceil(pixels / tiles.pixels) * math.ceil(outputs / tiles.outputs),),
        *(_channels_last(x), weight, scales, int(len(scales) > 1), out, pixels, height, width, inputs, outputs),
        PIXELS=tiles.pixels,
        OUTPUTS=tiles.outputs,
        STEP=tiles.step,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        flops=2 * pixels * weight.numel(),
    )
    return out


def _allocate_image(like: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    return _empty(like, (like.shape[0], channels, *like.shape[2:]), dtype)


def _fake_forward(quantised: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _allocate_image(quantised, weight.shape[0], weight.dtype), weight.new_empty(1, dtype=torch.float32)


@define_op("fp8_conv_forward", fake=_fake_forward)
def _forward(quantised: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    rounded_weight, weight_scale = _quantise_scaled(weight, groups=1)
    out = _allocate_image(quantised, weight.shape[0], weight.dtype)
    return _convolve(quantised, rounded_weight, weight_scale, out), weight_scale


def _allocate_data_gradient(d_out: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    return _allocate_image(d_out, weight.shape[1], weight.dtype)


@define_op("fp8_conv_data_gradient", fake=_allocate_data_gradient)
def _data_gradient(d_out: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    rounded, scales = _quantise_scaled(d_out, groups=len(d_out))
    d_x = _allocate_data_gradient(d_out, weight, weight_scale)
    return _convolve(rounded, _quantise_mirrored(weight, weight_scale), scales * weight_scale, d_x)


class Fp8Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, quantised: Tensor) -> Tensor:
        out, weight_scale = _forward(quantised, weight)
        ctx.save_for_backward(quantised, weight, weight_scale)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        refuse_double_backward()
        quantised, weight, weight_scale = ctx.saved_tensors
        d_x, d_weight = None, None
        if ctx.needs_input_grad[0]:
            d_x = _data_gradient(d_out, weight, weight_scale)
        if ctx.needs_input_grad[1]:
            d_weight = convolution_gradient(d_out, quantised.to(weight.dtype), weight, of_weight=True)
        return d_x, d_weight, None
