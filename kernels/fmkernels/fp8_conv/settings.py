"""Launch settings of the FP8 convolution. A problem is (input channels, output channels)."""

import math
from dataclasses import dataclass

import torch

from fmkernels.tuning import Tunable


@dataclass(frozen=True)
class Tiles:
    """A program owns `pixels` by `outputs` results and sums over `step` input channels of one tap at a time."""

    pixels: int
    outputs: int
    step: int
    warps: int
    stages: int


def _step(inputs: int) -> int:
    return math.gcd(inputs, 128)


def _fits(shared_bytes: int) -> bool:
    if not torch.cuda.is_available():
        return True
    return torch.cuda.get_device_properties().shared_memory_per_block_optin >= shared_bytes  # type: ignore[attr-defined]


def _default(inputs: int, outputs: int) -> Tiles:
    if outputs % 256 == 0 and _step(inputs) == 128 and _fits(4 * 128 * (128 + 256)):
        return Tiles(128, 256, 128, 8, 4)
    return Tiles(128, 128, _step(inputs), 8, 3)  # small enough for two programs to share a multiprocessor


def _candidates(inputs: int, outputs: int) -> list[Tiles]:
    step = _step(inputs)
    return [
        Tiles(128, 128, step, 4, 3),
        Tiles(128, 128, step, 8, 3),
        Tiles(128, 256, step, 8, 3),
        Tiles(128, 256, step, 8, 4),
        Tiles(256, 64, step, 8, 4),
        Tiles(256, 128, step, 8, 4),
    ]


CONVOLVE = Tunable("fp8_conv", _default, _candidates)
