"""For each op: its inputs, our function, and the baselines that compute the same thing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmkernels
from fmkernels.fp8_conv import fp8_conv3x3
from fmkernels.fp8_conv.rounding import quantise
from harness import DEVICE, ON_GPU
from microbench.shapes import Shape

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    inputs: tuple[Tensor, ...]
    ours: Function
    baselines: dict[str, Function]  # the first is PyTorch's default, against which results are checked

    def step(self, function: Function) -> Callable[[], tuple[Tensor, ...]]:
        """A forward and a backward pass, giving the output and the gradients."""
        torch.manual_seed(0)
        out = function(*self.inputs).detach()
        d_out = torch.empty_like(out).copy_(_random(*out.shape))  # the same values, in the layout that suits it
        leaves = [x for x in self.inputs if x.requires_grad]

        def run() -> tuple[Tensor, ...]:
            out = function(*self.inputs)
            return out.detach(), *torch.autograd.grad(out, leaves, d_out)

        return run


def _random(*size: int) -> Tensor:
    x = torch.randn(size, dtype=DTYPE, device=DEVICE)
    return x.contiguous(memory_format=torch.channels_last) if len(size) == 4 else x


def _batch(shape: Shape) -> int:
    """Enough samples to fill the GPU, and no more than a GPU holds in the paper's runs."""
    return max(8, min(256, 2**26 // (shape.side**2 * shape.channels))) if ON_GPU else 2


def _modulate(normed: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.silu(normed * (1 + scale[:, :, None, None]) + shift[:, :, None, None])


def group_norm(shape: Shape) -> Case:
    _, side, channels, groups, _ = shape
    batch = _batch(shape)
    sizes = (batch, channels, side, side), (channels,), (channels,), (batch, channels), (batch, channels)

    def ours(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return fmkernels.group_norm(x, groups, weight, bias, 1e-5, scale, shift, "silu", backend="triton")

    def eager(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return _modulate(F.group_norm(x, groups, weight, bias), scale, shift)

    def apex(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        from apex.contrib.group_norm.group_norm import cuda_group_norm_nhwc_two_pass

        return _modulate(cuda_group_norm_nhwc_two_pass(x, groups, weight, bias, 1e-5), scale, shift)

    def liger(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        from liger_kernel.ops.group_norm import LigerGroupNormFunction

        return _modulate(LigerGroupNormFunction.apply(x, weight, bias, channels, groups, 1e-5), scale, shift)

    torch.compiler.reset()  # or the ninth shape would pass the limit on recompiles and run eagerly
    baselines: dict[str, Function] = {"eager": eager}
    baselines["compiled"] = torch.compile(eager, dynamic=False, backend="inductor" if ON_GPU else "aot_eager")
    baselines |= {name: baseline for name, baseline in {"apex": apex, "liger_kernel": liger}.items() if find_spec(name)}
    return Case(tuple(_random(*size).requires_grad_() for size in sizes), ours, baselines)


def attention(shape: Shape) -> Case:
    """From packed QKV to merged heads, so every baseline pays for the layout changes that it needs."""
    _, _, channels, head_size, _ = shape
    packed = partial(fmkernels.packed_attention, heads=channels // head_size)

    def sdpa(qkv: Tensor, kernel: SDPBackend) -> Tensor:
        with sdpa_kernel(kernel):
            return packed(qkv, backend="reference")

    kernels = {"sdpa_flash": SDPBackend.FLASH_ATTENTION}
    if ON_GPU:
        kernels |= {"sdpa_cudnn": SDPBackend.CUDNN_ATTENTION, "sdpa_efficient": SDPBackend.EFFICIENT_ATTENTION}
    baselines: dict[str, Function] = {"sdpa": partial(packed, backend="reference")}
    baselines |= {name: partial(sdpa, kernel=kernel) for name, kernel in kernels.items()}
    qkv = _random(_batch(shape), shape.tokens, 3 * channels).requires_grad_()
    return Case((qkv,), partial(packed, backend="triton"), baselines)


def fp8_conv(shape: Shape) -> Case:
    """The forward pass and the data gradient. Ours includes quantising the weights and the gradient."""
    _, side, channels, outputs, _ = shape
    x, weight = _random(_batch(shape), channels, side, side), _random(outputs, channels, 3, 3)
    ours = partial(fp8_conv3x3, quantised=quantise(x), backend="triton")
    return Case((x.requires_grad_(), weight), ours, {"eager": partial(F.conv2d, padding=1)})


BUILDERS = {"group_norm": group_norm, "attention": attention, "fp8_conv": fp8_conv}


def build(shape: Shape) -> Case:
    return BUILDERS[shape.op](shape)
