"""Triton kernels for channels-last U-Nets, each with a PyTorch reference."""

from fmkernels.attention import attention, packed_attention
from fmkernels.fp8_conv import fp8_conv3x3
from fmkernels.norm import Normed, fused_norm, group_norm

__all__ = ["Normed", "attention", "fp8_conv3x3", "fused_norm", "group_norm", "packed_attention"]
