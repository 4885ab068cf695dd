"""Launch settings of the attention kernels. A problem is (tokens, head size, dtype)."""

from dataclasses import dataclass

import torch

from fmkernels.tuning import Tunable

SHORT = 64  # up to this many tokens, a head is one tile: a Hopper matrix instruction has 64 rows


@dataclass(frozen=True)
class Tiles:
    """A program owns `rows` tokens and walks over all tokens, `step` at a time."""

    rows: int
    step: int
    warps: int
    stages: int


def _forward_default(tokens: int, head_size: int, dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:  # each operand is held twice, as its high and its low bits
        return Tiles(64, 32, 4, 2) if head_size <= 64 else Tiles(32, 16, 4, 1)
    return Tiles(64, 64, 4, 1) if tokens <= SHORT else Tiles(128, 64, 8, 3)


def _backward_default(tokens: int, head_size: int, dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:
        return Tiles(32 if head_size <= 64 else 16, 16, 4, 1)
    return Tiles(64, 64, 4, 3) if head_size <= 64 else Tiles(128, 32, 8, 3)


def _candidates(tokens: int, head_size: int, dtype: torch.dtype) -> list[Tiles]:
    if tokens <= SHORT:
        return [Tiles(64, 64, 4, 1), Tiles(64, 32, 4, 2)]
    return [
        Tiles(64, 32, 4, 3),
        Tiles(64, 64, 4, 2),
        Tiles(64, 64, 4, 3),
        Tiles(64, 128, 4, 2),
        Tiles(128, 64, 4, 3),
        Tiles(128, 64, 8, 3),
        Tiles(128, 128, 8, 3),
    ]


FORWARD = Tunable("attention.forward", _forward_default, _candidates)
BACKWARD = Tunable("attention.backward", _backward_default, _candidates)
