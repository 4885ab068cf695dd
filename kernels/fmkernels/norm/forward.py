"""The norm's forward kernels.

With `total_ptr`, the input x + x_bias + residual, then skip's channels, is written there as it is first read. Without
it the input is x + x_bias, which is never formed: the bias only moves each channel's centre.

All images are [N, pixels, channels]. `table_ptr` is [N, 4, channels] float32 and gets all that the backward pass needs
besides the input: centre, multiplier, offset and rstd, where out = act((input − centre)·multiplier + offset). An absent
residual has `residual_pixels` 0, and an absent skip has `x_channels` equal to `channels`; their pointers are then never
followed.
"""

# Triton compiles annotations into a kernel's signature, so only constants carry them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from fmkernels.fp8_conv.rounding import to_e4m3
from fmkernels.norm.tiles import (
    MAX_SPLITS,
    aligned,
    halved,
    last_program_first,
    load_partials,
    load_tile,
    load_vector,
    locate,
    sigmoid,
    split_range,
    store_partials,
    store_tile,
    to_channels,
    to_groups,
)
from fmkernels.norm.tiling import SIZES

# DeepSpeed packs parameters into one buffer, so their alignment varies.
_UNSPECIALISED = [*SIZES, "x_bias_ptr"]
_AFFINE = ["weight_ptr", "bias_ptr", "scale_ptr", "shift_ptr", "scale_stride", "shift_stride"]


@triton.jit
def _load_joined(x_ptr, skip_ptr, sizes, place, rows, mask, ALIGN: tl.constexpr):
    """x's channels, then the skip's. Each lane picks its address: picking between two loaded tiles makes loads wait."""
    pixels, _, channels, x_channels, _ = sizes
    in_x, skip_channels = (place.channel < x_channels)[None, :], channels - x_channels
    x_ptr += place.sample * pixels * x_channels
    skip_ptr += place.sample * pixels * skip_channels - x_channels
    offsets = rows[:, None] * tl.where(in_x, x_channels, skip_channels) + place.channel[None, :]
    pointers = tl.where(in_x, x_ptr, skip_ptr) + offsets
    if ALIGN > 1:  # the compiler loses track of alignment at a choice
        pointers = tl.max_contiguous(tl.multiple_of(pointers, (1, 16)), (1, ALIGN))
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _read_input(sources, x_bias, sizes, place, rows, mask, ALIGN: tl.constexpr):
    """The tile that will be normalised, with zeros where masked: x alone, or the total as it will be stored."""
    x_ptr, residual_ptr, skip_ptr = sources
    pixels, width, _, x_channels, residual_pixels = sizes
    if residual_ptr is None:
        tile = load_tile(x_ptr, place.sample, rows, pixels, place.channel, x_channels, mask)
    else:
        in_residual = mask & (place.channel < x_channels)[None, :] & (residual_pixels > 0)
        source = tl.where(residual_pixels == pixels, rows, halved(rows, width))  # with an `if`, large tiles spill
        tile = _load_joined(x_ptr, skip_ptr, sizes, place, rows, mask, ALIGN)
        residual = load_tile(
            residual_ptr, place.sample, source, residual_pixels, place.channel, x_channels, in_residual
        )
        tile = tl.where(mask, tile + x_bias[None, :] + residual, 0.0)
        # Later passes see the rounded total, so its statistics are the ones to take.
        tile = tile.to(x_ptr.dtype.element_ty).to(tl.float32)
    return tile


@triton.jit
def _coefficients(affine, table_ptr, place, channels, centre, rstd):
    """Fill in this slab's part of the table. Gives each channel's multiplier and offset."""
    weight_ptr, bias_ptr, scale_ptr, shift_ptr, scale_stride, shift_stride = affine
    scale = 1.0 + load_vector(scale_ptr, place.sample * scale_stride + place.channel, place.live, 0.0)
    shift = load_vector(shift_ptr, place.sample * shift_stride + place.channel, place.live, 0.0)
    multiplier = load_vector(weight_ptr, place.channel, place.live, 1.0) * scale * rstd
    offset = load_vector(bias_ptr, place.channel, place.live, 0.0) * scale + shift
    pointers, mask = table_ptr + place.sample * 4 * channels + place.channel, place.live & (place.split == 0)
    tl.store(pointers, centre, mask=mask)
    tl.store(pointers + channels, multiplier, mask=mask)
    tl.store(pointers + 2 * channels, offset, mask=mask)
    tl.store(pointers + 3 * channels, rstd, mask=mask)
    return multiplier, offset


