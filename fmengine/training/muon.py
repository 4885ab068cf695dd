"""Muon (Jordan et al., 2024) on ZeRO's flat shards.

DeepSpeed's own Muon orthogonalises before it clips and before it knows whether another rank overflowed, and takes no
4-D weight at stage 1 in bf16. This one is an ordinary optimiser, so it sees only a clipped, finite, averaged gradient.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fmengine.training.shards import Shards

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAM_RMS = 0.2  # the usual size of Adam's update, so that the two learning rates mean about the same


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of each of [N, rows, columns] towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).to(dtype)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Adam):
    """Adam, but for groups with a `muon_momentum`, which keep their momentum as `exp_avg`."""

    def attach(self, shards: Shards, dtype: torch.dtype) -> None:
        """Say where the matrices lie, once DeepSpeed has flattened them, and the precision of their products."""
        self._shards = shards
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for master in group["params"] if "muon_momentum" in group else ():
                self._update(master, group["lr"], group["muon_momentum"])
                master.grad = None  # so that Adam passes it by
        super().step()

    def _update(self, master: Tensor, learning_rate: float, beta: float) -> None:
        assert master.grad is not None
        momentum = self.state[master]["exp_avg"].lerp_(master.grad, 1 - beta)
        nesterov = master.grad.lerp_(momentum, beta)
        # Matrices of one shape share their launches.
        by_shape = defaultdict(list)
        for fragment, whole in self._shards.completed(master, nesterov):
            by_shape[whole.flatten(1).shape].append((fragment, whole.flatten(1)))
        for shape, members in by_shape.items():
            updates = orthogonalise(torch.stack([matrix for _, matrix in members]), self._dtype)
            size = learning_rate * _ADAM_RMS * max(shape) ** 0.5
            for (fragment, _), update in zip(members, updates, strict=True):
                fragment.in_shard(master).sub_(fragment.in_parameter(update.contiguous()).to(master.device), alpha=size)
