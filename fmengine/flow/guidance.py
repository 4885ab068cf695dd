"""Classifier-free guidance (Ho and Salimans), limited to an interval of t (Kynkäänniemi et al.)."""

import torch
from torch import Tensor, nn

from fmengine.flow.field import VelocityField


class GuidedField(nn.Module):
    """v = v(no label) + scale·(v(label) − v(no label)) inside the interval, and v(label) outside it.

    Both halves go through the network as one batch of a fixed shape, so a step replays as one CUDA graph.
    """

    evaluations_per_call = 2

    def __init__(
        self, field: VelocityField, num_classes: int, scale: float, interval: tuple[float, float] = (0.0, 1.0)
    ) -> None:
        super().__init__()
        self.field = field
        self.no_label = num_classes
        self.scale = scale
        self.interval = interval
        self.time_range = field.time_range
        self.prior_std = field.prior_std

    def forward(self, x: Tensor, t: Tensor, cond: Tensor) -> Tensor:
        labels = torch.cat([cond, torch.full_like(cond, self.no_label)])
        labelled, unlabelled = self.field(torch.cat([x, x]), torch.cat([t, t]), labels).chunk(2)
        inside = (t >= self.interval[0]) & (t <= self.interval[1])
        scale = torch.where(inside, self.scale, 1.0).to(x.dtype)
        return torch.lerp(unlabelled, labelled, scale.view(-1, *[1] * (x.ndim - 1)))
