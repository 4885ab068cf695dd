"""Count the FLOPs, memory traffic and saved activations of any PyTorch code, op by op. Nothing is timed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from fmkernels.runtime import Launch, record_launches

_NO_KERNEL = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
}
# These read none of their first argument, or, for a table look-up, only as much as they write.
_FIRST_UNREAD = {
    "copy_",
    "fill_",
    "zero_",
    "new_zeros",
    "new_ones",
    "ones_like",
    "zeros_like",
    "full_like",
    "embedding",
}


@dataclass
class Op:
    """One launch. It is a matmul if it has FLOPs: nothing else's are counted."""

    name: str
    flops: int
    bytes_moved: int
    shape: tuple[int, ...]
    """Of its largest tensor."""
    saved_bytes: int = 0
    """Of the tensors that it wrote and that are kept for the backward pass."""


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    """The Triton launches among the ops, with their arguments."""

    @property
    def flops(self) -> int:
        return sum(op.flops for op in self.ops)

    @property
    def non_matmul_bytes(self) -> int:
        return sum(op.bytes_moved for op in self.ops if not op.flops)

    @property
    def saved_bytes(self) -> int:
        return sum(op.saved_bytes for op in self.ops)


def trace(work: Callable[[], object], given: Iterable[Tensor] = ()) -> Trace:
    """Run `work`, usually on the meta device. Tensors `given` beforehand, such as weights, are not activations."""
    saved: dict[int, int] = {}

    def note_saved(tensor: Tensor) -> Tensor:
        saved[_storage(tensor)] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with record_launches() as launches, _Counter(launches) as counter:
        with torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor):
            work()
        counter.catch_up()
    for storage in saved.keys() - set(map(_storage, given)):
        if storage in counter.first_touch:
            counter.first_touch[storage][0].saved_bytes += saved[storage]
    return Trace(counter.ops, launches)


class _Counter(TorchDispatchMode):
    """Charges each op one pass over each of its inputs and outputs."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.first_touch: dict[int, tuple[Op, Tensor]] = {}  # holding the tensor keeps its storage's id unique
        self.launches, self.launches_seen = launches, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.catch_up()
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        out = func(*args, **kwargs)
        if name.startswith("convolution"):
            out = _as_cudnn_lays_out(out, args)
        if not (func.is_view or name in _NO_KERNEL):
            read = {id(each): each for each in _tensors(args[1:] if name in _FIRST_UNREAD else args, kwargs)}
            tensors = [*read.values(), *_tensors(out)]
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **kwargs, out_val=out) if count else 0
            self._add(name, flops, sum(map(_footprint, tensors)), tensors)
        return out

    def catch_up(self) -> None:
        """Triton launches bypass the dispatcher: add those made since the last op."""
        for launch in self.launches[self.launches_seen :]:
            self._add(launch.name, launch.flops, launch.bytes_moved, _tensors(launch.args, launch.kwargs))
        self.launches_seen = len(self.launches)

    def _add(self, name: str, flops: int, bytes_moved: int, tensors: list[Tensor]) -> None:
        if tensors:
            self.ops.append(Op(name, flops, bytes_moved, tuple(max(tensors, key=Tensor.numel).shape)))
        for tensor in tensors:
            self.first_touch.setdefault(_storage(tensor), (self.ops[-1], tensor))


def _as_cudnn_lays_out(out: Any, args: Any) -> Any:
    """cuDNN answers channels-last operands in kind. The meta device does not, which would add copies to the count."""
    images = [each for each in _tensors(args) if each.dim() == 4]
    if not any(each.is_meta and each.stride(1) == 1 and not each.is_contiguous() for each in images):
        return out
    return tree_map_only(
        Tensor, lambda each: each.contiguous(memory_format=torch.channels_last) if each.dim() == 4 else each, out
    )


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _footprint(tensor: Tensor) -> int:
    """An expanded tensor is no larger than its storage."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
