"""The norm's backward kernels.

With centred = input − centre, dz the gradient before the activation, and means taken over a group,

    d_input = multiplier·dz − level − slope·centred + d_shortcut + d_fork,
    level = mean(multiplier·dz),  slope = rstd²·mean(multiplier·dz·centred).

Its first `x_channels` go to `dx_ptr` and the rest to `d_skip_ptr`. POOLED says that the output and the shortcut were.

With `keep_sums`, `sums_ptr`, [N, splits, 3, channels] float32, gets each split's Σdz, Σdz·centred·rstd and Σd_input.
All the parameters' gradients follow from those, in a fixed order and with no atomics.

The pointers that serve FP8 convolutions are None otherwise. For the convolution before the norm, `peak_ptr`, [N], is
raised to d_input's largest magnitudes. Two passes can round d_input for it too: the first raises `lead_ptr` to the
peaks of multiplier·dz, from which the second takes a scale. For the convolution after, the first remakes the output.
"""

# Triton compiles annotations into a kernel's signature, so only constants carry them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from fmkernels.fp8_conv.rounding import scale_on_device, to_e4m3
from fmkernels.norm.tiles import (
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

# d_input's peak is known only once it is written, so its scale comes from an estimate that leaves out level and slope.
# Those take a projection away from multiplier·dz, and seldom raise its peak. This leaves room for seven times as much.
_HEADROOM = tl.constexpr(4.0)


@triton.jit
def _load_table(table_ptr, place, channels):
    """centre, multiplier, offset and rstd, each [LANES]."""
    pointers = table_ptr + place.sample * 4 * channels + place.channel
    return (
        tl.load(pointers, mask=place.live, other=0.0),
        tl.load(pointers + channels, mask=place.live, other=0.0),
        tl.load(pointers + 2 * channels, mask=place.live, other=0.0),
        tl.load(pointers + 3 * channels, mask=place.live, other=0.0),
    )


@triton.jit
def _load_gradient(ptr, sizes, place, rows, mask, POOLED: tl.constexpr):
    """The gradient of the output or the shortcut, taken back through the pooling if there was one."""
    pixels, width, channels, _ = sizes
    if POOLED:
        tile = 0.25 * load_tile(ptr, place.sample, halved(rows, width), pixels // 4, place.channel, channels, mask)
    else:
        tile = load_tile(ptr, place.sample, rows, pixels, place.channel, channels, mask)
    return tile


@triton.jit
def _recompute(input_ptr, d_out_ptr, table, silu, sizes, place, rows, mask, POOLED: tl.constexpr):
    """centred, dz and the output before any pooling. Where masked, dz is zero and centred is finite."""
    pixels, _, channels, _ = sizes
    centre, multiplier, offset, _ = table
    centred = load_tile(input_ptr, place.sample, rows, pixels, place.channel, channels, mask) - centre[None, :]
    dz = _load_gradient(d_out_ptr, sizes, place, rows, mask, POOLED)
    z = centred * multiplier[None, :] + offset[None, :]  # under the `if`, it would put barriers in the loop
    if silu:
        gate = sigmoid(z)
        dz *= gate * (1.0 + z * (1.0 - gate))
        z *= gate
    return centred, dz, z


@triton.jit
def _magnitudes(tile):
    """As int32: they keep their order, and NaN is the largest."""
    return tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _peaks(tile):
    """Over each run of eight lanes. A thread holds such a run, so this takes few registers and no exchange."""
    return tl.max(tl.reshape(_magnitudes(tile), [tile.shape[0], tile.shape[1] // 8, 8]), 2)


@triton.jit
def _raise_peak(peak_ptr, place, peaks):
    """A maximum is the same in any order of programs, so results still repeat."""
    tl.atomic_max(peak_ptr + place.sample, tl.max(peaks), sem="relaxed")


@triton.jit
def _store_sum(sums_ptr, which: tl.constexpr, place, splits, channels, sums):
    row = (place.sample * splits + place.split) * 3 + which
    tl.store(sums_ptr + row * channels + place.channel, sums, mask=place.live)


@triton.jit
def _level_and_slope(dz, products, table, count, place, sums_ptr, keep_sums, splits, channels):
    """This program's share of each group's level and slope, from tiles of dz and dz·centred. Keeps their sums."""
    _, multiplier, _, rstd = table
    dz_sum, product_sum = tl.sum(dz, 0), tl.sum(products, 0) * rstd
    if keep_sums:
        _store_sum(sums_ptr, 0, place, splits, channels, dz_sum)
        _store_sum(sums_ptr, 1, place, splits, channels, product_sum)
    return to_groups(multiplier * dz_sum, place) / count, to_groups(multiplier * rstd * product_sum, place) / count


@triton.jit
def _write_gradient(centred, dz, line, paths, sizes, place, rows, mask, POOLED: tl.constexpr):
    """Form d_input, with what reached the input by other paths, and store it. Gives it with zeros where masked."""
    multiplier, level, slope = line
    d_shortcut_ptr, d_fork_ptr, has_shortcut, has_fork, dx_ptr, d_skip_ptr = paths
    pixels, _, channels, x_channels = sizes
    gradient = multiplier[None, :] * dz - (slope[None, :] * centred + level[None, :])
    in_x = (place.channel < x_channels)[None, :]
    if d_skip_ptr is not None:
        gradient += _load_gradient(d_shortcut_ptr, sizes, place, rows, mask & has_shortcut, POOLED)
        gradient += load_tile(d_fork_ptr, place.sample, rows, pixels, place.channel, channels, mask & has_fork)
        skip_channel = place.channel - x_channels
        store_tile(d_skip_ptr, place.sample, rows, pixels, skip_channel, channels - x_channels, mask & ~in_x, gradient)
    store_tile(dx_ptr, place.sample, rows, pixels, place.channel, x_channels, mask & in_x, gradient)
    return tl.where(mask, gradient, 0.0)


@triton.jit(do_not_specialize=[*SIZES, "peak_ptr"])
def norm_backward(
    input_ptr, table_ptr, d_out_ptr, silu, sums_ptr, keep_sums,
    d_shortcut_ptr, d_fork_ptr, has_shortcut, has_fork, dx_ptr, d_skip_ptr, peak_ptr,
    pixels, width, channels, x_channels, group_width, slab, splits,
    ROWS: tl.constexpr, LANES: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """The single pass: the whole slab stays in registers. It never follows a pooling."""
    channels, x_channels = aligned(channels, ALIGN), aligned(x_channels, ALIGN)
    place = locate(tl.program_id(0), channels, group_width, aligned(slab, ALIGN), splits, LANES, GROUPS)
    table, sizes = _load_table(table_ptr, place, channels), (pixels, width, channels, x_channels)
    rows = tl.arange(0, ROWS)
    mask = (rows < pixels)[:, None] & place.live[None, :]
    centred, dz, _ = _recompute(input_ptr, d_out_ptr, table, silu, sizes, place, rows, mask, False)
    count = pixels * group_width
    level, slope = _level_and_slope(dz, dz * centred, table, count, place, sums_ptr, keep_sums, splits, channels)

    line = (table[1], to_channels(level, place), to_channels(slope, place))
    paths = (d_shortcut_ptr, d_fork_ptr, has_shortcut, has_fork, dx_ptr, d_skip_ptr)
    gradient = _write_gradient(centred, dz, line, paths, sizes, place, rows, mask, False)
    if keep_sums:
        _store_sum(sums_ptr, 2, place, splits, channels, tl.sum(gradient, 0))
    if peak_ptr is not None:
        _raise_peak(peak_ptr, place, _magnitudes(gradient))


@triton.jit(do_not_specialize=SIZES)
def norm_backward_sums(
    input_ptr, table_ptr, d_out_ptr, silu, sums_ptr, keep_sums,
    partials_ptr,  # gets this split's share of each group's level and slope
    lead_ptr, out_ptr,  # out_ptr gets the output's values as rounded to e4m3. Never with POOLED
    pixels, width, channels, x_channels, group_width, slab, splits,
    ROWS: tl.constexpr, LANES: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr, POOLED: tl.constexpr,
):  # fmt: skip
    channels = aligned(channels, ALIGN)
    place = locate(tl.program_id(0), channels, group_width, aligned(slab, ALIGN), splits, LANES, GROUPS)
    table, sizes = _load_table(table_ptr, place, channels), (pixels, width, channels, x_channels)
    start, stop = split_range(place.split, splits, pixels)
    dz_sums, product_sums = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([ROWS, LANES], tl.float32)
    peaks = tl.zeros([ROWS, LANES // 8], tl.int32)
    for row in range(start, stop, ROWS):
        rows = row + tl.arange(0, ROWS)
        mask = (rows < stop)[:, None] & place.live[None, :]
        centred, dz, out = _recompute(input_ptr, d_out_ptr, table, silu, sizes, place, rows, mask, POOLED)
        dz_sums += dz
        product_sums += dz * centred
        if lead_ptr is not None:
            peaks = tl.maximum(peaks, _peaks(dz * table[1][None, :]))
        if out_ptr is not None:
            store_tile(out_ptr, place.sample, rows, pixels, place.channel, channels, mask, to_e4m3(out).to(tl.float32))
    if lead_ptr is not None:
        _raise_peak(lead_ptr, place, peaks)
    if out_ptr is not None:
        table = _load_table(table_ptr, place, channels)  # again, so that rstd takes no registers in the loop
    count = pixels * group_width
    level, slope = _level_and_slope(dz_sums, product_sums, table, count, place, sums_ptr, keep_sums, splits, channels)
    store_partials(partials_ptr, place, splits, channels // group_width, level, slope)


@triton.jit(do_not_specialize=[*SIZES, "peak_ptr", "shortcut_peak_ptr", "fork_peak_ptr"])
def norm_backward_apply(
    input_ptr, table_ptr, d_out_ptr, silu, sums_ptr, keep_sums,
    d_shortcut_ptr, d_fork_ptr, has_shortcut, has_fork, dx_ptr, d_skip_ptr, peak_ptr,
    partials_ptr,
    lead_ptr, shortcut_peak_ptr, fork_peak_ptr,  # [N] float32: the peaks of the terms of d_input
    rounded_ptr, scale_ptr,  # get d_input in e4m3, and [N] scales. Never with a skip
    pixels, width, channels, x_channels, group_width, slab, splits,
    ROWS: tl.constexpr, LANES: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr, POOLED: tl.constexpr,
):  # fmt: skip
    channels, x_channels = aligned(channels, ALIGN), aligned(x_channels, ALIGN)
    place = locate(last_program_first(), channels, group_width, aligned(slab, ALIGN), splits, LANES, GROUPS)
    table, sizes = _load_table(table_ptr, place, channels), (pixels, width, channels, x_channels)
    levels, slopes = load_partials(partials_ptr, place, splits, channels // group_width)
    line = (table[1], to_channels(tl.sum(levels, 0), place), to_channels(tl.sum(slopes, 0), place))
    paths = (d_shortcut_ptr, d_fork_ptr, has_shortcut, has_fork, dx_ptr, d_skip_ptr)

    if rounded_ptr is not None:
        estimate = tl.load(lead_ptr + place.sample) + tl.load(fork_peak_ptr + place.sample, mask=has_fork, other=0.0)
        estimate += tl.load(shortcut_peak_ptr + place.sample, mask=has_shortcut, other=0.0) / (4 if POOLED else 1)
        scale = scale_on_device(estimate * _HEADROOM)
        tl.store(scale_ptr + place.sample, scale, mask=(place.split == 0) & (tl.min(place.channel) == 0))

    start, stop = split_range(place.split, splits, pixels)
    gradient_sums, peaks = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([ROWS, LANES // 8], tl.int32)
    for row in range(start, stop, ROWS):
        rows = row + tl.arange(0, ROWS)
        mask = (rows < stop)[:, None] & place.live[None, :]
        centred, dz, _ = _recompute(input_ptr, d_out_ptr, table, silu, sizes, place, rows, mask, POOLED)
        gradient = _write_gradient(centred, dz, line, paths, sizes, place, rows, mask, POOLED)
        gradient_sums += gradient
        if peak_ptr is not None:
            peaks = tl.maximum(peaks, _peaks(gradient))
        if rounded_ptr is not None:
            rounded = to_e4m3(gradient * (1.0 / scale))
            store_tile(rounded_ptr, place.sample, rows, pixels, place.channel, channels, mask, rounded)
    if peak_ptr is not None:
        _raise_peak(peak_ptr, place, peaks)
    if keep_sums:
        _store_sum(sums_ptr, 2, place, splits, channels, tl.sum(gradient_sums, 0))


@triton.jit(do_not_specialize=["weight_ptr", "bias_ptr", "scale_ptr", "scale_stride", "batch", "x_channels", "splits"])
def norm_backward_parameters(
    sums_ptr, weight_ptr, bias_ptr, scale_ptr, scale_stride,
    d_x_bias_ptr, d_weight_ptr, d_bias_ptr,  # [x_channels], [channels], [channels]; None if unwanted
    d_scale_ptr, d_shift_ptr,  # [batch, channels]; None if unwanted
    batch, channels, x_channels, splits,
    SAMPLES: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    channel = tl.program_id(0) * LANES + tl.arange(0, LANES)
    live = channel < channels
    weight, bias = load_vector(weight_ptr, channel, live, 1.0), load_vector(bias_ptr, channel, live, 0.0)
    zeros = tl.zeros([SAMPLES, LANES], tl.float32)
    d_x_bias, d_weight, d_bias = zeros, zeros, zeros
    for first in range(0, batch, SAMPLES):
        sample = (first + tl.arange(0, SAMPLES)).to(tl.int64)[:, None]
        mask = (sample < batch) & live[None, :]
        dz_sum, product_sum = zeros, zeros
        for split in tl.range(0, splits, loop_unroll_factor=4):
            pointers = sums_ptr + (sample * splits + split) * 3 * channels + channel[None, :]
            dz_sum += tl.load(pointers, mask=mask, other=0.0)
            product_sum += tl.load(pointers + channels, mask=mask, other=0.0)
            d_x_bias += tl.load(pointers + 2 * channels, mask=mask, other=0.0)
        scale = 1.0 + load_vector(scale_ptr, sample * scale_stride + channel[None, :], mask, 0.0)
        d_weight += scale * product_sum
        d_bias += scale * dz_sum
        offsets = sample * channels + channel[None, :]
        _store_wanted(d_scale_ptr, offsets, weight[None, :] * product_sum + bias[None, :] * dz_sum, mask)
        _store_wanted(d_shift_ptr, offsets, dz_sum, mask)
    _store_wanted(d_x_bias_ptr, channel, tl.sum(d_x_bias, 0), channel < x_channels)
    _store_wanted(d_weight_ptr, channel, tl.sum(d_weight, 0), live)
    _store_wanted(d_bias_ptr, channel, tl.sum(d_bias, 0), live)


@triton.jit
def _store_wanted(ptr, offsets, value, mask):
    if ptr is not None:
        tl.store(ptr + offsets, value, mask=mask)
