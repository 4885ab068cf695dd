"""Attention in plain PyTorch, and the views between packed tokens and heads."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fmkernels.runtime import differentiates_backward, transformed


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """View packed [N, L, 3 * heads * D] as q, k and v, each [N, heads, L, D]."""
    q, k, v = qkv.unflatten(2, (3, heads, -1)).unbind(2)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """[N, heads, L, D] to [N, L, heads * D]; a view when x is stored token by token."""
    return x.transpose(1, 2).flatten(2)


def attention_reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √D) v, by whichever back end PyTorch prefers, or by plain ops for a derivative that it lacks."""
    if torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(q, k, v)
    if transformed():
        return _unfused(q, k, v)
    if not (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)):
        return F.scaled_dot_product_attention(q, k, v)
    return _TwiceDifferentiable.apply(F.scaled_dot_product_attention(*_FusedInputs.apply(q, k, v)), q, k, v)


def _unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v)


class _FusedInputs(torch.autograd.Function):
    """Drops the fused op's gradients where `_TwiceDifferentiable` gives its own."""

    @staticmethod
    def forward(ctx: Any, *qkv: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.detach() for each in qkv)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (None,) * 3 if differentiates_backward() else gradients


class _TwiceDifferentiable(torch.autograd.Function):
    """A gradient that will be differentiated goes round by the plain ops.

    The fused op gets it all the same: autograd runs that either way, and cuDNN's cannot run with none.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, *qkv: Tensor) -> Tensor:
        ctx.save_for_backward(*qkv)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if not differentiates_backward():
            return d_out, None, None, None
        pull_back = torch.func.vjp(_unfused, *(each.to(d_out.dtype) for each in ctx.saved_tensors))[1]
        return d_out.detach(), *pull_back(d_out)
