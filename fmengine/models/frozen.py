"""What is computed from frozen weights alone is kept, and made again when they change.

A tensor's version counter misses writes through `.data`. So a weight's memory is marked copy-on-write, with no second
owner: reading it leaves the mark, and a write clears it at no cost. Results are kept on that memory, and go with it.
CUDA's multi-tensor kernels write without clearing it. The foreach ops among them do raise the version, and the fused
optimisers, which do neither, write only a weight that has been seen in training.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fmkernels.runtime import transformed

Make = Callable[..., list[Tensor]]
_Recipe = tuple[Make, tuple[int, ...], tuple[Hashable, ...]]  # with the ids of its weights, and its options


@dataclass
class _Memory:
    """What is known of one storage. `contents` is replaced whenever it may have been written."""

    contents: object = None
    results: dict[_Recipe, tuple[object, list[Tensor]]] = field(default_factory=dict)


_held: list[dict[int, Tensor]] = []


def derived(make: Make, weights: Sequence[Tensor], *options: Hashable) -> list[Tensor]:
    """`make(*weights, *options)`, from an earlier call if the weights are frozen and have not changed."""
    if not all(map(is_frozen, weights)):
        return make(*weights, *options)
    recipe = (make, tuple(map(id, weights)), options)
    if not _capturing(weights[0]):
        return _fresh(recipe, weights)
    # No Python runs in a replay. A graph may read a kept result only if `held` will bring it up to date.
    kept = _memory(weights[0]).results.get(recipe) if any(id(weights[0]) in each for each in _held) else None
    return kept[1] if kept else make(*weights, *options)


@contextmanager
def held(network: nn.Module) -> Iterator[None]:
    """Hold this around the capture and the replays of a CUDA graph, which then does no work on weights alone."""
    weights: dict[int, Tensor] = {id(weight): weight for weight in network.parameters() if is_frozen(weight)}
    for weight in weights.values():
        for recipe in list(_memory(weight).results):
            if recipe[1][0] == id(weight) and weights.keys() >= set(recipe[1]):
                _fresh(recipe, [weights[each] for each in recipe[1]])
    _held.append(weights)
    try:
        yield
    finally:
        _held[:] = [each for each in _held if each is not weights]


def is_frozen(weight: Tensor) -> bool:
    """And in plain use: a tracer or a transform must see the work, and ZeRO 3, which sets ds_id, swaps the memory."""
    if torch.compiler.is_compiling() or type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return False
    if weight.requires_grad:
        _memory(weight).contents = None  # an optimiser may write it before it is next frozen
        return False
    if transformed() or torch.jit.is_tracing() or torch._C._is_any_autocast_enabled():
        return False
    # Memory that NumPy, a file or another process shares can change unseen. PyTorch calls the first two unresizable.
    if hasattr(weight, "ds_id") or (weight.is_cpu and weight.is_shared()):
        return False
    return weight.untyped_storage().resizable()


def _capturing(weight: Tensor) -> bool:
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()


def _memory(weight: Tensor) -> _Memory:
    return vars(weight.untyped_storage()).setdefault("fmengine_memory", _Memory())


def _stamp(weight: Tensor) -> Any:
    memory = _memory(weight)
    if memory.contents is None or not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
        memory.contents = object()
        with suppress(RuntimeError):  # memory that cannot be marked, such as pinned, always counts as written
            torch._lazy_clone(weight)
    version = 0 if weight.is_inference() else weight._version
    return memory.contents, version, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


def _fresh(recipe: _Recipe, weights: Sequence[Tensor]) -> list[Tensor]:
    results = _memory(weights[0]).results
    stamps, kept = results.get(recipe, (None, []))
    if stamps == [*map(_stamp, weights)]:
        return kept
    with torch.inference_mode(False), torch.no_grad():
        made = recipe[0](*weights, *recipe[2])
        if [(each.shape, each.dtype) for each in made] != [(each.shape, each.dtype) for each in kept]:
            kept = made
        else:  # in place, since a graph may have their addresses
            for old, new in zip(kept, made, strict=True):
                old.data.copy_(new)
    results[recipe] = [*map(_stamp, weights)], kept  # taken again: a Triton launch counts as a write
    return kept
