"""What every op shares: the choice of back end, its face to torch.compile, and kernel launches."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
import triton
from torch import Tensor
from torch.autograd import forward_ad

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INTERPRETED: bool = triton.knobs.runtime.interpret

P = ParamSpec("P")
R = TypeVar("R")


def use_triton(backend: str, x: Tensor) -> bool:
    """Whether an op on `x` runs its Triton kernels rather than its PyTorch reference."""
    if backend == "auto":
        return x.is_cuda and x.dtype in KERNEL_DTYPES
    if backend == "reference":
        return False
    if backend != "triton":
        raise ValueError(f"backend must be 'auto', 'triton' or 'reference', not {backend!r}")
    if not (x.is_cuda or x.is_meta or INTERPRETED):
        raise ValueError("the Triton kernels need CUDA tensors, or TRITON_INTERPRET=1 set before Triton is imported")
    if x.dtype not in KERNEL_DTYPES:
        raise ValueError(f"the Triton kernels take bfloat16, float16 or float32, not {x.dtype}")
    return True


def define_op(name: str, fake: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function that launches kernels as `torch.ops.fmkernels.<name>`; `fake` allocates its outputs.

    Only tracing goes through the dispatcher: an eager call would pay more for it than for the launch. The op has no
    derivative of its own, so call it inside a `torch.autograd.Function`, where forward-mode AD raises. Through a bare
    custom op it would give zeros.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        definition = torch.library.custom_op(f"fmkernels::{name}", function, mutates_args=())
        definition.register_fake(fake)
        op = getattr(torch.ops.fmkernels, name).default

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if not torch.compiler.is_compiling():
                return function(*args, **kwargs)
            if forward_ad._current_level >= 0:  # torch.compile inlines the Function, and its refusal is lost
                raise ValueError("the Triton kernels have no forward-mode derivative; use backend='reference'")
            return op(*args, **kwargs)

        return call

    return decorate


def transformed() -> bool:
    """Whether forward-mode AD or a transform of torch.func is at work, which needs plain ops to see into."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def differentiates_backward() -> bool:
    """In a backward pass: whether that pass is itself being differentiated, in either mode."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


def refuse_double_backward() -> None:
    """Call first in a backward pass: its kernels record no graph, so a second derivative would be silently wrong."""
    if differentiates_backward():
        raise ValueError("the fused kernels have no second derivative; use backend='reference' with create_graph=True")


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. `flops` is its useful tensor-core work, 0 for a memory-bound kernel."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    flops: int

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def bytes_moved(self) -> int:
        """A kernel makes one pass over each tensor that it is given."""
        tensors = {id(value): value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Tensor)}
        return sum(tensor.nbytes for tensor in tensors.values())


# Not thread-local: CUDA's backward pass runs on a thread of its own.
_recordings: list[list[Launch]] = []


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect the launches made inside the block. On the meta device this lists them without running any."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def launch(kernel: Any, grid: tuple[int, ...], /, *args: Any, flops: int = 0, **kwargs: Any) -> None:
    """Run `kernel[grid](*args, **kwargs)` on the device of the first argument, which must be a tensor."""
    for launches in _recordings:
        launches.append(Launch(kernel, grid, args, kwargs, flops))
    first = args[0]
    if first.is_meta or 0 in grid:
        return
    # Triton launches on the current device, wherever the tensors are.
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[grid](*args, **kwargs)
    else:
        kernel[grid](*args, **kwargs)
