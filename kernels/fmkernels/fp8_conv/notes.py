"""What a norm and the FP8 convolutions beside it tell one another, so that neither reads a tensor only to learn it.

Autograd has no place for such by-products, so they are filed under the tensor that they describe. A note is lost if it
is copied or written to, and its reader then makes the pass itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_left = WeakTensorKeyDictionary()  # not attributes, which would be saved with the tensor


class Notes(NamedTuple):
    peaks: Tensor | None = None
    """On a gradient: for each sample, at least its largest magnitude."""
    rounded: tuple[Tensor, Tensor] | None = None
    """On a gradient: itself in e4m3, and each sample's scale."""
    remake: tuple[Callable[..., Tensor], Tensor, Tensor] | None = None
    """On a norm's valueless output: (f, a, b), where f(a, b, the output's gradient) gives the rounded values."""
    sums: Any = None
    """On that gradient: the norm's first backward pass, which f made on the way."""


def leave(tensor: Tensor, notes: Notes) -> None:
    if not tensor.is_inference():  # writes to those leave no trace
        _left[tensor] = tensor._version, notes


def read(tensor: Tensor) -> Notes:
    if torch.compiler.is_compiling() or tensor not in _left:
        return Notes()
    version, notes = _left[tensor]
    return notes if version == tensor._version else Notes()
