"""The one face that every trained model shows to solvers."""

from torch import Tensor, nn

from fmengine.flow.objective import Objective


class VelocityField(nn.Module):
    """dx/dt as `field(x, t)` or `field(x, t, cond)`, whatever the network was trained to predict."""

    def __init__(self, network: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.network = network
        self.objective = objective
        self.time_range = objective.path.time_range
        self.prior_std = objective.path.prior_std

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        return self.objective.velocity(self.network, x, t, cond)
