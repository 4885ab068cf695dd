"""What a field holds on to: its weights, and the Python values that a captured graph would freeze."""

import functools
import gc
import numbers
import types
from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_MOST_OBJECTS = 200_000  # a U-Net has thousands; a closure over a data set may have millions
_VALUES = (str, numbers.Number)


def reachable(root: object) -> Iterator[object]:
    """The tensors, numbers and strings in a callable's attributes, closure and globals, nearest first.

    Ends with an object that equals no other if there are too many to list.
    """
    seen: set[int] = set()
    queue = deque([root])
    for _ in range(_MOST_OBJECTS):
        if not queue:
            return
        item = queue.popleft()
        if isinstance(item, (Tensor, *_VALUES)):
            yield item
        elif item is not None and id(item) not in seen:
            seen.add(id(item))
            queue.extend(_children(item))
    yield object()


def fingerprint(field: object) -> list[object]:
    """Changes when a weight is written, moved or replaced, or when a setting such as `training` changes."""
    return [_identity(item) if isinstance(item, Tensor) else item for item in reachable(field)]


def _identity(tensor: Tensor) -> tuple[int, int, int]:
    has_memory = tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return id(tensor), tensor.data_ptr() if has_memory else 0, 0 if tensor.is_inference() else tensor._version


def _children(item: object) -> Iterable[object]:
    if isinstance(item, dict):
        return item.values()
    if isinstance(item, list | tuple | set | deque):
        return item
    if isinstance(item, type | types.ModuleType):
        return ()
    if isinstance(item, types.FunctionType):
        named = (item.__globals__.get(name) for name in item.__code__.co_names)
        # Following global functions too would lead through every library that they call.
        variables = (value for value in named if not isinstance(value, types.FunctionType))
        return (*variables, *(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__)
    if isinstance(item, types.CellType):
        return gc.get_referents(item)  # unlike cell_contents, this allows for a variable not yet assigned
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    # Dropping what is empty here spares a visit to each of a module's dozen tables of hooks.
    return [
        value for value in getattr(item, "__dict__", {}).values() if not (isinstance(value, dict | set) and not value)
    ]
