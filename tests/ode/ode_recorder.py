"""A stand-in for CUDA graphs on the CPU, with the properties that make real ones go wrong.

A capture changes no memory and forbids host reads. A replay runs no Python of the captured code: it repeats the same
ops, with the same scalars, on the same addresses.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def addresses(tree):
    """Aliases that stay with the memory even if the tensor is later pointed elsewhere."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        for position, argument in enumerate(func._schema.arguments):
            if argument.is_write:
                target = args[position] if position < len(args) else kwargs[argument.name]
                self.overwritten.append((target.detach(), target.clone()))
        result = func(*args, **kwargs)
        self.calls.append((func, *addresses((args, kwargs, result))))
        return result

    def undo(self):
        for target, old in reversed(self.overwritten):
            target.copy_(old)

    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and not old._is_zerotensor():  # forward-mode AD's, with no memory
                    old.copy_(new)


class StandInRecorder:
    def warm_up(self, work):
        work()

    def crowded(self):
        return False

    def capture(self, work):
        tape = Tape()
        try:
            with tape:
                work()
        finally:
            tape.undo()
        return tape.replay
