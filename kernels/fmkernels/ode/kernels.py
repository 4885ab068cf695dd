"""Triton kernels over a batch of flattened samples, [N, width].

A program takes a tile of ROWS samples by COLUMNS elements. A reduction writes one partial sum for each tile, so it
needs no atomics, and a sample's result depends on neither the launch order nor the batch.

Sizes and strides are declared `tl.int64`, since Triton's launcher silently cuts an `int` to 32 bits.
"""

import triton
import triton.language as tl


@triton.jit
def _locate(width: tl.int64, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's row and column among the tiles, and the tiles in a row.

    The grid has one axis, because CUDA's others end at 65,535.
    """
    tiles = tl.cdiv(width, COLUMNS).to(tl.int32)
    return (tl.program_id(0) // tiles).to(tl.int64), (tl.program_id(0) % tiles).to(tl.int64), tiles


@triton.jit
def _tile(samples: tl.int64, width: tl.int64, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's samples [ROWS], its offsets into an [N, width] array, and which of those exist."""
    row, column, _ = _locate(width, COLUMNS)
    rows, columns = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)
    inside = (rows < samples)[:, None] & (columns < width)[None, :]
    return rows, rows[:, None] * width + columns[None, :], inside


@triton.jit
def _add_terms(
    total: tl.tensor,
    slopes: tl.tensor,
    weights: tl.tensor,
    terms: int,
    slope_stride: tl.int64,
    weight_stride: tl.int64,
    inside: tl.tensor,
    in_batch: tl.tensor,
) -> tl.tensor:
    """`slopes` and `weights` point at this tile's share of the first term."""
    for _ in range(terms):
        total += tl.load(weights, in_batch, other=0.0)[:, None] * tl.load(slopes, inside, other=0.0)
        slopes += slope_stride
        weights += weight_stride
    return total


@triton.jit
def _store_row_sums(
    partial_ptr: tl.tensor, values: tl.tensor, rows: tl.tensor, samples: tl.int64, width: tl.int64
) -> None:
    _, column, tiles = _locate(width, values.shape[1])
    tl.store(partial_ptr + rows * tiles + column, tl.sum(values, axis=1), rows < samples)


@triton.jit(
    do_not_specialize=["terms", "samples", "weight_stride", "weight_sample_stride"],
    do_not_specialize_on_alignment=["weights_ptr"],
)
def stage_sum(
    x_ptr: tl.tensor,  # [N, width]
    out_ptr: tl.tensor,  # [N, width]; may be x
    slopes_ptr: tl.tensor,  # [terms, N, width]
    weights_ptr: tl.tensor,  # [terms, N]; a sample stride of 0 shares them
    terms: int,
    slope_stride: tl.int64,
    weight_stride: tl.int64,
    weight_sample_stride: tl.int64,
    samples: tl.int64,
    width: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, offsets, inside = _tile(samples, width, ROWS, COLUMNS)
    x = tl.load(x_ptr + offsets, inside, other=0.0)
    weights = weights_ptr + rows * weight_sample_stride
    x = _add_terms(x, slopes_ptr + offsets, weights, terms, slope_stride, weight_stride, inside, rows < samples)
    tl.store(out_ptr + offsets, x, inside)


@triton.jit(
    do_not_specialize=["terms", "samples", "weight_stride", "weight_sample_stride"],
    do_not_specialize_on_alignment=["weights_ptr"],
)
def squared_error(
    before_ptr: tl.tensor,  # [N, width]
    after_ptr: tl.tensor,  # [N, width]
    partial_ptr: tl.tensor,  # [N, tiles a sample]
    atol: float,
    rtol: float,
    slopes_ptr: tl.tensor,  # [terms, N, width]
    weights_ptr: tl.tensor,  # [terms, N]
    terms: int,
    slope_stride: tl.int64,
    weight_stride: tl.int64,
    weight_sample_stride: tl.int64,
    samples: tl.int64,
    width: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, offsets, inside = _tile(samples, width, ROWS, COLUMNS)
    before = tl.load(before_ptr + offsets, inside, other=0.0)
    after = tl.load(after_ptr + offsets, inside, other=0.0)
    weights = weights_ptr + rows * weight_sample_stride
    error = tl.zeros_like(before)
    error = _add_terms(error, slopes_ptr + offsets, weights, terms, slope_stride, weight_stride, inside, rows < samples)
    size = tl.maximum(tl.abs(before), tl.abs(after), propagate_nan=tl.PropagateNan.ALL)
    ratio = tl.where(inside, error / (atol + rtol * size), 0.0)
    _store_row_sums(partial_ptr, ratio * ratio, rows, samples, width)


@triton.jit(do_not_specialize=["samples"])
def probe_product(
    a_ptr: tl.tensor,  # [N, width]
    b_ptr: tl.tensor,  # [N, width]
    partial_ptr: tl.tensor,  # [N, tiles a sample]
    samples: tl.int64,
    width: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, offsets, inside = _tile(samples, width, ROWS, COLUMNS)
    products = tl.load(a_ptr + offsets, inside, other=0.0) * tl.load(b_ptr + offsets, inside, other=0.0)
    _store_row_sums(partial_ptr, products, rows, samples, width)
