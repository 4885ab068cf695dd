"""Random numbers as a pure function of (seed, stream, step, index).

A sample's draws do not depend on its batch, rank or device, so resuming or regrouping a job needs no saved
generator. Each sample has a 64-bit key, and its n-th number is SplitMix64's n-th output from that key.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

# SplitMix64's constants as signed integers: torch's int64 arithmetic wraps just as uint64's does.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_BITS = 23  # so that (integer + 1/2) / 2**_BITS is exact in float32


def keys(seed: int, stream: str, step: int, indices: Tensor) -> Tensor:
    """One int64 key for each index. `stream` names the purpose, and keeps it independent of all others."""
    digest = hashlib.blake2b(f"{seed}/{stream}/{step}".encode(), digest_size=8).digest()
    return _mix(indices.long() * _INCREMENT + int.from_bytes(digest, "little", signed=True))


def uniform(keys: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Float32 [N, *shape], strictly between 0 and 1."""
    count = math.prod(shape)
    counters = torch.arange(1, (count + 1) // 2 + 1, device=keys.device) * _INCREMENT
    halves = _mix(keys[:, None] + counters).view(torch.int32)[:, :count]
    return (halves & (2**_BITS - 1)).float().add_(0.5).mul_(2.0**-_BITS).view(len(keys), *shape)


def normal(keys: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Float32 [N, *shape], standard normal by the inverse distribution function."""
    return uniform(keys, shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def signs(keys: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Float32 [N, *shape], each −1 or 1."""
    return uniform(keys, shape).sub_(0.5).sign_()


def _mix(state: Tensor) -> Tensor:
    """SplitMix64's finaliser, in place."""
    for shift, multiplier in _ROUNDS:
        _xor_shift(state, shift).mul_(multiplier)
    return _xor_shift(state, 31)


def _xor_shift(state: Tensor, shift: int) -> Tensor:
    # torch shifts signed integers arithmetically; the mask clears the copied sign bits.
    return state.bitwise_xor_((state >> shift).bitwise_and_(2 ** (64 - shift) - 1))
