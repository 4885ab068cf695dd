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


def bits_per_dim(log_prob: Tensor, dimensions: int) -> Tensor:
    """From log p(y) in nats. A pixel's bin is 1/128 wide, which adds 7 bits."""
    return -log_prob / (dimensions * math.log(2)) + 7


def shrink(images: Tensor, size: int) -> Tensor:
    """The low-resolution images, rounded to 8 bits like the files that a trained model will be given."""
    planes = images.permute(0, 3, 1, 2).float()
    small = F.interpolate(planes, size=(size, size), mode="bicubic", antialias=True)
    return small.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
