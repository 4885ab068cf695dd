"""Channels-last GroupNorm, fused with all that lies between two convolutions of a U-Net."""

from fmkernels.norm.op import Normed, fused_norm, group_norm

__all__ = ["Normed", "fused_norm", "group_norm"]
