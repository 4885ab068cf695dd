"""The picture of a 2-D model: its exact density on the way from noise to data, and its trajectories."""

from pathlib import Path

import torch
from torch import Tensor

from fmengine.evaluation.plots import PLANE_LIMIT, plot_plane
from fmengine.evaluation.sampling import Sampler
from fmengine.flow import VelocityField
from fmengine.ode import log_likelihood, solve

_SIDE = 56
_TRAJECTORIES = 150
_SHARES = (1 / 3, 2 / 3, 1.0)


class _StoppedEarly:
    """The same flow, with its data end moved back."""

    def __init__(self, field: VelocityField, end: float) -> None:
        self._field, self.time_range, self.prior_std = field, (field.time_range[0], end), field.prior_std

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        return self._field(x, t)


def draw_plane(sampler: Sampler, file: Path) -> None:
    field = sampler.field
    centres = ((torch.arange(_SIDE, device=sampler.device) + 0.5) / _SIDE * 2 - 1) * PLANE_LIMIT
    points = torch.cartesian_prod(centres, centres).flip(1)
    start, end = field.time_range
    densities = {}
    for t in (start + share * (end - start) for share in _SHARES):
        log_prob = log_likelihood(_StoppedEarly(field, t), points, "exact", atol=1e-3, rtol=1e-3).log_prob
        densities[t] = log_prob.exp().view(_SIDE, _SIDE).cpu()
    frames = solve(field, sampler.start(range(_TRAJECTORIES)).x0, "midpoint", nfe=100, trajectory=True).trajectory
    assert frames is not None
    plot_plane(densities, frames.cpu(), file)
