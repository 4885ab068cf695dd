"""The implicit-GEMM convolution and the two kernels that quantise its operands."""

# Triton compiles annotations into a kernel's signature, so only constants carry them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from fmkernels.fp8_conv.rounding import scale_on_device, to_e4m3


@triton.jit
def _taps_inside(pixel, pixels, height, width):
    """For each pixel, nine bits: which taps of the filter lie inside its image."""
    row, column = pixel // width % height, pixel % width
    taps = tl.where(pixel < pixels, 0b111111111, 0)
    taps = tl.where(row == 0, taps & 0b111111000, taps)
    taps = tl.where(row == height - 1, taps & 0b000111111, taps)
    taps = tl.where(column == 0, taps & 0b110110110, taps)
    return tl.where(column == width - 1, taps & 0b011011011, taps)


@triton.jit(do_not_specialize=["bias_ptr", "pixels", "height", "width"])
def fp8_convolve(
    x_ptr,  # [N, height, width, inputs] e4m3
    weight_ptr,  # [outputs, 3, 3, inputs] e4m3
    weight_scale_ptr, x_scale_ptr,  # float32: one, and [N] or None
    bias_ptr, residual_ptr,  # [outputs] and like out, added to the result; or both None
    out_ptr,  # [N, height, width, outputs], written
    pixels, height, width, inputs, outputs,  # pixels = N * height * width; STEP divides inputs
    PIXELS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A [pixels, 9 * inputs] by [9 * inputs, outputs] matmul whose left operand is never built."""
    # Programs that read the same pixels are neighbours, so x comes from device memory once.
    output_tiles = tl.cdiv(outputs, OUTPUTS)
    first_pixel = tl.program_id(0) // output_tiles * PIXELS
    rows = tl.arange(0, PIXELS)[:, None]
    columns = tl.program_id(0) % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    taps = _taps_inside(first_pixel + rows, pixels, height, width)

    x_ptr += first_pixel.to(tl.int64) * inputs
    x_offsets = rows * inputs + tl.arange(0, STEP)[None, :]
    # Columns past the last output wrap round, which saves a mask in the loop; they are not stored.
    weight_offsets = columns % outputs * (9 * inputs) + tl.arange(0, STEP)[:, None]
    total = tl.zeros([PIXELS, OUTPUTS], tl.float32)
    # One flat loop keeps the copy pipeline full, with the taps innermost because they overlap.
    for step in range(9 * (inputs // STEP)):
        tap, channel = step % 9, step // 9 * STEP
        shift = ((tap // 3 - 1) * width + tap % 3 - 1) * inputs + channel
        x = tl.load(x_ptr + shift + x_offsets, mask=(taps >> tap) & 1 != 0, other=0.0)
        weight = tl.load(weight_ptr + (tap * inputs + channel) + weight_offsets)
        total = tl.dot(x, weight, total)

    stored, scale = first_pixel + rows < pixels, tl.load(weight_scale_ptr)
    if x_scale_ptr is not None:
        scale = scale * tl.load(x_scale_ptr + (first_pixel + rows) // (height * width), mask=stored, other=0.0)
    out = (total * scale).to(out_ptr.dtype.element_ty)
    start, offsets, mask = first_pixel.to(tl.int64) * outputs, rows * outputs + columns, stored & (columns < outputs)
    if residual_ptr is not None:
        bias = tl.load(bias_ptr + columns, mask=columns < outputs, other=0.0).to(tl.float32)
        residual = tl.load(residual_ptr + start + offsets, mask=mask, other=0.0).to(tl.float32)
        out = (out.to(tl.float32) + bias + residual).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + start + offsets, out, mask=mask)


@triton.jit(do_not_specialize=["peak_ptr"])
def fp8_quantise_samples(
    x_ptr,  # [N, size]
    peak_ptr,  # [N]: at least each sample's largest magnitude
    out_ptr,  # [N, size] e4m3, written
    scale_ptr,  # [N] float32, written: x ≈ out * scale
    size,
    BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(size, BLOCK)
    sample, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    offsets = block * BLOCK + tl.arange(0, BLOCK)
    start = sample.to(tl.int64) * size
    scale = scale_on_device(tl.load(peak_ptr + sample).to(tl.float32))
    x = tl.load(x_ptr + start + offsets, mask=offsets < size, other=0.0).to(tl.float32)
    tl.store(out_ptr + start + offsets, to_e4m3(x * (1.0 / scale)), mask=offsets < size)
    tl.store(scale_ptr + sample, scale, mask=block == 0)


@triton.jit
def fp8_quantise_mirrored(
    weight_ptr,  # [outputs, 3, 3, inputs]
    scale_ptr,  # one float32
    out_ptr,  # [inputs, 3, 3, outputs] e4m3, written
    inputs, outputs,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """The data gradient's filter: taps reversed, and channels swapped in memory.

    FP8 tensor cores take only operands that are contiguous along the summed axis.
    """
    tap = tl.program_id(2)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    inside = (rows < outputs) & (columns < inputs)
    weight = tl.load(weight_ptr + (rows * 9 + tap) * inputs + columns, mask=inside, other=0.0)
    rounded = to_e4m3(weight.to(tl.float32) * (1.0 / tl.load(scale_ptr)))
    tl.store(out_ptr + (columns * 9 + 8 - tap) * outputs + rows, rounded, mask=inside)
