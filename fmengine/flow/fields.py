"""The one face that every trained model shows to solvers, with guidance or without."""

from contextlib import AbstractContextManager, nullcontext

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
        inside = (t >= self.interval[0]) & (t <= self.interval[1])
        scale = torch.where(inside, self.scale, 1.0).to(x.dtype)
        return torch.lerp(untold, told, scale.view(-1, *[1] * (x.ndim - 1)))
