"""How the norm kernels divide a [N, pixels, channels] tensor among programs.

A program takes one sample's *slab*, a run of whole groups, which it holds in LANES columns with the spare ones masked:
so a group can have any width. If the slab's pixels fit in ROWS, one kernel does all the work from registers. Otherwise
the pixels are cut into *splits*: a first kernel sums each split, and a second combines the sums and applies them.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fmkernels.tuning import Tunable

MAX_SPLITS = 64
VECTOR = 8  # 16-bit elements in a 128-bit access


@dataclass(frozen=True)
class Tiling:
    rows: int
    lanes: int
    warps: int
    span: int = 0  # pixels in a split, unless that makes more than MAX_SPLITS; 0 for a single pass


# 64 elements a thread: the most that fit in registers in the backward pass, which keeps two tiles. Fewer would leave
# the sums across threads, a fixed cost, larger than the work itself.
_SINGLE_PASS = (Tiling(64, 128, 4), Tiling(256, 64, 8), Tiling(1024, 16, 8))


def _narrowest_slab(group_width: int) -> int:
    aligned = math.lcm(group_width, VECTOR)
    return aligned if aligned <= 512 else group_width


def _two_pass(group_width: int, dtype: torch.dtype) -> Tiling:
    lanes = max(128, _power_of_two(_narrowest_slab(group_width)))
    return Tiling(rows=max(1, 4096 // dtype.itemsize // lanes), lanes=lanes, warps=4, span=256)


def _default(pixels: int, group_width: int, pool: bool, dtype: torch.dtype) -> Tiling:
    for tiling in () if pool else _SINGLE_PASS:
        lanes = tiling.lanes * 2 // dtype.itemsize
        if pixels <= tiling.rows and _narrowest_slab(group_width) <= lanes:
            return replace(tiling, lanes=lanes)
    return _two_pass(group_width, dtype)


def _candidates(pixels: int, group_width: int, pool: bool, dtype: torch.dtype) -> Iterator[Tiling]:
    default, two_pass = _default(pixels, group_width, pool, dtype), _two_pass(group_width, dtype)
    if default.span:
        yield replace(default, span=1024)
        yield replace(default, rows=2 * default.rows, warps=8, span=512)
        yield replace(default, rows=max(1, default.rows // 2))
    else:
        yield two_pass
        yield replace(default, warps=2 * default.warps)
    if 2 * _narrowest_slab(group_width) <= default.lanes:
        yield replace(default, lanes=default.lanes // 2, warps=default.warps // 2)


FORWARD = Tunable("group_norm.forward", _default, _candidates)
BACKWARD = Tunable("group_norm.backward", _default, _candidates)


class Plan(NamedTuple):
    programs: int  # for each sample
    splits: int
    sizes: tuple[int, ...]  # the kernels' run-time arguments, named by SIZES
    constants: dict[str, int]


# Run-time values that the compiler must not specialise on. A few binaries then serve every layer of every network.
SIZES = ["pixels", "width", "channels", "x_channels", "group_width", "slab", "splits"]


@functools.cache
def plan(tiling: Tiling, height: int, width: int, channels: int, x_channels: int, groups: int) -> Plan:
    """The first `x_channels` of the channels come from x, the rest from the skip connection."""
    pixels, group_width = height * width, channels // groups
    # Best is a slab of whole 32-byte sectors, then one of whole vectors.
    steps = (math.lcm(group_width, unit) for unit in (2 * VECTOR, VECTOR, 1))
    step = next(step for step in steps if step <= tiling.lanes)
    slab = min(channels, tiling.lanes // step * step)
    splits = min(MAX_SPLITS, -(-pixels // tiling.span)) if tiling.span else 1
    constants = {
        "ROWS": tiling.rows,
        "LANES": tiling.lanes,
        "GROUPS": max(16, _power_of_two(slab // group_width)),
        "ALIGN": 1 if (channels | x_channels | slab) % VECTOR else VECTOR,
        "num_warps": tiling.warps,
    }
    if (tiling.rows, tiling.lanes, tiling.warps) == (256, 32, 8):
        constants["maxnreg"] = 255  # left alone, Triton 3.6's ptxas spills in float32 with registers to spare
    sizes = (pixels, width, channels, x_channels, group_width, slab, splits)
    return Plan(-(-channels // slab) * splits, splits, sizes, constants)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
