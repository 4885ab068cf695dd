"""Between stored pixels (uint8, NHWC) and the flow's space (float32 in [−1, 1), NCHW-shaped)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fmengine import rng


def dequantise(images: Tensor, keys: Tensor | None = None) -> Tensor:
    """y = (x + u)/128 − 1, with u uniform from `keys`, or 1/2 without them."""
    offset = 0.5 if keys is None else rng.uniform(keys, images.shape[1:])
    return ((images.float() + offset) / 128 - 1).permute(0, 3, 1, 2)


def quantise(x: Tensor) -> Tensor:
    """The pixel whose bin holds each value."""
    return ((x + 1) * 128).floor().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def bits_per_dim(log_prob: Tensor, dimensions: int, quantised: bool = True) -> Tensor:
    """From log p(y) in nats. A pixel's bin is 1/128 wide, which adds 7 bits."""
    return -log_prob / (dimensions * math.log(2)) + (7 if quantised else 0)


def resize(images: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Pillow's antialiased bicubic on any device. Like Pillow it rounds 8-bit pixels after each axis."""
    height, width = (size, size) if isinstance(size, int) else size
    planes = images.permute(0, 3, 1, 2)
    if images.dtype != torch.uint8:
        return F.interpolate(planes, (height, width), mode="bicubic", antialias=True).permute(0, 2, 3, 1)
    planes = planes.float()
    for shape in ((planes.shape[2], width), (height, width)):
        planes = F.interpolate(planes, shape, mode="bicubic", antialias=True).add_(0.5).floor_().clamp_(0, 255)
    return planes.to(torch.uint8).permute(0, 2, 3, 1).contiguous()
