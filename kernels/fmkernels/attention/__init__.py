"""Flash attention."""

from torch import Tensor

from fmkernels.attention.reference import attention_reference, merge_heads, split_heads


def attention(q: Tensor, k: Tensor, v: Tensor, backend: str = "auto") -> Tensor:
    return attention_reference(q, k, v)


def packed_attention(qkv: Tensor, heads: int, backend: str = "auto") -> Tensor:
    return merge_heads(attention_reference(*split_heads(qkv, heads)))
