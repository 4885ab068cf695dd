"""The U-Net of Dhariwal and Nichol (ADM), with scale-shift conditioning and residual resampling."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fmkernels
from fmengine.config import ModelConfig
from fmengine.errors import FmengineError
from fmengine.models.layers import Conv, Head, Kernels, Norm, Projection, Stem, Sum, UpConv, sinusoid

# An encoder block leaves its input for the decoder, and so does a "down" block. A decoder block takes one back.
Role = Literal["encoder", "down", "middle", "decoder", "up"]


class ResBlock(nn.Module):
    """Two rounds of norm, SiLU and convolution beside a shortcut. The second norm is scaled and shifted."""

    def __init__(self, inputs: int, outputs: int, role: Role, groups: int, kernels: Kernels) -> None:
        super().__init__()
        self.outputs, self.role = outputs, role
        first, second = kernels.for_conv(inputs, outputs), kernels.for_conv(outputs, outputs)
        norm = partial(Norm, groups=groups, backend=kernels.backend, activation="silu")
        self.norm1 = norm(inputs, pool=role == "down", keep_input=True, quantise=first.fp8 and role != "up")
        self.conv1 = UpConv(inputs, outputs) if role == "up" else Conv(inputs, outputs, first)
        self.norm2 = norm(outputs, quantise=second.fp8)
        self.conv2 = Conv(outputs, outputs, second, zero=True)
        self.shortcut = Projection(inputs, outputs) if inputs != outputs else None

    def forward(self, h: Sum, scale: Tensor, shift: Tensor, skip: Tensor | None) -> tuple[Sum, Tensor]:
        """The block's output, and its input added up."""
        first = self.norm1(h, skip=skip)
        h = self.conv2(self.norm2(self.conv1(first), scale=scale, shift=shift))
        if self.shortcut is None:
            return Sum(h.x, h.bias, first.shortcut), first.fork
        shortcut = self.shortcut(first.shortcut)
        return Sum(h.x, h.bias + shortcut.bias, shortcut.x), first.fork


class AttentionBlock(nn.Module):
    """Self-attention among pixels, beside a shortcut. Channels-last memory already is a sequence of tokens."""

    def __init__(self, channels: int, head_channels: int, groups: int, kernels: Kernels) -> None:
        super().__init__()
        self.heads, self.backend = channels // head_channels, kernels.backend
        self.norm = Norm(channels, groups, kernels.backend, keep_input=True)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.projection = Projection(channels, channels, zero=True)

    def forward(self, h: Sum) -> Sum:
        normed = self.norm(h)
        pixels = normed.out.permute(0, 2, 3, 1)
        mixed = fmkernels.packed_attention(self.qkv(pixels.flatten(1, 2)), self.heads, backend=self.backend)
        h = self.projection(mixed.view(pixels.shape).permute(0, 3, 1, 2))
        return Sum(h.x, h.bias, normed.shortcut)


def build_blocks(model: ModelConfig, image_size: int, kernels: Kernels) -> Iterator[nn.Module]:
    """Every block, in the order in which it runs."""
    width = model.channels * model.multipliers[0]
    skip_widths = []

    def stage(role: Role, outputs: int, attend: bool = False) -> Iterator[nn.Module]:
        nonlocal width
        if role in ("encoder", "down"):
            skip_widths.append(width)
        inputs = width + skip_widths.pop() if role == "decoder" else width
        yield ResBlock(inputs, outputs, role, model.groups, kernels)
        if attend:
            yield AttentionBlock(outputs, model.head_channels, model.groups, kernels)
        width = outputs

    levels = [(model.channels * factor, image_size >> depth) for depth, factor in enumerate(model.multipliers)]
    for outputs, size in levels:
        if size < image_size:
            yield from stage("down", width)
        for _ in range(model.blocks):
            yield from stage("encoder", outputs, attend=size in model.attention_sizes)
    yield from stage("encoder", width, attend=True)
    yield from stage("middle", width)
    for outputs, size in reversed(levels):
        for _ in range(model.blocks + 1):
            yield from stage("decoder", outputs, attend=size in model.attention_sizes)
        if size < image_size:
            yield from stage("up", width)


