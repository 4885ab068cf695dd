"""The one face that every trained model shows to solvers, with guidance or without."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from fmengine.flow.conditions import Condition
from fmengine.flow.objectives import Objective


class VelocityField(nn.Module):
    """dx/dt as `field(x, t)` or `field(x, t, cond)`, whatever the network was trained to predict."""

    capturable = False
    kernels = "auto"

    def __init__(self, network: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.network = network
        self.objective = objective
        self.time_range = objective.path.time_range
        self.prior_std = objective.path.prior_std

    def scope(self) -> AbstractContextManager[None]:
        """What a solver holds while it calls the field and takes its gradient."""
        return nullcontext()

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        return self.objective.velocity(self.network, x, t, cond)


class DerivedField(nn.Module):
    """A field made from another, which a solver treats as it does that one."""

    def __init__(self, field: "VelocityField | DerivedField") -> None:
        super().__init__()
        self.field = field
        self.time_range: tuple[float, float] = field.time_range
        self.prior_std: float = field.prior_std
        self.capturable: bool = field.capturable
        self.kernels: str = field.kernels

    def scope(self) -> AbstractContextManager[None]:
        return self.field.scope()

    def forward(self, x: Tensor, t: Tensor, *cond: Tensor) -> Tensor:
        return self.field(x, t, *cond)


class GuidedField(DerivedField):
    """Classifier-free guidance (Ho and Salimans), limited to an interval of t (Kynkäänniemi et al.).

    v = v(none) + scale·(v(cond) − v(none)) inside the interval, and v(cond) outside it. Both halves go through the
    network as one batch of a fixed shape, so a step replays as one CUDA graph.
    """

    evaluations_per_call = 2

    def __init__(
        self, field: VelocityField, condition: Condition, scale: float, interval: tuple[float, float] = (0.0, 1.0)
    ) -> None:
        super().__init__(field)
        self.condition, self.scale, self.interval = condition, scale, interval

    def forward(self, x: Tensor, t: Tensor, *cond: Tensor) -> Tensor:
        both = torch.cat([*cond, self.condition.dropped(*cond)])
        told, untold = self.field(torch.cat([x, x]), torch.cat([t, t]), both).chunk(2)
        return _extrapolated(untold, told, t, self.scale, self.interval)


class AutoguidedField(DerivedField):
    """Guidance by a worse model of the same data (Karras et al., arXiv 2406.02507), which needs no labels.

    v = v_guide + scale·(v − v_guide) inside the interval, and v outside it. Both are given the same condition.
    """

    evaluations_per_call = 2

    def __init__(
        self, field: VelocityField, guide: VelocityField, scale: float, interval: tuple[float, float] = (0.0, 1.0)
    ) -> None:
        super().__init__(field)
        self.guide, self.scale, self.interval = guide, scale, interval
        self.capturable = field.capturable and guide.capturable

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self.field.scope(), self.guide.scope():
            yield

    def forward(self, x: Tensor, t: Tensor, *cond: Tensor) -> Tensor:
        worse = self.guide(x if self.capturable else x.clone(), t, *cond)  # a user's network may overwrite x
        return _extrapolated(worse, self.field(x, t, *cond), t, self.scale, self.interval)


def _extrapolated(worse: Tensor, better: Tensor, t: Tensor, scale: float, interval: tuple[float, float]) -> Tensor:
    scales = torch.where((t >= interval[0]) & (t <= interval[1]), scale, 1.0).to(better.dtype)
    return torch.lerp(worse, better, scales.view(-1, *[1] * (better.ndim - 1)))
