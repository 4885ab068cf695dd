"""Before a job starts: the Triton kernels against their references, on every shape of the job's network."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fmkernels
from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.models.build import meta_inputs, meta_network
from fmengine.models.layers import Conv, Norm
from fmengine.models.transformer import Block
from fmengine.models.unet import AttentionBlock
from fmkernels.fp8_conv import has_fp8, notes
from fmkernels.fp8_conv.op import quantise_gradient
from fmkernels.runtime import record_launches, use_triton

# Relative, in norm: a few roundings of each format. A wrong kernel is off by tens of percent.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 2.5e-2}
FP8_TOLERANCE = 5e-2


@dataclass(frozen=True)
class Call:
    """One use of an op. `op(backend=, **tensors)` gives its outputs."""

    op: Callable[..., tuple[Tensor, ...]]
    shapes: dict[str, tuple[int, ...]]
    fp8: bool = False


def check_kernels(config: Config, device: torch.device | str, dtype: torch.dtype) -> None:
    """Raise FmengineError, naming the kernel, if one fails or disagrees. Does nothing where none would run."""
    device = torch.device(device)
    if config.model.kind not in ("unet", "transformer"):
        return
    try:
        if not use_triton(config.kernels, torch.empty(0, device=device, dtype=dtype)):
            return
    except ValueError as error:
        raise FmengineError(f"kernels=triton cannot run here: {error}.") from None
    with torch.inference_mode(False), torch.enable_grad():
        # A second sample checks the offsets between samples, which the interpreter is too slow for.
        for call in list_calls(config, batch=2 if device.type == "cuda" else 1):
            _compare(call, config.kernels, device, dtype)


def list_calls(config: Config, batch: int) -> list[Call]:
    """The network's distinct calls of our ops, seen in a forward pass on the meta device."""
    calls: dict[str, Call] = {}

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        if call := _describe(module, *args, **kwargs):
            calls[repr(call)] = call

    network = meta_network(config, torch.float32)
    for module in network.modules():
        module.register_forward_pre_hook(note, with_kwargs=True)
    with torch.no_grad():
        network(*meta_inputs(config, batch))
    return list(calls.values())


