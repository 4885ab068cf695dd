"""The U-Net's leaves. Images are NCHW-shaped and channels-last in memory.

No layer adds its own bias or residual, since that would cost a pass over memory. It hands them on in a `Sum`, and the
norm that follows adds them as it reads its input.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fmkernels
from fmkernels import Normed, fp8_conv

# Tensor cores read channels 16 bytes at a time. Given 3 of them, cuDNN would copy the tensor to pad it.
CHANNEL_MULTIPLE = 8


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
    bias: Tensor
    residual: Tensor | None = None


def sinusoid(t: Tensor, features: int) -> Tensor:
    """[N] to [N, features]: cosines, then sines, of t times frequencies from 1 down to 1e-4."""
    half = features // 2
    steps = torch.arange(half, dtype=torch.promote_types(t.dtype, torch.float32), device=t.device)
    angles = t[:, None] * torch.exp(-math.log(10_000) * steps / half)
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
            h.x, self.groups, self.weight, self.bias,
            x_bias=h.bias, residual=h.residual, skip=skip, scale=scale, shift=shift, **self.options,
        )  # fmt: skip


class Convolution(nn.Module):
    """Weights stored [outputs, *window, inputs]: channels-last for cuDNN, yet contiguous, as DeepSpeed needs."""

    window: tuple[int, ...] = (3, 3)

    def __init__(self, inputs: int, outputs: int, zero: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, *self.window, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        if not zero:
            bound = (inputs * math.prod(self.window)) ** -0.5  # PyTorch's default, which ADM uses
            nn.init.uniform_(self.weight, -bound, bound)
            nn.init.uniform_(self.bias, -bound, bound)

    def with_bias(self, x: Tensor) -> Sum:
        # ZeRO 3, which marks its parameters with ds_id, frees one as soon as its module returns.
        return Sum(x, self.bias.clone() if hasattr(self.bias, "ds_id") else self.bias)


class Projection(Convolution):
    """A 1×1 convolution, run as a matmul."""

    window = ()

    def forward(self, x: Tensor) -> Sum:
        return self.with_bias(F.linear(x.permute(0, 2, 3, 1), self.weight).permute(0, 3, 1, 2))


class Conv(Convolution):
    """A 3×3 convolution of a norm's output."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels, zero: bool = False) -> None:
        super().__init__(inputs, outputs, zero)
        self.kernels = kernels

    def forward(self, normed: Normed) -> Sum:
        weight = self.weight.permute(0, 3, 1, 2)
        if self.kernels.fp8:
            return self.with_bias(fmkernels.fp8_conv3x3(normed.out, weight, normed.quantised, self.kernels.backend))
        return self.with_bias(F.conv2d(normed.out, weight, padding=1))


class UpConv(Convolution):
    """Nearest 2× enlargement then a 3×3 convolution, run as one transposed 4×4 convolution at 4/9 of the FLOPs.

    Along each axis, taps (a, b, c) that fall on the same source pixel add up to (c, b + c, a + b, a).
    """

    def forward(self, normed: Normed) -> Sum:
        outputs, _, _, inputs = self.weight.shape
        axis = self.weight.new_ones(4, 3).tril().triu(-1).flip(1)
        fold = torch.kron(axis, axis).expand(inputs, 16, 9)
        weight = torch.bmm(fold, self.weight.permute(3, 1, 2, 0).contiguous().view(inputs, 9, outputs))
        weight = weight.view(inputs, 4, 4, outputs).permute(0, 3, 1, 2)
        return self.with_bias(F.conv_transpose2d(normed.out, weight, stride=2, padding=1))


class Stem(Convolution):
    """The first convolution, of float images in any layout and with any channels, taken side by side."""

    def forward(self, *images: Tensor) -> Sum:
        weight = F.pad(self.weight, (0, _padding(self.weight.shape[3], self.weight)))
        batch, _, height, width = images[0].shape
        packed = weight.new_zeros(batch, height, width, weight.shape[3])
        start = 0
        for image in images:
            packed[..., start : start + image.shape[1]] = image.permute(0, 2, 3, 1)
            start += image.shape[1]
        return self.with_bias(F.conv2d(packed.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), padding=1))


class Head(Convolution):
    """The last convolution. It gives a contiguous image in at least float32."""

    def forward(self, x: Tensor) -> Tensor:
        channels = self.weight.shape[0]
        weight = F.pad(self.weight, (0, 0, 0, 0, 0, 0, 0, _padding(channels, self.weight)))
        out = F.conv2d(x, weight.permute(0, 3, 1, 2), padding=1)
        # Slicing in memory order makes the slice's gradient channels-last too.
        out = out.permute(0, 2, 3, 1)[..., :channels].to(torch.promote_types(out.dtype, torch.float32)) + self.bias
        return out.permute(0, 3, 1, 2).contiguous()


def _padding(channels: int, weight: Tensor) -> int:
    return 0 if weight.is_cpu else -channels % CHANNEL_MULTIPLE