class UNet(nn.Module):
    """Called as `network(x, t, cond=None)` with x [N, C, H, W] and t [N].

    `cond` is int64 labels, where None or the label `num_classes` means no label, or the low-resolution images.
    """

    def __init__(self, model: ModelConfig, channels: int, image_size: int, kernels: Kernels) -> None:
        super().__init__()
        self.model, self.channels = model, channels
        features, width = 4 * model.channels, model.channels * model.multipliers[0]
        self.time = nn.Sequential(nn.Linear(model.channels, features), nn.SiLU(), nn.Linear(features, features))
        self.labels = nn.Embedding(model.num_classes + 1, features) if model.num_classes else None
        blocks = nn.ModuleList(build_blocks(model, image_size, kernels))
        # One matmul gives every block's scale and shift.
        self.modulation_widths = [block.outputs for block in blocks if isinstance(block, ResBlock) for _ in range(2)]
        self.modulation = nn.Linear(features, sum(self.modulation_widths))
        self.stem = Stem(2 * channels if model.low_resolution_size else channels, width)
        self.blocks = blocks
        self.norm = Norm(width, model.groups, kernels.backend, activation="silu")
        self.head = Head(width, channels, zero=True)

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        self._check(x, t, cond)
        if cond is not None and self.model.low_resolution_size:
            h = self.stem(x, F.interpolate(cond, x.shape[2:], mode="bilinear"))
        else:
            h = self.stem(x)
        modulations = iter(self.modulation(self._embed(t, cond)).split(self.modulation_widths, dim=1))
        skips: list[Tensor] = []
        for block in self.blocks:
            if isinstance(block, AttentionBlock):
                h = self._run(block, h)
                continue
            skip = skips.pop() if block.role == "decoder" else None
            h, block_input = self._run(block, h, next(modulations), next(modulations), skip)
            if block.role in ("encoder", "down"):
                skips.append(block_input)
        return self.head(self.norm(h).out)

    def _embed(self, t: Tensor, cond: Tensor | None) -> Tensor:
        waves = sinusoid(t * self.model.time_scale, self.model.channels)
        embedding = self.time(waves.to(next(self.parameters()).dtype))
        if self.labels is not None:
            no_label = self.labels.num_embeddings - 1
            embedding = embedding + self.labels(
                torch.full_like(t, no_label, dtype=torch.int64) if cond is None else cond
            )
        return F.silu(embedding)

    def _run(self, block: nn.Module, h: Sum, *rest: Tensor | None) -> Any:
        if not (self.model.activation_checkpointing and torch.is_grad_enabled()):
            return block(h, *rest)
        # Flattened, since checkpoint saves, and shows to saved-tensor hooks, only top-level tensors.
        return checkpoint(
            lambda *flat: block(Sum(*flat[:3]), *flat[3:]), *h, *rest, use_reentrant=False, preserve_rng_state=False
        )

    def _check(self, x: Tensor, t: Tensor, cond: Tensor | None) -> None:
        """Shapes only: reading a value would stall the device."""
        stride = 2 ** (len(self.model.multipliers) - 1)
        if x.dim() != 4 or x.shape[1] != self.channels or x.shape[2] % stride or x.shape[3] % stride:
            raise FmengineError(
                f"x must be [N, {self.channels}, H, W] with H and W multiples of {stride}, not {list(x.shape)}."
            )
        if t.shape != x.shape[:1]:
            raise FmengineError(f"t must hold one time a sample, shape [{len(x)}], not {list(t.shape)}.")
        if self.model.low_resolution_size:
            if cond is None or cond.dim() != 4 or cond.shape[:2] != x.shape[:2] or not cond.is_floating_point():
                raise FmengineError(
                    f"This model enlarges images: cond must be floats, [{len(x)}, {self.channels}, h, w]."
                )
        elif cond is not None and not self.model.num_classes:
            raise FmengineError("This model is unconditional; call it without cond.")
        elif cond is not None and (cond.shape != t.shape or cond.dtype != torch.int64):
            raise FmengineError(f"cond must hold one int64 label a sample, shape [{len(x)}].")
