"""Finds out, from an ordinary eager run, whether the same work could be captured in a CUDA graph.

Asking first matters: some mistakes capture without complaint and replay wrongly, and a capture that does fail leaves
CUDA's random generator and allocator in a doubtful state.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class Audit(TorchDispatchMode):
    """Runs every op as usual, and keeps in `obstacle` the first reason why one could not be replayed."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.obstacle: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or a compiled field would run uncompiled here, and the audit would pass judgement on other code."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.obstacle is None and (fault := self._fault(func, args, kwargs or {}, result)):
            self.obstacle = f"{func} {fault}"
        return result

    def _fault(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> str | None:
        if not isinstance(op, torch._ops.OpOverload):
            return "is control flow"
        name = op.overloadpacket.__name__
        if torch.Tag.data_dependent_output in op.tags or name == "_linalg_check_errors":
            return "reads a value on the host"
        if _selects_by_mask(args[1]) if name in _INDEXING else torch.Tag.dynamic_output_shape in op.tags:
            return "has a shape that depends on the data"
        if torch.Tag.nondeterministic_seeded in op.tags and _dropout(op, args, kwargs) != 0:
            return "draws random numbers"
        if self._moves_data(name, [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]):
            return "copies data to or from the host"
        return None

    def _moves_data(self, name: str, tensors: list[Tensor]) -> bool:
        elsewhere = [tensor for tensor in tensors if tensor.device != self._device]
        if len(elsewhere) == len(tensors):
            return False
        # `lift_fresh` is all that shows of torch.tensor(..., device=...).
        if name == "lift_fresh":
            return True
        # A scalar on the host reaches any other op by value.
        return any(name in ("copy_", "_to_copy") or (tensor.ndim > 0 and tensor.numel() > 0) for tensor in elsewhere)


def _selects_by_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _dropout(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> float | None:
    """Attention is tagged as random even when it drops nothing. None for an op with no such argument."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.name == "dropout_p":
            return args[position] if position < len(args) else kwargs.get("dropout_p", 0.0)
    return None
