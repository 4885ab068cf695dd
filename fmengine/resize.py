"""The one way that an image gets its size and channels: centre crop, then antialiased bicubic."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def centre_crop(width: int, height: int, sides: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Left, top, width and height of the largest centred box that has the aspect of `sides` (H, W)."""
    box_width = min(width, max(round(height * sides[1] / sides[0]), 1))
    box_height = min(height, max(round(width * sides[0] / sides[1]), 1))
    return (width - box_width) // 2, (height - box_height) // 2, box_width, box_height


def can_convert(channels: int, wanted: int, dtype: np.dtype) -> bool:
    """Grey and RGB pictures turn into each other. The channels of any other data mean what they mean."""
    return channels == wanted or ({channels, wanted} == {1, 3} and dtype in (np.uint8, np.uint16))


def fit(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Writable NHWC images brought to `shape` (C, H, W), in their own dtype. Untouched if they have it."""
    channels, sides = shape[0], shape[1:]
    if images.shape[1:3] != sides:
        left, top, width, height = centre_crop(images.shape[2], images.shape[1], sides)
        images = images[:, top : top + height, left : left + width]
    if images.shape[1:3] != sides and images.dtype == np.uint8:
        # On uint8 this is Pillow's filter in SIMD: several times faster than Pillow's or DALI's on a CPU.
        # Flattening restores the strides by which torch knows channels-last, even for a batch of one.
        images = _bicubic(torch.from_numpy(images.ravel()).view(images.shape), sides).numpy()
    elif images.shape[1:3] != sides:
        corner = images[:, :1, :1].astype(np.float64)  # taken out, so that a constant channel stays exactly so
        images = _rounded(_bicubic(torch.from_numpy(images - corner), sides).numpy() + corner, images.dtype)
    if images.shape[3] != channels:
        images = images.repeat(3, axis=3) if channels == 3 else _luma(images)
    return np.ascontiguousarray(images)


def resize(images: Tensor, size: int | tuple[int, int]) -> Tensor:
    """NHWC images on any device, uncropped. As in Pillow, pixels are rounded after each axis: scores can tell."""
    sides = (size, size) if isinstance(size, int) else tuple(size)
    if images.is_floating_point():
        return _bicubic(images, sides)
    values = images.float()
    for step in ((images.shape[1], sides[1]), sides):
        values = _bicubic(values, step).add_(0.5).floor_().clamp_(0, 255)
    return values.to(torch.uint8).contiguous()


def _bicubic(images: Tensor, sides: tuple[int, ...]) -> Tensor:
    return F.interpolate(images.permute(0, 3, 1, 2), sides, mode="bicubic", antialias=True).permute(0, 2, 3, 1)


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The filter overshoots at edges, which must not wrap around."""
    if dtype.kind == "b":
        return values >= 0.5
    if dtype.kind == "f":
        return np.where(np.isfinite(values), values.clip(np.finfo(dtype).min, np.finfo(dtype).max), values).astype(
            dtype
        )
    return values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def _luma(images: np.ndarray) -> np.ndarray:
    """BT.601, as in JPEG. The weights sum to 2¹⁶, so grey stored as RGB comes back exactly."""
    weights = np.array([[19595], [38470], [7471]], np.uint32)
    return ((images @ weights + 2**15) >> 16).astype(images.dtype)
