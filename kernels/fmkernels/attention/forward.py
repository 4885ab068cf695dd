"""The forward kernel: online softmax over tiles of keys (Dao, FlashAttention-2)."""

# Triton compiles annotations into a kernel's signature, so only constants carry them.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from fmkernels.attention.tiles import (
    exp2_scale,
    head_matrix,
    hide_padding,
    load_rows,
    locate,
    matmul,
    padded,
    store_rows,
)


@triton.jit(do_not_specialize=["heads"])
def attention_forward(
    q_ptr, q_strides,  # [N, heads, queries, HEAD]
    k_ptr, k_strides,  # [N, heads, keys, HEAD]
    v_ptr, v_strides,  # [N, heads, keys, HEAD]
    out_ptr, out_strides,  # [N, heads, queries, HEAD], written
    log_total_ptr,  # [N, heads, queries] float32, written: log2 of each softmax's denominator
    heads, queries, keys,
    HEAD: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr, ONE_STEP: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS queries and walks over the keys, STEP at a time."""
    sample, head, tile = locate(tl.cdiv(queries, ROWS), heads)
    start = tile * ROWS
    q = load_rows(head_matrix(q_ptr, q_strides, sample, head, queries, HEAD), start, ROWS, HEAD)
    k_matrix = head_matrix(k_ptr, k_strides, sample, head, keys, HEAD)
    v_matrix = head_matrix(v_ptr, v_strides, sample, head, keys, HEAD)

    peak = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, padded(HEAD)], tl.float32)
    # A loop known to run once compiles away, and the registers saved let more programs wait on memory at a time.
    for key in range(0, STEP if ONE_STEP else keys, STEP):
        k = load_rows(k_matrix, key, STEP, HEAD)
        v = load_rows(v_matrix, key, STEP, HEAD)
        scores = matmul(q, tl.trans(k))
        if RAGGED:
            scores = hide_padding(scores, keys - key)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * exp2_scale(HEAD))
        weights = tl.exp2(scores * exp2_scale(HEAD) - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        out = matmul(weights, v, out * decay[:, None])
        peak = new_peak

    out_matrix = head_matrix(out_ptr, out_strides, sample, head, queries, HEAD)
    store_rows(out_matrix, start, out * (1.0 / total)[:, None], HEAD)
    rows = start + tl.arange(0, ROWS)
    log_total_ptr += (sample * heads + head) * queries
    tl.store(log_total_ptr + rows, peak + tl.log2(total), mask=rows < queries)
