"""The one way that an image gets its size and channels: centre crop, then antialiased bicubic."""

import numpy as np
import torch
import torch.nn.functional as F

FILTER = "centre crop to a square, then antialiased bicubic (Keys, a = -0.5)"


def centre_square(width: int, height: int) -> tuple[int, int, int]:
    """Left, top and side."""
    side = min(width, height)
    return (width - side) // 2, (height - side) // 2, side


def fit(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Writable uint8 NHWC images, grey or RGB, brought to `shape` (C, H, W). Untouched if they have it."""
    channels, *size = shape
    if list(images.shape[1:3]) != size:
        left, top, side = centre_square(images.shape[2], images.shape[1])
        images = images[:, top : top + side, left : left + side]
    if list(images.shape[1:3]) != size:
        # On uint8 this is Pillow's filter in SIMD: several times faster than Pillow's or DALI's on a CPU.
        # Flattening restores the strides by which torch knows channels-last, even for a batch of one.
        planes = torch.from_numpy(images.ravel()).view(images.shape).permute(0, 3, 1, 2)
        images = F.interpolate(planes, size, mode="bicubic", antialias=True).permute(0, 2, 3, 1).numpy()
    if images.shape[3] != channels:
        images = images.repeat(3, axis=3) if channels == 3 else _luma(images)
    return np.ascontiguousarray(images)


def _luma(images: np.ndarray) -> np.ndarray:
    """BT.601, as in JPEG. The weights sum to 2¹⁶, so grey stored as RGB comes back exactly."""
    weights = np.array([[19595], [38470], [7471]], np.uint32)
    return ((images @ weights + 2**15) >> 16).astype(np.uint8)
