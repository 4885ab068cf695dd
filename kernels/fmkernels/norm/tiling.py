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
    registers: int = 0  # a thread's limit; 0 leaves it to the compiler


@dataclass(frozen=True)
class _Direction:
    """The tilings of the forward or of the backward kernels."""

    single_pass: dict[int, tuple[tuple[int, int, int, int], ...]]
    """By bytes an element, in order of preference: rows, lanes, warps and registers."""
    two_pass_registers: int = 0

    def two_pass(self, group_width: int, dtype: torch.dtype) -> Tiling:
        lanes = max(128, _power_of_two(_narrowest_slab(group_width)))
        registers = self.two_pass_registers if lanes == 128 else 0
        return Tiling(max(1, 4096 // dtype.itemsize // lanes), lanes, warps=4, span=256, registers=registers)

    def default(self, pixels: int, group_width: int, pool: bool, dtype: torch.dtype) -> Tiling:
        for rows, lanes, warps, registers in () if pool else self.single_pass[dtype.itemsize]:
            if pixels <= rows and _narrowest_slab(group_width) <= lanes:
                return Tiling(rows, lanes, warps, registers=registers)
        return self.two_pass(group_width, dtype)

    def candidates(self, pixels: int, group_width: int, pool: bool, dtype: torch.dtype) -> Iterator[Tiling]:
        default = self.default(pixels, group_width, pool, dtype)
        if default.span:
            yield replace(default, span=1024)
            yield replace(default, rows=2 * default.rows, warps=8, span=512)
            yield replace(default, rows=max(1, default.rows // 2))
        else:
            yield self.two_pass(group_width, dtype)
            yield replace(default, warps=2 * default.warps, registers=0)
        if 2 * _narrowest_slab(group_width) <= default.lanes:
            yield replace(default, lanes=default.lanes // 2, warps=default.warps // 2)


def _narrowest_slab(group_width: int) -> int:
    aligned = math.lcm(group_width, VECTOR)
    return aligned if aligned <= 512 else group_width


# A multiprocessor has registers for 2,048 / (warps × registers) programs. With two or more, one loads while another
# computes. Told its limit, the compiler issues loads together; left alone it saves registers, and waits for each.
_FORWARD = _Direction(
    {
        2: ((64, 128, 4, 168), (256, 32, 4, 168), (256, 64, 4, 0), (1024, 16, 4, 0)),
        4: ((64, 64, 4, 128), (256, 32, 8, 128), (1024, 8, 8, 128)),
    }
)
# The backward pass keeps two tiles in float32. The largest fill half the registers by themselves, so they run alone.
_BACKWARD = _Direction(
    {
        2: ((64, 128, 4, 255), (256, 32, 4, 255), (256, 64, 8, 255), (1024, 16, 8, 255)),
        4: ((64, 64, 4, 255), (256, 16, 4, 255), (256, 32, 8, 255), (1024, 8, 8, 255)),
    },
    two_pass_registers=128,
)
FORWARD = Tunable("group_norm.forward", _FORWARD.default, _FORWARD.candidates)
BACKWARD = Tunable("group_norm.backward", _BACKWARD.default, _BACKWARD.candidates)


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
    if tiling.registers:
        constants["maxnreg"] = tiling.registers
    sizes = (pixels, width, channels, x_channels, group_width, slab, splits)
    return Plan(-(-channels // slab) * splits, splits, sizes, constants)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
