"""Attention in plain PyTorch, and the views between packed tokens and heads."""

from torch import Tensor
from torch.nn import functional as F


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """View packed [N, L, 3 * heads * D] as q, k and v, each [N, heads, L, D]."""
    q, k, v = qkv.unflatten(2, (3, heads, -1)).unbind(2)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """[N, heads, L, D] to [N, L, heads * D]; a view when x is stored token by token."""
    return x.transpose(1, 2).flatten(2)


def attention_reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √D) v, by whichever back end PyTorch prefers."""
    return F.scaled_dot_product_attention(q, k, v)
