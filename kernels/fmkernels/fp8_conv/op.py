"""The FP8 kernels as a differentiable op. Shapes are NCHW and memory is channels-last."""

import math
from typing import Any

import torch
from torch import Tensor

from fmkernels.fp8_conv import kernels, notes, settings
from fmkernels.fp8_conv.reference import convolution_gradient
from fmkernels.fp8_conv.rounding import E4M3, peak
from fmkernels.runtime import define_op, launch, refuse_double_backward

_SAMPLE_BLOCK = 4096
_MIRROR_BLOCK = 64


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _quantise_scaled(x: Tensor, groups: int, peaks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x as e4m3, and a scale for each of `groups` equal runs of its memory."""
    runs = x.permute(0, 2, 3, 1).contiguous().view(groups, -1)
    out, scales, size = _empty(x, x.shape, E4M3), x.new_empty(groups, dtype=torch.float32), runs.shape[1]
    grid = (groups * math.ceil(size / _SAMPLE_BLOCK),)
    peaks = peak(runs, dim=(1,)) if peaks is None else peaks
    launch(kernels.fp8_quantise_samples, grid, runs, peaks, out, scales, size, BLOCK=_SAMPLE_BLOCK)
    return out, scales


def quantise_gradient(d_out: Tensor) -> tuple[Tensor, Tensor]:
    """As e4m3 with a scale for each sample, in as few passes as its producer's notes allow."""
    noted = notes.read(d_out)
    return noted.rounded or _quantise_scaled(d_out, len(d_out), noted.peaks)


def _quantise_mirrored(weight: Tensor, scale: Tensor) -> Tensor:
    outputs, inputs = weight.shape[:2]
    out = _empty(weight, (inputs, outputs, 3, 3), E4M3)
    grid = (math.ceil(inputs / _MIRROR_BLOCK), math.ceil(outputs / _MIRROR_BLOCK), 9)
    launch(
        kernels.fp8_quantise_mirrored, grid, _channels_last(weight), scale, out, inputs, outputs, BLOCK=_MIRROR_BLOCK
    )
    return out


def _fake_filters(weight: Tensor, mirrored: bool) -> list[Tensor]:
    filters = [_empty(weight, weight.shape, E4M3), weight.new_empty(1, dtype=torch.float32)]
    return [*filters, _empty(weight, weight.transpose(0, 1).shape, E4M3)] if mirrored else filters


@define_op("fp8_conv_filters", fake=_fake_filters)
def quantise_filters(weight: Tensor, mirrored: bool) -> list[Tensor]:
    """The weight as e4m3, its scale, and if asked for the data gradient's filter."""
    rounded, scale = _quantise_scaled(weight, groups=1)
    return [rounded, scale, _quantise_mirrored(weight, scale)] if mirrored else [rounded, scale]


def _convolve(x: Tensor, weight: Tensor, scales: tuple[Any, Any], added: tuple[Any, Any], out: Tensor) -> Tensor:
    (batch, inputs, height, width), outputs = x.shape, weight.shape[0]
    pixels = batch * height * width
    tiles = settings.CONVOLVE(inputs, outputs)
    launch(
        kernels.fp8_convolve,
        (math.ceil(pixels / tiles.pixels) * math.ceil(outputs / tiles.outputs),),
        *(_channels_last(x), _channels_last(weight), *scales, *added, out, pixels, height, width, inputs, outputs),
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


def _allocate_output(quantised: Tensor, rounded: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return _allocate_image(quantised, rounded.shape[0], dtype)


@define_op("fp8_conv_forward", fake=_allocate_output)
def _forward(
    quantised: Tensor, rounded: Tensor, dtype: torch.dtype, scale: Tensor, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    added = (None, None) if bias is None or residual is None else (bias.contiguous(), _channels_last(residual))
    return _convolve(quantised, rounded, (scale, None), added, _allocate_output(quantised, rounded, dtype))


def _allocate_data_gradient(d_out: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return _allocate_image(d_out, weight.shape[1], weight.dtype)


@define_op("fp8_conv_data_gradient", fake=_allocate_data_gradient)
def _data_gradient(d_out: Tensor, weight: Tensor, weight_scale: Tensor, mirrored: Tensor | None) -> Tensor:
    rounded, scales = quantise_gradient(d_out)
    mirrored = _quantise_mirrored(weight, weight_scale) if mirrored is None else mirrored
    return _convolve(rounded, mirrored, (weight_scale, scales), (None, None), _allocate_data_gradient(d_out, weight))


class Fp8Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
        quantised: Tensor, rounded: Tensor, scale: Tensor, mirrored: Tensor | None,
    ) -> Tensor:  # fmt: skip
        # The weight gradient needs x in 16 bits. A norm that can make it again in passing spares saving and widening.
        ctx.remake, *sources = (ctx.needs_input_grad[0] and notes.read(x).remake) or (None, quantised)
        ctx.save_for_backward(weight, scale, mirrored, *(sources if ctx.needs_input_grad[1] else ()))
        return _forward(quantised, rounded, weight.dtype, scale, bias, residual)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        weight, scale, mirrored, *sources = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, wants_residual = ctx.needs_input_grad[:4]
        d_x, d_weight = _data_gradient(d_out, weight, scale, mirrored) if wants_x else None, None
        if wants_weight:
            x = ctx.remake(*sources, d_x) if ctx.remake else sources[0].to(weight.dtype)
            d_weight = convolution_gradient(d_out, x, weight, of_weight=True)
        d_bias = d_out.sum((0, 2, 3)) if wants_bias else None
        return d_x, d_weight, d_bias, d_out if wants_residual else None, None, None, None, None
