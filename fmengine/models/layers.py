"""The U-Net's leaves. Images are NCHW-shaped and channels-last in memory.

To add a bias or a residual would cost a layer a pass over memory. It hands them on in a `Sum`, and the next norm
adds them as it reads its input. Only a CPU's convolutions add their own bias, which they do at no cost.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fmkernels
from fmengine.models.frozen import derived, is_frozen
from fmkernels import Normed, fp8_conv
from fmkernels.norm.reference import join

# Tensor cores read channels 16 bytes at a time. Given 3 of them, cuDNN would copy the tensor to pad it.
CHANNEL_MULTIPLE = 8
_SMALL = 2**15  # elements, below which a convolution costs more to set up than it saves


@dataclass(frozen=True)
class Kernels:
    """How a network is computed. Its weights are the same either way."""

    backend: str = "auto"
    fp8: bool = False

    def for_conv(self, inputs: int, outputs: int) -> "Kernels":
        """The same, without FP8 where that kernel cannot run the convolution."""
        return Kernels(self.backend, self.fp8 and fp8_conv.supports(inputs, outputs))


class Sum(NamedTuple):
    """x + bias + residual, not yet added up. A residual of half x's size stands for its 2× enlargement."""

    x: Tensor
    bias: Tensor | None
    residual: Tensor | None = None
    from_fp8: bool = False
    """Whether x is an FP8 convolution's output."""
    added: bool = False
    """Whether that convolution added it all up, leaving the bias here only to take its gradient."""

    def total(self) -> Tensor:
        """For the few layers that no norm precedes."""
        bias = self.bias - self.bias.detach() if self.added and self.bias is not None else self.bias
        return join(self.x, bias, self.residual, None)


