"""What changes the weights: Adam or Muon, their schedule, and the moving average. All work on ZeRO's flat shards."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fmengine.config import TrainConfig
from fmengine.errors import FmengineError
from fmengine.training.zero import Groups, Zero

LEAST_LEARNING_RATE = 1e-8
_EMA_POWER = 8
_ALIGNMENT = 64  # elements; 128 bytes in bf16
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAM_RMS = 0.2  # the usual size of Adam's update, so that the two learning rates mean about the same


def optimizer_for(train: TrainConfig) -> Callable[[Groups], torch.optim.Optimizer]:
    options: dict[str, Any] = {"betas": (0.9, train.adam_beta2), "eps": 1e-8}
    if train.optimizer != "apex-adam":
        kind = Muon if train.optimizer == "muon" else torch.optim.Adam
        return partial(kind, fused=True, decoupled_weight_decay=train.weight_decay > 0, **options)
    try:
        import amp_C  # noqa: F401  (apex's CUDA extension, which a Python-only build lacks)
        from apex.optimizers import FusedAdam
    except ImportError:
        raise FmengineError(
            "train.optimizer=apex-adam needs NVIDIA's apex, built from source with its CUDA extensions or taken from "
            "an NGC image; the `apex` on PyPI is an unrelated package. Install it, or set train.optimizer=adam."
        ) from None
    if not torch.cuda.is_available():
        raise FmengineError("train.optimizer=apex-adam needs a GPU. Set train.optimizer=adam.")
    return partial(FusedAdam, adam_w_mode=True, **options)


def parameter_groups(train: TrainConfig, module: nn.Module, muon_matrices: list[nn.Parameter]) -> Groups:
    """Adam's without and with decay, then Muon's. `peak` is the learning rate that the schedule scales."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad and parameter.numel()]
    # ZeRO packs parameters end to end, so a 3-element bias would cost all after it their 128-bit loads.
    trained.sort(key=lambda parameter: -math.gcd(parameter.numel(), _ALIGNMENT))
    plain: dict[str, Any] = {"params": [], "peak": train.learning_rate, "weight_decay": 0.0}
    decayed: dict[str, Any] = plain | {"params": [], "weight_decay": train.weight_decay}
    muon: dict[str, Any] = decayed | {"params": [], "peak": train.muon_learning_rate}
    muon["muon_momentum"] = train.muon_momentum
    hidden = set(muon_matrices)
    for parameter in trained:
        group = muon if parameter in hidden else decayed if train.weight_decay and parameter.ndim > 1 else plain
        group["params"].append(parameter)
    return [group for group in (plain, decayed, muon) if group["params"]]


def learning_rate(train: TrainConfig, step: int, peak: float | None = None) -> float:
    """For the step counted from 0. The paper's "polynomial" is linear: up to the peak, then down at the end."""
    if step < train.warmup_steps:
        share = step / train.warmup_steps
    elif train.schedule == "constant":
        share = 1.0
    else:
        decay_steps = min(train.steps - train.warmup_steps, train.decay_share * train.steps)
        share = min(1.0, (train.steps - step) / decay_steps)
    return LEAST_LEARNING_RATE + share * ((peak or train.learning_rate) - LEAST_LEARNING_RATE)


def ema_decay(train: TrainConfig, updates: int) -> float:
    """For the update counted from 1.

    Until it reaches `train.ema_decay` this is a power-function average, in which update i of n weighs about
    (i/n)^7. It follows the last fifth of a run of any length, and keeps nothing of the initial weights.
    """
    return min(train.ema_decay, (1 - 1 / updates) ** _EMA_POWER)


class Ema:
    """The average of this rank's masters. On a GPU it runs on its own stream, beside the next forward pass."""

    def __init__(self, masters: list[Tensor]) -> None:
        self._masters = [master.detach() for master in masters]
        self._shards = [master.clone() for master in self._masters]
        self._streams = torch.get_device_module(masters[0].device)
        self._stream = self._streams.Stream()

    def update(self, decay: float) -> None:
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            for average, master in zip(self._shards, self._masters, strict=True):
                average.lerp_(master, 1 - decay)

    def settled(self) -> list[Tensor]:
        """The shards, with later device work queued behind the last update. Call before the masters change too."""
        self._streams.current_stream().wait_stream(self._stream)
        return self._shards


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
    """Muon (Jordan et al., 2024) for groups with a `muon_momentum`, kept as `exp_avg`, and Adam for the others.

    DeepSpeed's own orthogonalises before it clips and before it knows whether another rank overflowed, and takes no
    4-D weight at stage 1 in bf16. This is an ordinary optimiser, so it sees only a clipped, finite, averaged gradient.
    """

    def attach(self, zero: Zero, dtype: torch.dtype) -> None:
        """Say where the matrices lie, once DeepSpeed has flattened them, and the precision of their products."""
        self._zero = zero
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        for group in groups:
            for master in group["params"] if "muon_momentum" in group else ():
                self._update(master, group)
        # Hiding the gradients from Adam instead would lose the buffers that an offloaded optimiser reuses.
        self.param_groups = [group for group in groups if "muon_momentum" not in group]
        super().step()
        self.param_groups = groups

    def _update(self, master: Tensor, group: dict[str, Any]) -> None:
        assert master.grad is not None
        beta = group["muon_momentum"]
        momentum = self.state[master]["exp_avg"].lerp_(master.grad, 1 - beta)
        nesterov = master.grad.lerp_(momentum, beta)
        if group["weight_decay"]:
            master.mul_(1 - group["lr"] * group["weight_decay"])
        # Matrices of one shape share their launches.
        by_shape = defaultdict(list)
        for fragment, whole in self._zero.completed(master, nesterov):
            by_shape[whole.flatten(1).shape].append((fragment, whole.flatten(1)))
        for shape, members in by_shape.items():
            updates = orthogonalise(torch.stack([matrix for _, matrix in members]), self._dtype)
            size = group["lr"] * _ADAM_RMS * max(shape) ** 0.5
            for (fragment, _), update in zip(members, updates, strict=True):
                fragment.in_shard(master).sub_(fragment.in_parameter(update.contiguous()).to(master.device), alpha=size)
