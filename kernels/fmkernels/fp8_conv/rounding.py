"""Rounding to FP8 e4m3, to nearest even and saturating, in PyTorch and in Triton."""

# Triton compiles annotations into a kernel's signature, so only constants carry them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E4M3_MAX = tl.constexpr(448.0)
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_SMALLEST_PEAK = tl.constexpr(2.0**-100)  # so that an all-zero tensor has a scale to divide by
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def quantise(x: Tensor) -> Tensor:
    """What `to_e4m3` gives. PyTorch's own cast turns an overflow into NaN."""
    return x.clamp(-E4M3_MAX.value, E4M3_MAX.value).to(E4M3)


@triton.jit
def to_e4m3(x):
    """float32 to e4m3: on a GPU one instruction, cvt.rn.satfinite, which keeps NaN."""
    if _INTERPRETED:
        # The interpreter's cast is right only for values that e4m3 holds exactly. Adding and
        # removing a number whose float32 spacing is e4m3's spacing at x rounds to one of those.
        x = tl.clamp(x, -E4M3_MAX, E4M3_MAX)
        shifter = tl.maximum(_binade(x), 2.0**-6) * (1.5 * 2.0**20)
        x = (x + shifter) - shifter
    return x.to(tl.float8e4nv)


def peak(x: Tensor, dim: tuple[int, ...] | None = None) -> Tensor:
    """The largest magnitude, in one pass."""
    return torch.linalg.vector_norm(x, float("inf"), dim)


def scale_for(peak: Tensor) -> Tensor:
    """The power of two that brings `peak` into [128, 256) when divided out.

    A power of two adds no rounding of its own. A non-finite peak gives inf, and so NaN results.
    """
    binade = (peak.float().view(torch.int32) & _EXPONENT_BITS.value).view(torch.float32)
    return binade.clamp(min=_SMALLEST_PEAK.value) / 128


@triton.jit
def scale_on_device(peak):
    """`scale_for`, of a float32."""
    return tl.maximum(_binade(peak), _SMALLEST_PEAK) * (1 / 128)


@triton.jit
def _binade(x):
    """The largest power of two that is not above |x|."""
    return (x.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