def sinusoid(t: Tensor, features: int, shift: float = 0) -> Tensor:
    """[N] to [N, features]: cosines, then sines, of t times frequencies from 1 down to 1e-4, reached at `shift` 1."""
    half = features // 2
    steps = torch.arange(half, dtype=torch.promote_types(t.dtype, torch.float32), device=t.device)
    angles = t[:, None] * torch.exp(-math.log(10_000) * steps / (half - shift))
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Norm(nn.Module):
    """GroupNorm of a `Sum`. Its options are those of `fmkernels.fused_norm`."""

    def __init__(self, channels: int, groups: int, backend: str, **options: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.groups = groups
        self.options = {"backend": backend, **options}

    def forward(
        self, h: Sum, skip: Tensor | None = None, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Normed:
        return fmkernels.fused_norm(
            h.x, self.groups, self.weight, self.bias, x_bias=h.bias, residual=h.residual,
            from_fp8=h.from_fp8, x_bias_added=h.added, skip=skip, scale=scale, shift=shift, **self.options,
        )  # fmt: skip


class Convolution(nn.Module):
    """Weights stored [outputs, *window, inputs]: channels-last for cuDNN, yet contiguous, as DeepSpeed needs."""

    window: tuple[int, ...] = (3, 3)

    def __init__(self, inputs: int, outputs: int, kernels: Kernels, zero: bool = False) -> None:
        super().__init__()
        self.kernels = kernels
        self.weight = nn.Parameter(torch.zeros(outputs, *self.window, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        if not zero:
            bound = (inputs * math.prod(self.window)) ** -0.5  # PyTorch's default, which ADM uses
            nn.init.uniform_(self.weight, -bound, bound)
            nn.init.uniform_(self.bias, -bound, bound)

    def biases(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The bias as (to add now, to hand on)."""
        bias = self.bias
        if x.is_cpu and self.kernels.backend == "auto" and x.dtype == torch.float32 and not self.kernels.fp8:
            return bias, None
        # ZeRO 3, which marks its parameters with ds_id, frees one as soon as its module returns.
        return None, bias.clone() if hasattr(bias, "ds_id") else bias


class Projection(Convolution):
    """A 1×1 convolution, run as a matmul."""

    window = ()

    def forward(self, x: Tensor) -> Sum:
        now, later = self.biases(x)
        if now is not None and x.numel() > _SMALL:  # on a CPU, whose convolutions are up to twice as fast
            return Sum(F.conv2d(x, self.weight[:, :, None, None], now), later)
        return Sum(F.linear(x.permute(0, 2, 3, 1), self.weight, now).permute(0, 3, 1, 2), later)


class Conv(Convolution):
    """A 3×3 convolution of a norm's output, beside a shortcut if given one."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels, zero: bool = False) -> None:
        super().__init__(inputs, outputs, kernels, zero)
        # Unless the next norm appends a skip, it would write the sum only to keep it. The FP8 kernel can spare it that.
        self.may_add = True

    def forward(self, normed: Normed, residual: Tensor | None = None, residual_bias: Tensor | None = None) -> Sum:
        weight, (now, bias) = self.weight.permute(0, 3, 1, 2), self.biases(normed.out)
        if residual_bias is not None:
            bias = residual_bias if bias is None else derived(_add, [self.bias, residual_bias])[0]
        if bias is None or not self.kernels.fp8:
            return Sum(F.conv2d(normed.out, weight, now, padding=1), bias, residual)
        backend, filters = self.kernels.backend, None
        if is_frozen(self.weight):
            filters = derived(_fp8_filters, [self.weight], backend, normed.out.requires_grad)
        convolve = partial(fmkernels.fp8_conv3x3, normed.out, weight, normed.quantised, backend, filters=filters)
        if self.may_add and residual is not None and normed.quantised is not None:
            return Sum(convolve(add=(bias.detach(), residual)), bias, from_fp8=True, added=True)
        return Sum(convolve(), bias, residual, from_fp8=True)


class UpConv(Convolution):
    """Nearest 2× enlargement then a 3×3 convolution, run as one transposed 4×4 convolution at 4/9 of the FLOPs."""

    def forward(self, normed: Normed) -> Sum:
        (weight,), (now, later) = derived(_fold, [self.weight]), self.biases(normed.out)
        return Sum(F.conv_transpose2d(normed.out, weight, now, stride=2, padding=1), later)


class DownConv(Convolution):
    """A 3×3 convolution of stride 2. A `shifted` one pads only below and to the right, as TensorFlow's does."""

    def __init__(self, channels: int, kernels: Kernels, shifted: bool) -> None:
        super().__init__(channels, channels, kernels)
        self.shifted = shifted

    def forward(self, normed: Normed) -> Sum:
        x, (now, later) = F.pad(normed.out, (0, 1, 0, 1)) if self.shifted else normed.out, self.biases(normed.out)
        return Sum(F.conv2d(x, self.weight.permute(0, 3, 1, 2), now, stride=2, padding=int(not self.shifted)), later)


class Stem(Convolution):
    """The first convolution, of float images in any layout and with any channels, taken side by side."""

    def forward(self, *images: Tensor) -> Sum:
        weight, (batch, _, height, width) = _padded(self.weight, axis=3), images[0].shape
        packed = images[0].new_zeros(batch, height, width, weight.shape[3], dtype=weight.dtype)
        start = 0
        for image in images:
            packed[..., start : start + image.shape[1]] = image.permute(0, 2, 3, 1)
            start += image.shape[1]
        now, later = self.biases(packed)
        return Sum(F.conv2d(packed.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), now, padding=1), later)


class Head(Convolution):
    """The last convolution. It gives a contiguous image in at least float32."""

    def forward(self, x: Tensor) -> Tensor:
        channels = self.weight.shape[0]
        out = F.conv2d(x, _padded(self.weight, axis=0).permute(0, 3, 1, 2), padding=1)
        # Slicing in memory order makes the slice's gradient channels-last too.
        out = out.permute(0, 2, 3, 1)[..., :channels].to(torch.promote_types(out.dtype, torch.float32)) + self.bias
        return out.permute(0, 3, 1, 2).contiguous()


def _add(first: Tensor, second: Tensor) -> list[Tensor]:
    return [first + second]


def _fp8_filters(weight: Tensor, backend: str, with_gradient: bool) -> list[Tensor]:
    return fp8_conv.prepare_filters(weight.permute(0, 3, 1, 2), backend, with_gradient)


def _fold(weight: Tensor) -> list[Tensor]:
    """Along each axis, taps (a, b, c) that fall on the same source pixel add up to (c, b + c, a + b, a)."""
    outputs, _, _, inputs = weight.shape
    axis = weight.new_ones(4, 3).tril().triu(-1).flip(1)
    fold = torch.kron(axis, axis).expand(inputs, 16, 9)
    folded = torch.bmm(fold, weight.permute(3, 1, 2, 0).contiguous().view(inputs, 9, outputs))
    return [folded.view(inputs, 4, 4, outputs).permute(0, 3, 1, 2)]


def _padded(weight: Tensor, axis: int) -> Tensor:
    padding = _padding(weight.shape[axis], weight)
    return derived(_pad, [weight], axis, padding)[0] if padding else weight


def _pad(weight: Tensor, axis: int, padding: int) -> list[Tensor]:
    return [F.pad(weight, (0, 0) * (3 - axis) + (0, padding))]


def _padding(channels: int, weight: Tensor) -> int:
    return 0 if weight.is_cpu else -channels % CHANNEL_MULTIPLE
