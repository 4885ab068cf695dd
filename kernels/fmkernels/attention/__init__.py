"""Flash attention, with no mask and no dropout."""

import torch
from torch import Tensor

from fmkernels.attention.op import Attention, PackedAttention
from fmkernels.attention.reference import attention_reference, merge_heads, split_heads
from fmkernels.runtime import use_triton
from fmkernels.tuning import Problem, library_wins

LARGEST_HEAD = 128


def attention(q: Tensor, k: Tensor, v: Tensor, backend: str = "auto") -> Tensor:
    """softmax(q kᵀ / √D) v for q of shape [..., queries, D] and k, v of shape [..., keys, D], as in PyTorch's SDPA."""
    if not _runs_kernels(q, k, v, backend):
        return attention_reference(q, k, v)
    if q.dim() == 4:
        return Attention.apply(q, k, v)
    return Attention.apply(*(x.reshape(-1, 1, *x.shape[-2:]) for x in (q, k, v))).view(q.shape)


def packed_attention(qkv: Tensor, heads: int, backend: str = "auto") -> Tensor:
    """Self-attention from [N, L, 3 * heads * D], laid out (3, heads, D), to [N, L, heads * D].

    The kernels read `qkv` in place and write its gradient in one piece.
    """
    if qkv.dim() != 3 or heads < 1 or qkv.shape[2] % (3 * heads):
        raise ValueError(f"qkv must be [N, L, 3 * heads * D], but it is {list(qkv.shape)} with heads={heads}")
    q, k, v = split_heads(qkv, heads)
    if _runs_kernels(q, k, v, backend):
        return merge_heads(PackedAttention.apply(qkv, heads))
    return merge_heads(attention_reference(q, k, v))


def race_problem(tokens: int, head_size: int, dtype: torch.dtype, with_backward: bool) -> Problem:
    """How a tuning table names a case where PyTorch's SDPA was faster."""
    return tokens, head_size, str(dtype), with_backward


def _runs_kernels(q: Tensor, k: Tensor, v: Tensor, backend: str) -> bool:
    if not use_triton(backend, q):
        return False
    need = _unmet_need(q, k, v)
    if backend == "auto":
        return need is None and not _library_is_faster(q, k)
    if need:
        given = ", ".join(f"{list(x.shape)} {x.dtype} on {x.device}" for x in (q, k, v))
        raise ValueError(f"the Triton attention needs {need}, not {given}; backend='auto' falls back to PyTorch")
    return True


def _unmet_need(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device):
        return "q, k and v of one dtype, on one device"
    if min(q.dim(), k.dim()) < 2 or not k.shape == v.shape == (*q.shape[:-2], k.shape[-2], q.shape[-1]):
        return "q of shape [..., queries, D] and k, v of shape [..., keys, D]"
    if q.shape[-1] > LARGEST_HEAD:
        return f"a head size of at most {LARGEST_HEAD}"
    return "tensors that are not empty" if q.numel() == 0 or k.numel() == 0 else None


def _library_is_faster(q: Tensor, k: Tensor) -> bool:
    if torch.are_deterministic_algorithms_enabled():  # SDPA was timed with its atomics on
        return False
    return race_problem(k.shape[-2], q.shape[-1], q.dtype, q.requires_grad) in library_wins("attention")
