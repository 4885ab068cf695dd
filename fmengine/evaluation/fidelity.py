"""How close each image is to its own original: the super-resolution scores. Images are uint8 NHWC."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fmengine.errors import FmengineError

_WINDOW, _WINDOW_STD = 11, 1.5


def psnr(images: Tensor, originals: Tensor) -> Tensor:
    """Decibels over all channels, for each image."""
    return 10 * torch.log10(255**2 / (images.double() - originals.double()).square().mean((1, 2, 3)))


def ssim(images: Tensor, originals: Tensor) -> Tensor:
    """Wang et al.'s index with their Gaussian window, averaged over channels, for each image."""
    if min(images.shape[1:3]) < _WINDOW:
        raise FmengineError(f"SSIM needs images of at least {_WINDOW} px.")
    a, b = (pixels.permute(0, 3, 1, 2).double() / 255 for pixels in (images, originals))
    mean_a, mean_b = _blur(a), _blur(b)
    product, squares = mean_a * mean_b, mean_a.square() + mean_b.square()
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (_blur(a * b) - product) + 0.03**2) / (_blur(a * a + b * b) - squares + 0.03**2)
    return (brightness * structure).mean((1, 2, 3))


def _blur(x: Tensor) -> Tensor:
    offsets = torch.arange(_WINDOW, dtype=x.dtype, device=x.device) - _WINDOW // 2
    taps = (-offsets.square() / (2 * _WINDOW_STD**2)).softmax(0).expand(x.shape[1], 1, 1, _WINDOW)
    return F.conv2d(F.conv2d(x, taps, groups=x.shape[1]), taps.mT, groups=x.shape[1])
