"""The kernels as differentiable ops. Every tensor here is shaped [N, heads, tokens, head size]."""

import math
from typing import Any

import torch
from torch import Tensor

from fmkernels.attention import backward, forward, settings
from fmkernels.attention.reference import split_heads
from fmkernels.runtime import define_op, launch, refuse_double_backward

_DELTA_ROWS = 64
_LARGEST_TOKEN_STRIDE = 2**31 // 256  # offsets within a tile are 32-bit


def _readable(x: Tensor) -> Tensor:
    """`x` itself when the kernels can address it, as they can any usual layout; otherwise a copy."""
    sample_stride, head_stride, token_stride, column_stride = x.stride()
    aligned = (sample_stride | head_stride | token_stride) % math.gcd(x.shape[3], 8) == 0
    return x if aligned and column_stride == 1 and token_stride < _LARGEST_TOKEN_STRIDE else x.contiguous()


def _with_strides(*tensors: Tensor) -> list[Any]:
    return [part for x in tensors for part in (x, x.stride()[:3])]


def _empty_by_token(like: Tensor) -> Tensor:
    """Stored as [N, tokens, heads, head size], so that merging the heads copies nothing."""
    return torch.empty_permuted(like.shape, (0, 2, 1, 3), dtype=like.dtype, device=like.device)


def _tile_arguments(tiles: settings.Tiles, k: Tensor) -> dict[str, Any]:
    return {
        "HEAD": k.shape[3],
        "ROWS": tiles.rows,
        "STEP": tiles.step,
        "RAGGED": k.shape[2] % tiles.step != 0,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }


def _allocate_forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return _empty_by_token(q), q.new_empty(q.shape[:3], dtype=torch.float32)


@define_op("attention_forward", fake=_allocate_forward)
def _forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    (batch, heads, queries, head_size), keys = q.shape, k.shape[2]
    out, log_total = _allocate_forward(q, k, v)
    tiles = settings.FORWARD(max(queries, keys), head_size, q.dtype)
    launch(
        forward.attention_forward,
        (batch * heads * math.ceil(queries / tiles.rows),),
        *_with_strides(_readable(q), _readable(k), _readable(v), out),
        *(log_total, heads, queries, keys),
        **_tile_arguments(tiles, k),
        ONE_STEP=keys <= tiles.step,
        flops=4 * q.numel() * keys,
    )
    return out, log_total


def _row_deltas(out: Tensor, d_out: Tensor) -> Tensor:
    batch, heads, queries, head_size = out.shape
    delta = out.new_empty(out.shape[:3], dtype=torch.float32)
    grid = (batch * heads * math.ceil(queries / _DELTA_ROWS),)
    tensors = _with_strides(out, d_out)
    launch(backward.attention_delta, grid, *tensors, delta, heads, queries, HEAD=head_size, ROWS=_DELTA_ROWS)
    return delta


def _write_gradients(
    gradients: tuple[Tensor, ...], qkv: tuple[Tensor, ...], out: Tensor, log_total: Tensor, d_out: Tensor
) -> None:
    q, k, v, d_out = map(_readable, (*qkv, d_out))
    (batch, heads, queries, head_size), keys = q.shape, k.shape[2]
    tensors = (*_with_strides(q, k, v, d_out, *gradients), log_total)
    flops = 8 * q.numel() * keys
    # In float32 a whole head's operands do not fit in registers.
    if max(queries, keys) <= settings.SHORT and q.dtype != torch.float32:
        short = {"HEAD": head_size, "ROWS": settings.SHORT}
        launch(
            backward.attention_backward_short, (batch * heads,), *tensors, heads, queries, keys, **short, flops=flops
        )
        return
    tiles = settings.BACKWARD(max(queries, keys), head_size, q.dtype)
    launch(
        backward.attention_backward,
        (batch * heads * (math.ceil(keys / tiles.rows) + math.ceil(queries / tiles.rows)),),
        *tensors,
        *(_row_deltas(_readable(out), d_out), heads, queries, keys),
        **_tile_arguments(tiles, k),
        flops=flops,
    )


def _allocate_backward(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_by_token(q), _empty_by_token(k), _empty_by_token(v)


@define_op("attention_backward", fake=_allocate_backward)
def _backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_total: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _allocate_backward(q, k, v)
    _write_gradients(gradients, (q, k, v), out, log_total, d_out)
    return gradients


def _allocate_packed_backward(qkv: Tensor, *_: Tensor) -> Tensor:
    return qkv.new_empty(qkv.shape)


@define_op("packed_attention_backward", fake=_allocate_packed_backward)
def _packed_backward(qkv: Tensor, out: Tensor, log_total: Tensor, d_out: Tensor) -> Tensor:
    d_qkv, heads = _allocate_packed_backward(qkv), out.shape[1]
    _write_gradients(split_heads(d_qkv, heads), split_heads(qkv, heads), out, log_total, d_out)
    return d_qkv


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, log_total = _forward(q, k, v)
        ctx.save_for_backward(q, k, v, out, log_total)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        refuse_double_backward()
        q, k, v, out, log_total = ctx.saved_tensors
        return _backward(q, k, v, out, log_total, d_out)


class PackedAttention(torch.autograd.Function):
    """Splits the heads out of autograd's sight, which would otherwise join three gradients with a copy."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int) -> Tensor:
        out, log_total = _forward(*split_heads(qkv, heads))
        ctx.save_for_backward(qkv, out, log_total)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward()
        qkv, out, log_total = ctx.saved_tensors
        return _packed_backward(qkv, out, log_total, d_out), None
