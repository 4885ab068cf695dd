"""Device-side helpers: one head's [tokens, HEAD] matrix, read and written in tiles of rows."""

# Triton compiles annotations into a kernel's signature, so only constants carry them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl


@triton.constexpr_function
def padded(head_size: int) -> int:
    """Tile width: a power of two, and at least what a tensor-core instruction takes."""
    return max(16, 1 << (head_size - 1).bit_length())


@triton.constexpr_function
def stride_unit(head_size: int) -> int:
    """The number of elements that every stride must be a multiple of."""
    return math.gcd(head_size, 8)


@triton.constexpr_function
def softmax_scale(head_size: int) -> float:
    return head_size**-0.5


@triton.constexpr_function
def exp2_scale(head_size: int) -> float:
    """Turns q·k into a base-2 exponent, since exp2 is the instruction that the GPU has."""
    return head_size**-0.5 * math.log2(math.e)


@triton.jit
def locate(tiles_per_head, heads):
    """This program's (sample, head, tile). A head's tiles are neighbours, so they share L2."""
    program = tl.program_id(0)
    pair = program // tiles_per_head
    return (pair // heads).to(tl.int64), (pair % heads).to(tl.int64), program % tiles_per_head


@triton.jit
def head_matrix(ptr, strides, sample, head, length, HEAD: tl.constexpr):
    """(first element, token stride, length) of one head of a [N, heads, L, HEAD] view."""
    # Dividing and multiplying changes no value. It shows the compiler an alignment, which keeps
    # accesses 16 bytes wide for head sizes such as 40 or 72.
    UNIT: tl.constexpr = stride_unit(HEAD)
    offset = sample * (strides[0] // UNIT * UNIT) + head * (strides[1] // UNIT * UNIT)
    return ptr + offset, strides[2] // UNIT * UNIT, length


@triton.jit
def _addresses(matrix, start, ROWS: tl.constexpr, HEAD: tl.constexpr):
    ptr, token_stride, length = matrix
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, padded(HEAD))[None, :]
    first = ptr + tl.cast(start, tl.int64) * token_stride
    return first + (rows * token_stride + columns), (rows < length - start) & (columns < HEAD)


@triton.jit
def load_rows(matrix, start, ROWS: tl.constexpr, HEAD: tl.constexpr):
    """Rows start..start + ROWS, with zeros past the matrix's edges."""
    pointers, inside = _addresses(matrix, start, ROWS, HEAD)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_rows(matrix, start, tile, HEAD: tl.constexpr):
    pointers, inside = _addresses(matrix, start, tile.shape[0], HEAD)
    tl.store(pointers, tile.to(pointers.dtype.element_ty), mask=inside)


@triton.jit
def matmul(a, b, total=None):
    """total + a b, in b's precision with float32 sums."""
    if b.dtype == tl.float32:
        # Triton's default would round float32 to 10 bits; three TF32 products keep 21.
        product = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        product = tl.dot(a.to(b.dtype), b, total)
    return product


@triton.jit
def hide_padding(scores, keys_left):
    """Give no weight to the columns that lie past the last key."""
    return tl.where(tl.arange(0, scores.shape[1])[None, :] < keys_left, scores, -float("inf"))
