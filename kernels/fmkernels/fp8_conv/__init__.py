"""A 3x3 convolution whose forward pass and data gradient run on FP8 tensor cores."""

import torch
from torch import Tensor

from fmkernels.fp8_conv.op import Fp8Conv, quantise_filters
from fmkernels.fp8_conv.reference import EmulatedConv, round_weight
from fmkernels.fp8_conv.rounding import E4M3, quantise
from fmkernels.runtime import use_triton

CHANNEL_UNIT = 32  # the depth of one FP8 matrix instruction


def supports(inputs: int, outputs: int) -> bool:
    """Whether `fp8_conv3x3` takes these channel counts."""
    return inputs % CHANNEL_UNIT == 0 and outputs % CHANNEL_UNIT == 0


@torch.compiler.assume_constant_result
def has_fp8(device: torch.device) -> bool:
    """Whether Triton has e4m3 here: on Ada, Hopper and later, in its interpreter, and on the meta device."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def fp8_conv3x3(
    x: Tensor,
    weight: Tensor,
    quantised: Tensor | None = None,
    backend: str = "auto",
    *,
    add: tuple[Tensor, Tensor] | None = None,
    filters: list[Tensor] | None = None,
) -> Tensor:
    """`conv2d(x, weight, padding=1)` on operands rounded to e4m3, best given channels-last tensors.

    x is rounded with no scale, so it must be of order one, as a norm's output is. A producer that has rounded it
    already passes that as `quantised`; x is then never read, and only receives the gradient. `add` is a bias and a
    residual to add to the result. `filters` is `prepare_filters` of this weight, if it was kept from an earlier call.
    """
    _check(x, weight, quantised, add)
    kernels = _runs_kernels(x, backend)
    rounded = quantise(x.detach()) if quantised is None else quantised
    if not kernels:
        out = EmulatedConv.apply(x, weight, rounded, filters[0] if filters else None)
        return out if add is None else out + add[0][:, None, None] + add[1]
    values, scale, *mirrored = filters or quantise_filters(weight.detach(), False)
    return Fp8Conv.apply(x, weight, *(add or (None, None)), rounded, values, scale, mirrored[0] if mirrored else None)


def prepare_filters(weight: Tensor, backend: str = "auto", with_gradient: bool = False) -> list[Tensor]:
    """All that `fp8_conv3x3` computes from the weight alone, and `with_gradient` all that x's gradient does."""
    weight = weight.detach()
    return quantise_filters(weight, with_gradient) if _runs_kernels(weight, backend) else [round_weight(weight)]


def _runs_kernels(x: Tensor, backend: str) -> bool:
    kernels = use_triton(backend, x) and has_fp8(x.device)
    if backend == "triton" and not kernels:
        raise ValueError("this GPU has no FP8 tensor cores; backend='auto' emulates them")
    return kernels


def _check(x: Tensor, weight: Tensor, quantised: Tensor | None, add: tuple[Tensor, Tensor] | None) -> None:
    if x.dim() != 4 or weight.shape[1:] != (x.shape[1], 3, 3) or not supports(x.shape[1], weight.shape[0]):
        raise ValueError(
            f"x must be [N, C, H, W] and weight [K, C, 3, 3], with C and K multiples of {CHANNEL_UNIT}, "
            f"not {list(x.shape)} and {list(weight.shape)}"
        )
    if not 0 < x.numel() // x.shape[1] < 2**31 - 256:  # pixel indices are 32-bit, and a tile may overhang
        raise ValueError(f"x must hold at least one pixel and fewer than 2³¹, not {list(x.shape)}")
    if (x.dtype, x.device) != (weight.dtype, weight.device):
        raise ValueError(f"x is {x.dtype} on {x.device} but weight is {weight.dtype} on {weight.device}")
    if quantised is not None and (quantised.dtype, quantised.shape, quantised.device) != (E4M3, x.shape, x.device):
        raise ValueError(f"quantised must be {E4M3}, with x's shape and device")
    shapes = [(len(weight),), (len(x), len(weight), *x.shape[2:])]
    if add is not None and [(each.shape, each.dtype, each.device) for each in add] != [
        (shape, x.dtype, x.device) for shape in shapes
    ]:
        raise ValueError(f"add must be a bias and a residual of shapes {shapes}, with x's dtype and device")
