"""Triton kernels for channels-last U-Nets, each with a PyTorch reference."""

from fmkernels.attention import attention, packed_attention
from fmkernels.norm import Normed, fused_norm, group_norm

__all__ = ["Normed", "attention", "fused_norm", "group_norm", "packed_attention"]