def _describe(module: nn.Module, h: Any, residual: Any = None, *_: Any, **tensors: Tensor | None) -> Call | None:
    if isinstance(module, Norm):
        tensors |= {"x": h.x, "x_bias": h.bias, "residual": h.residual, "weight": module.weight, "bias": module.bias}
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if tensor is not None}
        op = partial(_norm, groups=module.groups, from_fp8=h.from_fp8, x_bias_added=h.added, **module.options)
        return Call(op, shapes, h.from_fp8 or module.options.get("quantise", False))
    if isinstance(module, AttentionBlock) and module.backend != "reference":
        batch, channels, height, width = h.x.shape
        return Call(partial(_attention, heads=module.heads), {"qkv": (batch, height * width, 3 * channels)})
    if isinstance(module, Block):
        batch, tokens, width = h.shape
        return Call(partial(_attention, heads=width // len(module.query_gain)), {"qkv": (batch, tokens, 3 * width)})
    if isinstance(module, Conv) and module.kernels.fp8:
        shapes = {"x": tuple(h.out.shape), "weight": tuple(module.weight.permute(0, 3, 1, 2).shape)}
        if module.may_add and residual is not None:
            shapes |= {"bias": tuple(module.bias.shape), "residual": tuple(residual.shape)}
        return Call(_fp8_conv, shapes, True)
    return None


def _norm(x: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    if arguments["from_fp8"] and arguments["backend"] != "reference" and has_fp8(x.device):
        x.register_hook(_as_a_convolution_reads)
    out, shortcut, fork, quantised = fmkernels.fused_norm(x, **arguments)
    if quantised is not None:
        out = _Fp8Reader.apply(out, quantised)
    if shortcut is None or fork is None:
        return (out,)
    for path in (shortcut, fork) if arguments["from_fp8"] else ():
        path.register_hook(_as_a_norm_writes)
    return out, shortcut, fork


class _Fp8Reader(torch.autograd.Function):
    """In place of the convolution after a norm: gives its FP8 values, and checks those that it makes again."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, quantised: Tensor) -> Tensor:
        ctx.remake, ctx.values = notes.read(out).remake, quantised.float()
        return quantised.to(out.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        if ctx.remake:
            remake, *sources = ctx.remake
            if not _relative_error(remake(*sources, d_out), ctx.values) <= FP8_TOLERANCE:
                raise ValueError("the output that it makes again is not the one that the forward pass wrote")
        return d_out, None


def _as_a_convolution_reads(gradient: Tensor) -> Tensor:
    rounded, scales = quantise_gradient(gradient)
    return (rounded.float() * scales.view(-1, 1, 1, 1)).to(gradient.dtype)


def _as_a_norm_writes(gradient: Tensor) -> None:
    notes.leave(gradient, notes.Notes(peaks=gradient.float().abs().amax((1, 2, 3))))


def _attention(**arguments: Any) -> tuple[Tensor, ...]:
    return (fmkernels.packed_attention(**arguments),)


def _fp8_conv(bias: Tensor | None = None, residual: Tensor | None = None, **arguments: Any) -> tuple[Tensor, ...]:
    if bias is None or residual is None:
        return (fmkernels.fp8_conv3x3(**arguments),)
    # Sized like the product of unit weights, or a fault in adding them would pass for its rounding.
    size = arguments["weight"][0].numel() ** 0.5
    return (fmkernels.fp8_conv3x3(**arguments, add=(bias * size, residual * size)),)


def _compare(call: Call, backend: str, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator(device).manual_seed(0)

    def draw(shape: tuple[int, ...]) -> Tensor:
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        return torch.empty(shape, device=device, dtype=dtype, memory_format=layout).normal_(generator=generator)

    inputs = {name: _vary_spread(draw(shape)).requires_grad_() for name, shape in call.shapes.items()}
    wide = {name: tensor.detach().float().requires_grad_() for name, tensor in inputs.items()}
    expected = call.op(backend="reference", **wide)
    seeds = [draw(tuple(out.shape)) for out in expected]
    expected_gradients = torch.autograd.grad(expected, [*wide.values()], [seed.float() for seed in seeds])

    tolerance = FP8_TOLERANCE if call.fp8 else TOLERANCE[dtype]
    outputs = _checked(lambda: call.op(backend=backend, **inputs), expected, call, tolerance)
    _checked(lambda: torch.autograd.grad(outputs, [*inputs.values()], seeds), expected_gradients, call, tolerance)


def _vary_spread(noise: Tensor) -> Tensor:
    """In plain noise all samples and rows have the same statistics, so a norm that took the wrong ones would pass."""
    if noise.dim() != 4:
        return noise
    batch, _, height, _ = noise.shape
    return noise.mul_(torch.linspace(0.5, 2, batch * height, device=noise.device).view(batch, 1, height, 1))


def _checked(
    run: Callable[[], tuple[Tensor, ...]], expected: tuple[Tensor, ...], call: Call, tolerance: float
) -> tuple[Tensor, ...]:
    with record_launches() as launches:
        try:
            actual = run()
            error = torch.stack([*map(_relative_error, actual, expected)]).max().item()
        except Exception as failure:  # Triton's compiler and CUDA raise many kinds
            problem = f"failed ({failure})"
        else:
            if error <= tolerance:
                return actual
            problem = f"is off by {error:.2g} from its reference, where {tolerance:g} is allowed,"
    names = " + ".join(launch.name for launch in launches) or "launch"
    raise FmengineError(
        f"The kernel {names} {problem} on inputs {call.shapes}. To run without Triton, train with "
        "--set kernels=reference, and sample or score with --kernels reference."
    )


def _relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    # Inputs have unit size, so a result far below that is a sum that cancels, such as a bias's gradient before a norm.
    least_size = (1.0 if expected.dim() == 1 else 0.03) * expected.numel() ** 0.5
    return (actual.detach().float() - expected.detach()).norm() / expected.detach().norm().clamp(min=least_size)
