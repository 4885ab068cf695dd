"""The U-Net of Dhariwal and Nichol (ADM), with scale-shift conditioning and residual resampling.

Its options give the older U-Net of Ho et al. (DDPM) and the mixtures of the two that other libraries train.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fmkernels
from fmengine.config import ModelConfig
from fmengine.errors import FmengineError
from fmengine.flow import Condition
from fmengine.models.layers import Conv, DownConv, Head, Kernels, Norm, Projection, Stem, Sum, UpConv, sinusoid
from fmkernels.attention import LARGEST_HEAD
from fmkernels.runtime import transformed

# An encoder block leaves its input for the decoder, and so does a "down" block. A decoder block takes one back.
Role = Literal["encoder", "down", "middle", "decoder", "up"]


class ResBlock(nn.Module):
    """Two rounds of norm, SiLU and convolution beside a shortcut. The second norm is scaled and shifted.

    With no scale, the shift is added before that norm instead.
    """

    def __init__(self, inputs: int, outputs: int, role: Role, model: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.outputs, self.role, self.dropout = outputs, role, model.dropout
        first, second = kernels.for_conv(inputs, outputs), kernels.for_conv(outputs, outputs)
        norm = partial(Norm, groups=model.groups, backend=kernels.backend, eps=model.norm_eps, activation="silu")
        self.norm1 = norm(inputs, pool=role == "down", keep_input=True, quantise=first.fp8 and role != "up")
        self.conv1 = UpConv(inputs, outputs, kernels) if role == "up" else Conv(inputs, outputs, first)
        self.norm2 = norm(outputs, quantise=second.fp8 and not self.dropout)
        self.conv2 = Conv(outputs, outputs, second, zero=True)
        self.shortcut = Projection(inputs, outputs, kernels) if inputs != outputs else None

    def forward(self, h: Sum, scale: Tensor | None, shift: Tensor, skip: Tensor | None) -> tuple[Sum, Tensor]:
        """The block's output, and its input added up."""
        first = self.norm1(h, skip=skip)
        h = self.conv1(first)
        if scale is None:
            second = self.norm2(Sum(h.x + shift[:, :, None, None], h.bias))
        else:
            second = self.norm2(h, scale=scale, shift=shift)
        if self.dropout and self.training:
            second = second._replace(out=F.dropout(second.out, self.dropout))
        if self.shortcut is None:
            return self.conv2(second, first.shortcut), first.fork
        shortcut = self.shortcut(first.shortcut)
        return self.conv2(second, shortcut.x, shortcut.bias), first.fork


class Resampler(nn.Module):
    """In place of a residual block that resamples: one convolution, or none."""

    def __init__(self, channels: int, role: Role, resampling: str, kernels: Kernels) -> None:
        super().__init__()
        self.role, self.conv = role, None
        if resampling != "pool":
            shifted = resampling == "shifted-conv"
            self.conv = UpConv(channels, channels, kernels) if role == "up" else DownConv(channels, kernels, shifted)

    def forward(self, h: Sum) -> tuple[Sum, Tensor]:
        x = h.total()
        if self.conv is not None:
            return self.conv(fmkernels.Normed(x)), x
        return Sum(F.interpolate(x, scale_factor=2) if self.role == "up" else F.avg_pool2d(x, 2), None), x


class AttentionBlock(nn.Module):
    """Self-attention among pixels, beside a shortcut. Channels-last memory already is a sequence of tokens."""

    def __init__(self, channels: int, model: ModelConfig, kernels: Kernels, normed: bool = True) -> None:
        super().__init__()
        self.heads = model.heads_at(channels)
        self.backend = kernels.backend if channels // self.heads <= LARGEST_HEAD else "reference"
        options = {"eps": model.norm_eps, "keep_input": True}
        self.norm = Norm(channels, model.groups, kernels.backend, **options) if normed else None
        self.qkv = nn.Linear(channels, 3 * channels)
        self.projection = Projection(channels, channels, kernels, zero=True)

    def forward(self, h: Sum) -> Sum:
        normed = fmkernels.Normed(*[h.total()] * 2) if self.norm is None else self.norm(h)
        pixels = normed.out.permute(0, 2, 3, 1)
        mixed = fmkernels.packed_attention(self.qkv(pixels.flatten(1, 2)), self.heads, backend=self.backend)
        h = self.projection(mixed.view(pixels.shape).permute(0, 3, 1, 2))
        return Sum(h.x, h.bias, normed.shortcut)


