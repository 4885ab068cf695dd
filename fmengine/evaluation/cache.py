"""Costly tensors kept on disk under a key that names everything they depend on."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fmengine.files import cache_folder, replacing
from fmengine.ranks import Ranks

Tensors = dict[str, Tensor]


def digest(tensors: Tensors) -> str:
    state = hashlib.sha256()
    for tensor in tensors.values():
        state.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()


def cached(kind: str, key: object, compute: Callable[[], Tensors], together: bool = False) -> Tensors:
    """`together` says that all ranks must enter `compute`, even if only some of them lack the file."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:32] + ".safetensors"
    found = None
    with suppress(OSError, SafetensorError):
        found = load_file(cache_folder(kind) / name)
    all_found = all(Ranks.connected().gather(found is not None)) if together else True
    if found is not None and all_found:
        return found
    tensors = compute()
    with suppress(OSError, SafetensorError), replacing(cache_folder(kind) / name) as draft:
        save_file(tensors, draft)  # a cache that cannot be written costs time later, not this result
    return tensors