@triton.jit
def _activate(centred, multiplier, offset, silu):
    out = centred * multiplier[None, :] + offset[None, :]
    if silu:
        out *= sigmoid(out)
    return out


@triton.jit
def _write_output(out_ptr, place, rows, pixels, channels, mask, out):
    if out_ptr.dtype.element_ty == tl.float8e4nv:
        out = to_e4m3(out)
    store_tile(out_ptr, place.sample, rows, pixels, place.channel, channels, mask, out)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, *_AFFINE, "residual_pixels"])
def norm_forward(
    x_ptr, x_bias_ptr, residual_ptr, skip_ptr, total_ptr, residual_pixels,
    weight_ptr, bias_ptr, scale_ptr, shift_ptr, scale_stride, shift_stride,
    out_ptr, table_ptr, eps, silu,
    pixels, width, channels, x_channels, group_width, slab, splits,
    ROWS: tl.constexpr, LANES: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """The single pass: the whole slab stays in registers."""
    channels, x_channels = aligned(channels, ALIGN), aligned(x_channels, ALIGN)
    place = locate(tl.program_id(0), channels, group_width, aligned(slab, ALIGN), splits, LANES, GROUPS)
    rows = tl.arange(0, ROWS)
    mask = (rows < pixels)[:, None] & place.live[None, :]
    x_bias = load_vector(x_bias_ptr, place.channel, place.live & (place.channel < x_channels), 0.0)
    sizes = (pixels, width, channels, x_channels, residual_pixels)
    tile = _read_input((x_ptr, residual_ptr, skip_ptr), x_bias, sizes, place, rows, mask, ALIGN)
    if total_ptr is not None:
        store_tile(total_ptr, place.sample, rows, pixels, place.channel, channels, mask, tile)
        x_bias = tl.zeros_like(x_bias)

    centre = to_channels(to_groups(tl.sum(tile, 0) / pixels + x_bias, place) / group_width, place) - x_bias
    centred = tl.where(mask, tile - centre[None, :], 0.0)
    variance = to_groups(tl.sum(centred * centred, 0), place) / (pixels * group_width)
    rstd = to_channels(tl.rsqrt(variance + tl.cast(eps, tl.float32)), place)
    affine = (weight_ptr, bias_ptr, scale_ptr, shift_ptr, scale_stride, shift_stride)
    multiplier, offset = _coefficients(affine, table_ptr, place, channels, centre, rstd)
    _write_output(out_ptr, place, rows, pixels, channels, mask, _activate(centred, multiplier, offset, silu))


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "residual_pixels"])
def norm_forward_sums(
    x_ptr, x_bias_ptr, residual_ptr, skip_ptr, total_ptr, residual_pixels,
    partials_ptr,  # gets each group's mean and sum of squared deviations in this split
    pixels, width, channels, x_channels, group_width, slab, splits,
    ROWS: tl.constexpr, LANES: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    channels, x_channels = aligned(channels, ALIGN), aligned(x_channels, ALIGN)
    place = locate(tl.program_id(0), channels, group_width, aligned(slab, ALIGN), splits, LANES, GROUPS)
    start, stop = split_range(place.split, splits, pixels)
    x_bias = load_vector(x_bias_ptr, place.channel, place.live & (place.channel < x_channels), 0.0)
    sources, sizes = (x_ptr, residual_ptr, skip_ptr), (pixels, width, channels, x_channels, residual_pixels)

    # Sums are taken about each channel's first value, so they do not cancel when the mean dwarfs the spread.
    first = start + tl.arange(0, 1)
    pivot = _read_input(sources, x_bias, sizes, place, first, (first < stop)[:, None] & place.live[None, :], ALIGN)
    sums, squares = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([ROWS, LANES], tl.float32)
    for row in range(start, stop, ROWS):
        rows = row + tl.arange(0, ROWS)
        mask = (rows < stop)[:, None] & place.live[None, :]
        tile = _read_input(sources, x_bias, sizes, place, rows, mask, ALIGN)
        if total_ptr is not None:
            store_tile(total_ptr, place.sample, rows, pixels, place.channel, channels, mask, tile)
        deviation = tl.where(mask, tile - pivot, 0.0)
        sums += deviation
        squares += deviation * deviation

    count = stop - start
    drift = tl.sum(sums, 0) / tl.maximum(count, 1)
    means = tl.sum(pivot, 0) + drift
    if total_ptr is None:
        means += x_bias
    mean = to_groups(means, place) / group_width
    apart = means - to_channels(mean, place)
    spread = tl.sum(squares, 0) + count * (apart * apart - drift * drift)
    store_partials(partials_ptr, place, splits, channels // group_width, mean, to_groups(spread, place))


@triton.jit
def _combine_splits(partials_ptr, place, pixels, channels, group_width, splits):
    """Each group's mean and variance, by Chan's formula for merging sums of squared deviations."""
    means, spreads = load_partials(partials_ptr, place, splits, channels // group_width)
    start, stop = split_range(tl.arange(0, MAX_SPLITS), splits, pixels)
    share = ((stop - start) / pixels)[:, None]
    mean = tl.sum(means * share, 0)
    apart = means - mean[None, :]
    return mean, tl.maximum(tl.sum(spreads / (pixels * group_width) + share * apart * apart, 0), 0.0)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, *_AFFINE])
def norm_forward_apply(
    input_ptr, x_bias_ptr,  # the total and None, or x and its bias
    partials_ptr,
    pooled_ptr,  # if given, it gets the input's 2×2 means, and the output is pooled likewise
    weight_ptr, bias_ptr, scale_ptr, shift_ptr, scale_stride, shift_stride,
    out_ptr, table_ptr, eps, silu,
    pixels, width, channels, x_channels, group_width, slab, splits,
    ROWS: tl.constexpr, LANES: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    channels = aligned(channels, ALIGN)
    place = locate(last_program_first(), channels, group_width, aligned(slab, ALIGN), splits, LANES, GROUPS)
    mean, variance = _combine_splits(partials_ptr, place, pixels, channels, group_width, splits)
    centre = to_channels(mean, place) - load_vector(x_bias_ptr, place.channel, place.live, 0.0)
    rstd = to_channels(tl.rsqrt(variance + tl.cast(eps, tl.float32)), place)
    affine = (weight_ptr, bias_ptr, scale_ptr, shift_ptr, scale_stride, shift_stride)
    multiplier, offset = _coefficients(affine, table_ptr, place, channels, centre, rstd)

    out_pixels = pixels if pooled_ptr is None else pixels // 4
    start, stop = split_range(place.split, splits, out_pixels)
    for row in range(start, stop, ROWS):
        rows = row + tl.arange(0, ROWS)
        mask = (rows < stop)[:, None] & place.live[None, :]
        if pooled_ptr is None:
            tile = load_tile(input_ptr, place.sample, rows, pixels, place.channel, channels, mask)
            out = _activate(tile - centre[None, :], multiplier, offset, silu)
        else:
            top_left = rows // (width // 2) * (2 * width) + rows % (width // 2) * 2
            out, pooled = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([ROWS, LANES], tl.float32)
            for corner in tl.static_range(4):
                source = top_left + corner // 2 * width + corner % 2
                tile = load_tile(input_ptr, place.sample, source, pixels, place.channel, channels, mask)
                pooled += 0.25 * tile
                out += 0.25 * _activate(tile - centre[None, :], multiplier, offset, silu)
            store_tile(pooled_ptr, place.sample, rows, out_pixels, place.channel, channels, mask, pooled)
        _write_output(out_ptr, place, rows, out_pixels, channels, mask, out)