def build_blocks(model: ModelConfig, sides: tuple[int, int], kernels: Kernels) -> Iterator[nn.Module]:
    """Every block, in the order in which it runs."""
    width = model.channels * model.multipliers[0]
    skip_widths = []

    def stage(role: Role, outputs: int, attend: bool = False) -> Iterator[nn.Module]:
        nonlocal width
        if role in ("encoder", "down"):
            skip_widths.append(width)
        inputs = width + skip_widths.pop() if role == "decoder" else width
        if role in ("down", "up") and model.resampling != "residual":
            yield Resampler(width, role, model.resampling, kernels)
        else:
            yield ResBlock(inputs, outputs, role, model, kernels)
        if attend:
            yield AttentionBlock(outputs, model, kernels)
        width = outputs

    sizes = model.level_sides(sides)
    levels = [(model.channels * factor, size) for factor, size in zip(model.multipliers, sizes, strict=True)]
    for outputs, size in levels:
        if size < sizes[0]:
            yield from stage("down", width)
        for _ in range(model.blocks):
            yield from stage("encoder", outputs, attend=size in model.attention_sizes)
    yield from stage("encoder", width)
    if model.middle_attention != "none":
        yield AttentionBlock(width, model, kernels, normed=model.middle_attention == "normed")
    yield from stage("middle", width)
    for outputs, size in reversed(levels):
        for _ in range(model.blocks + 1):
            yield from stage("decoder", outputs, attend=size in model.attention_sizes)
        if size < sizes[0]:
            yield from stage("up", width)


class UNet(nn.Module):
    """Called as `network(x, t, cond=None)` with x [N, C, H, W] and t [N].

    `cond` is as its `Condition` says; for classes, None means no label. An image that does not halve often enough
    is padded with zeros.
    """

    bias_beside_labels = "time.2.bias"

    def __init__(self, model: ModelConfig, shape: tuple[int, ...], condition: Condition, kernels: Kernels) -> None:
        super().__init__()
        channels, sides = shape[0], (shape[1], shape[2])
        self.model, self.channels, self.condition = model, channels, condition
        self.waves, features = model.time_widths or (model.channels, 4 * model.channels)
        width, parts = model.channels * model.multipliers[0], 1 if model.modulation == "add" else 2
        self.time = nn.Sequential(nn.Linear(self.waves, features), nn.SiLU(), nn.Linear(features, features))
        self.labels = condition.embedding(features)
        blocks = nn.ModuleList(build_blocks(model, sides, kernels))
        for block, following in pairwise(blocks):
            if isinstance(block, ResBlock) and isinstance(following, ResBlock):
                block.conv2.may_add = following.role != "decoder"
        # One matmul gives every block's scale and shift.
        self.modulation_widths = [each.outputs for each in blocks if isinstance(each, ResBlock) for _ in range(parts)]
        self.modulation = nn.Linear(features, sum(self.modulation_widths))
        self.stem = Stem(channels + condition.image_channels, width, kernels)
        self.blocks = blocks
        self.norm = Norm(width, model.groups, kernels.backend, eps=model.norm_eps, activation="silu")
        self.head = Head(width, channels, kernels, zero=True)

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        self._check(x, t, cond)
        images, (height, width) = [x], x.shape[2:]
        if cond is not None and self.condition.image_channels:
            images.append(cond if cond.shape[2:] == x.shape[2:] else F.interpolate(cond, x.shape[2:], mode="bilinear"))
        stride = 2 ** (len(self.model.multipliers) - 1)
        padding = (0, -width % stride, 0, -height % stride)
        h = self.stem(*(F.pad(image, padding) for image in images) if any(padding) else images)
        modulations = iter(self.modulation(self._embed(t, cond)).split(self.modulation_widths, dim=1))
        skips: list[Tensor] = []
        for block in self.blocks:
            if isinstance(block, AttentionBlock):
                h = self._run(block, h)
                continue
            if isinstance(block, Resampler):
                h, block_input = self._run(block, h)
            else:
                scale = None if self.model.modulation == "add" else next(modulations)
                skip = skips.pop() if block.role == "decoder" else None
                h, block_input = self._run(block, h, scale, next(modulations), skip)
            if block.role in ("encoder", "down"):
                skips.append(block_input)
        out = self.head(self.norm(h).out)
        return out[..., :height, :width].contiguous() if any(padding) else out

    def _embed(self, t: Tensor, cond: Tensor | None) -> Tensor:
        waves = sinusoid(t * self.model.time_scale, self.waves, self.model.frequency_shift)
        embedding = self.time(waves.to(next(self.parameters()).dtype))
        if self.labels is not None:
            embedding = embedding + self.labels(self.condition.embedded(cond, t, embedding.dtype))
        return F.silu(embedding)

    def _run(self, block: nn.Module, h: Sum, *rest: Tensor | None) -> Any:
        if not (self.model.activation_checkpointing and torch.is_grad_enabled()) or transformed():
            return block(h, *rest)
        # Flattened, since checkpoint saves, and shows to saved-tensor hooks, only top-level tensors.
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": self.model.dropout > 0}
        fields = len(h)
        return checkpoint(lambda *flat: block(Sum(*flat[:fields]), *flat[fields:]), *h, *rest, **options)

    def _check(self, x: Tensor, t: Tensor, cond: Tensor | None) -> None:
        """Shapes only: reading a value would stall the device."""
        if x.dim() != 4 or x.shape[1] != self.channels:
            raise FmengineError(f"x must be [N, {self.channels}, H, W], not {list(x.shape)}.")
        if t.shape != x.shape[:1]:
            raise FmengineError(f"t must hold one time a sample, shape [{len(x)}], not {list(t.shape)}.")
        self.condition.check(x, cond)
