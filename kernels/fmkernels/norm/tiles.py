"""Device-side helpers of the norm kernels: where a program works, its loads and stores, and sums over groups."""

# Triton compiles annotations into a kernel's signature, so only constants carry them.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

from typing import NamedTuple

import triton
import triton.language as tl

from fmkernels.norm import tiling

MAX_SPLITS = tl.constexpr(tiling.MAX_SPLITS)


class Place(NamedTuple):
    """One program's share of the tensor."""

    sample: tl.tensor  # int64, since a batch can pass 2³¹ elements
    split: tl.tensor
    channel: tl.tensor  # [LANES]
    live: tl.tensor  # [LANES]: the lanes that hold a channel of the slab
    group: tl.tensor  # [GROUPS]
    live_group: tl.tensor  # [GROUPS]
    member: tl.tensor  # [GROUPS, LANES]: which group each lane belongs to


@triton.jit
def aligned(size, ALIGN: tl.constexpr):
    """`size`, which ALIGN divides, in a form that shows the compiler so. That is what allows 128-bit accesses."""
    return size // ALIGN * ALIGN


@triton.jit
def locate(program, channels, group_width, slab, splits, LANES: tl.constexpr, GROUPS: tl.constexpr):
    """Slabs vary fastest, so programs that run together read whole rows of memory between them."""
    slabs = tl.cdiv(channels, slab)
    first = program % slabs * slab
    lane, index = tl.arange(0, LANES), tl.arange(0, GROUPS)
    live = (lane < slab) & (first + lane < channels)
    start = index * group_width
    live_group = (start < slab) & (first + start < channels)
    member = (start[:, None] <= lane[None, :]) & (lane[None, :] < start[:, None] + group_width) & live[None, :]
    sample, split = program // slabs // splits, program // slabs % splits
    return Place(sample.to(tl.int64), split, first + lane, live, first // group_width + index, live_group, member)


@triton.jit
def last_program_first():
    """A second pass starts where the first one ended, on the data that is still in L2."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def split_range(split, splits, pixels):
    """The pixels [start, stop) of a split, which may be none."""
    span = tl.cdiv(pixels, splits)
    return tl.minimum(split * span, pixels), tl.minimum(split * span + span, pixels)


@triton.jit
def halved(rows, width):
    """Where `rows` lie in an image of half the height and width."""
    return rows // width // 2 * (width // 2) + rows % width // 2


@triton.jit
def sigmoid(z):
    """In 5 instructions. tl.sigmoid takes 10, enough to make these kernels wait on arithmetic and not on memory."""
    root = tl.rsqrt(1.0 + tl.exp2(z * -1.4426950408889634))
    return root * root


@triton.jit
def load_tile(ptr, sample, rows, pixels, channel, channels, mask):
    """[rows, channel] of one sample of a [N, pixels, channels] tensor, in float32, with zeros where masked."""
    ptr += sample * pixels * channels
    return tl.load(ptr + (rows[:, None] * channels + channel[None, :]), mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_tile(ptr, sample, rows, pixels, channel, channels, mask, tile):
    ptr += sample * pixels * channels
    tl.store(ptr + (rows[:, None] * channels + channel[None, :]), tile, mask=mask)


@triton.jit
def load_vector(ptr, offsets, mask, absent: tl.constexpr):
    """An optional per-channel input in float32."""
    if ptr is None:
        vector = tl.full(offsets.shape, absent, tl.float32)
    else:
        vector = tl.load(ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    return vector


@triton.jit
def to_groups(by_channel, place):
    """[LANES] to [GROUPS], by summing."""
    return tl.sum(tl.where(place.member, by_channel[None, :], 0.0), 1)


@triton.jit
def to_channels(by_group, place):
    """[GROUPS] to [LANES], by repeating; zero in the spare lanes."""
    return tl.sum(tl.where(place.member, by_group[:, None], 0.0), 0)


@triton.jit
def store_partials(partials_ptr, place, splits, groups, first, second):
    """This split's two numbers for each group, into [N, splits, 2, groups]."""
    pointers = partials_ptr + (place.sample * splits + place.split) * 2 * groups + place.group
    tl.store(pointers, first, mask=place.live_group)
    tl.store(pointers + groups, second, mask=place.live_group)


@triton.jit
def load_partials(partials_ptr, place, splits, groups):
    """Every split's two numbers, as [MAX_SPLITS, GROUPS] tiles padded with zeros."""
    split = tl.arange(0, MAX_SPLITS)[:, None]
    pointers = partials_ptr + place.sample * splits * 2 * groups + (split * 2 * groups + place.group[None, :])
    mask = (split < splits) & place.live_group[None, :]
    return tl.load(pointers, mask=mask, other=0.0), tl.load(pointers + groups, mask=mask, other=0.0)
