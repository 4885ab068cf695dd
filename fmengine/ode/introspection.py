"""What a field holds on to: its weights, and the Python values that a captured graph would freeze."""

import functools
import gc
import numbers
import types
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

_MOST_OBJECTS = 200_000  # a U-Net has thousands; a closure over a data set may have millions
_MOST_ARRAY_BYTES = 2**20
_LEAVES = (Tensor, str, int, float, type(None), type, types.ModuleType, np.ndarray)
_COLLECTIONS = (dict, list, tuple, set, deque)


def reachable(root: object) -> Iterator[object]:
    """The objects in a callable's attributes, closure and globals, and in theirs, nearest first."""
    seen: set[int] = set()
    queue = deque([root])
    for _ in range(_MOST_OBJECTS):
        if not queue:
            return
        yield (item := queue.popleft())
        if not isinstance(item, _LEAVES) and id(item) not in seen:
            seen.add(id(item))
            queue.extend(_children(item))


def fingerprint(field: object) -> list[object]:
    """Changes when a weight is written, moved or replaced, or when a setting such as `training` changes.

    A field that holds too much to look through gets one that equals no other.
    """
    marks = [_mark(item) for item in reachable(field)]
    return marks if len(marks) < _MOST_OBJECTS else [object()]


def _mark(item: object) -> object:
    if isinstance(item, Tensor):
        has_memory = item.layout == torch.strided and type(item).__torch_dispatch__ is Tensor.__torch_dispatch__
        return id(item), item.data_ptr() if has_memory else 0, 0 if item.is_inference() else item._version
    if isinstance(item, _COLLECTIONS):
        return len(item)
    if isinstance(item, np.ndarray) and item.nbytes <= _MOST_ARRAY_BYTES:
        return item.tobytes()
    return item if isinstance(item, str | numbers.Number) else id(item)


def _children(item: object) -> Iterable[object]:
    if isinstance(item, _COLLECTIONS):
        return item.values() if isinstance(item, dict) else item
    if isinstance(item, types.FunctionType):
        named = (item.__globals__.get(name) for name in item.__code__.co_names)
        # Following every global function would lead through each library that the field calls.
        near = (
            each for each in named if not isinstance(each, types.FunctionType) or each.__module__ == item.__module__
        )
        return (*near, *(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__)
    if isinstance(item, types.CellType):
        return gc.get_referents(item)  # unlike cell_contents, this allows for a variable not yet assigned
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    code = getattr(type(item), "forward" if isinstance(item, torch.nn.Module) else "__call__", None)
    # Dropping what is empty here spares a visit to each of a module's dozen tables of hooks.
    values = [each for each in getattr(item, "__dict__", {}).values() if not isinstance(each, _COLLECTIONS) or each]
    return [*values, code] if isinstance(code, types.FunctionType) else values
