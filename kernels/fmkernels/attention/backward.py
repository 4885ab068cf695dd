"""The backward kernels. Each gradient element has one writer and no atomics, so runs repeat.

With P = softmax(S), S = q kᵀ / √D and dP = d_out vᵀ:

    dv = Pᵀ d_out     dS = P ∘ (dP − δ)     dq = dS k / √D     dk = dSᵀ q / √D

where δ = rowsum(P ∘ dP) = rowsum(out ∘ d_out).
"""

# Triton compiles annotations into a kernel's signature, so only constants carry them.
# ruff: noqa: ANN001, ANN201, ANN202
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
    softmax_scale,
    store_rows,
)


@triton.jit(do_not_specialize=["heads"])
def attention_delta(
    out_ptr, out_strides,  # [N, heads, queries, HEAD]
    d_out_ptr, d_out_strides,  # [N, heads, queries, HEAD]
    delta_ptr,  # [N, heads, queries] float32, written
    heads, queries,
    HEAD: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    sample, head, tile = locate(tl.cdiv(queries, ROWS), heads)
    start = tile * ROWS
    out_matrix = head_matrix(out_ptr, out_strides, sample, head, queries, HEAD)
    d_out_matrix = head_matrix(d_out_ptr, d_out_strides, sample, head, queries, HEAD)
    out = load_rows(out_matrix, start, ROWS, HEAD).to(tl.float32)
    d_out = load_rows(d_out_matrix, start, ROWS, HEAD).to(tl.float32)
    rows = start + tl.arange(0, ROWS)
    delta_ptr += (sample * heads + head) * queries
    tl.store(delta_ptr + rows, tl.sum(out * d_out, 1), mask=rows < queries)


@triton.jit
def _load_per_query(ptr, start, queries, COUNT: tl.constexpr):
    rows = start + tl.arange(0, COUNT)
    return tl.load(ptr + rows, mask=rows < queries, other=0.0)


@triton.jit
def _key_gradients(
    matrices, log_total_ptr, delta_ptr, start, queries,
    HEAD: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """dk and dv of ROWS keys. Scores are built transposed, so P and dS never leave registers.

    Nothing needs a mask: a padded query has d_out = δ = 0 and adds nothing, and a padded key
    spoils only its own row, which is not stored.
    """
    q_matrix, k_matrix, v_matrix, d_out_matrix = matrices
    k = load_rows(k_matrix, start, ROWS, HEAD)
    v = load_rows(v_matrix, start, ROWS, HEAD)
    dk = tl.zeros([ROWS, padded(HEAD)], tl.float32)
    dv = tl.zeros([ROWS, padded(HEAD)], tl.float32)
    for query in range(0, queries, STEP):
        q = load_rows(q_matrix, query, STEP, HEAD)
        d_out = load_rows(d_out_matrix, query, STEP, HEAD)
        log_total = _load_per_query(log_total_ptr, query, queries, STEP)
        delta = _load_per_query(delta_ptr, query, queries, STEP)
        weights = tl.exp2(matmul(k, tl.trans(q)) * exp2_scale(HEAD) - log_total[None, :])
        dv = matmul(weights, d_out, dv)
        dk = matmul(weights * (matmul(v, tl.trans(d_out)) - delta[None, :]), q, dk)
    return dk * softmax_scale(HEAD), dv


@triton.jit
def _query_gradient(
    matrices, log_total_ptr, delta_ptr, start, queries, keys,
    HEAD: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """dq of ROWS queries."""
    q_matrix, k_matrix, v_matrix, d_out_matrix = matrices
    q = load_rows(q_matrix, start, ROWS, HEAD)
    d_out = load_rows(d_out_matrix, start, ROWS, HEAD)
    log_total = _load_per_query(log_total_ptr, start, queries, ROWS)
    delta = _load_per_query(delta_ptr, start, queries, ROWS)
    dq = tl.zeros([ROWS, padded(HEAD)], tl.float32)
    for key in range(0, keys, STEP):
        k = load_rows(k_matrix, key, STEP, HEAD)
        v = load_rows(v_matrix, key, STEP, HEAD)
        scores = matmul(q, tl.trans(k))
        if RAGGED:
            scores = hide_padding(scores, keys - key)
        weights = tl.exp2(scores * exp2_scale(HEAD) - log_total[:, None])
        dq = matmul(weights * (matmul(d_out, tl.trans(v)) - delta[:, None]), k, dq)
    return dq * softmax_scale(HEAD)


@triton.jit(do_not_specialize=["heads"])
def attention_backward(
    q_ptr, q_strides,  # [N, heads, queries, HEAD]
    k_ptr, k_strides,  # [N, heads, keys, HEAD]
    v_ptr, v_strides,  # [N, heads, keys, HEAD]
    d_out_ptr, d_out_strides,  # like q
    dq_ptr, dq_strides,  # like q, written
    dk_ptr, dk_strides,  # like k, written
    dv_ptr, dv_strides,  # like v, written
    log_total_ptr, delta_ptr,  # [N, heads, queries] float32
    heads, queries, keys,
    HEAD: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """A head's first programs own ROWS keys each and its others ROWS queries each.

    Both kinds are in one launch so that the head is fetched from device memory once.
    """
    key_tiles = tl.cdiv(keys, ROWS)
    sample, head, tile = locate(key_tiles + tl.cdiv(queries, ROWS), heads)
    matrices = (
        head_matrix(q_ptr, q_strides, sample, head, queries, HEAD),
        head_matrix(k_ptr, k_strides, sample, head, keys, HEAD),
        head_matrix(v_ptr, v_strides, sample, head, keys, HEAD),
        head_matrix(d_out_ptr, d_out_strides, sample, head, queries, HEAD),
    )
    log_total_ptr += (sample * heads + head) * queries
    delta_ptr += (sample * heads + head) * queries
    if tile < key_tiles:
        start = tile * ROWS
        dk, dv = _key_gradients(matrices, log_total_ptr, delta_ptr, start, queries, HEAD, ROWS, STEP)
        store_rows(head_matrix(dk_ptr, dk_strides, sample, head, keys, HEAD), start, dk, HEAD)
        store_rows(head_matrix(dv_ptr, dv_strides, sample, head, keys, HEAD), start, dv, HEAD)
    else:
        start = (tile - key_tiles) * ROWS
        dq = _query_gradient(matrices, log_total_ptr, delta_ptr, start, queries, keys, HEAD, ROWS, STEP, RAGGED)
        store_rows(head_matrix(dq_ptr, dq_strides, sample, head, queries, HEAD), start, dq, HEAD)


@triton.jit(do_not_specialize=["heads"])
def attention_backward_short(
    q_ptr, q_strides,  # the tensors are as in attention_backward
    k_ptr, k_strides,
    v_ptr, v_strides,
    d_out_ptr, d_out_strides,
    dq_ptr, dq_strides,
    dk_ptr, dk_strides,
    dv_ptr, dv_strides,
    log_total_ptr,
    heads, queries, keys,
    HEAD: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A whole head of up to ROWS tokens in one program: five matmuls, and `out` is not read."""
    sample, head, _ = locate(1, heads)
    q = load_rows(head_matrix(q_ptr, q_strides, sample, head, queries, HEAD), 0, ROWS, HEAD)
    k = load_rows(head_matrix(k_ptr, k_strides, sample, head, keys, HEAD), 0, ROWS, HEAD)
    v = load_rows(head_matrix(v_ptr, v_strides, sample, head, keys, HEAD), 0, ROWS, HEAD)
    d_out_matrix = head_matrix(d_out_ptr, d_out_strides, sample, head, queries, HEAD)
    d_out = load_rows(d_out_matrix, 0, ROWS, HEAD)
    log_total = _load_per_query(log_total_ptr + (sample * heads + head) * queries, 0, queries, ROWS)

    scores = hide_padding(matmul(q, tl.trans(k)), keys)
    weights = tl.exp2(scores * exp2_scale(HEAD) - log_total[:, None])
    d_weights = matmul(d_out, tl.trans(v))
    d_scores = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])
    d_scores = d_scores.to(q.dtype)

    dv = matmul(tl.trans(weights.to(q.dtype)), d_out)
    store_rows(head_matrix(dv_ptr, dv_strides, sample, head, keys, HEAD), 0, dv, HEAD)
    dk = matmul(tl.trans(d_scores), q) * softmax_scale(HEAD)
    store_rows(head_matrix(dk_ptr, dk_strides, sample, head, keys, HEAD), 0, dk, HEAD)
    dq = matmul(d_scores, k) * softmax_scale(HEAD)
    store_rows(head_matrix(dq_ptr, dq_strides, sample, head, queries, HEAD), 0, dq, HEAD)
