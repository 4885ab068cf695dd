"""Gaussian probability paths x_t = α_t·x1 + σ_t·x0, from noise x0 at t = 0 to data x1 at t = 1.

The paper's mean μ_t(x1) is α_t·x1. Equation numbers are those of Lipman et al., arXiv 2210.02747.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.flow.formula import Formula

END_GAP = 1e-5
"""How far a path stops short of an end at which it is singular."""
LARGEST_LOG_NOISE = 10.2
"""−log α² at which a discrete schedule begins, at the latest. Beyond it, errors in a predicted noise grow as 1/α."""


class Coefficients(NamedTuple):
    alpha: Tensor
    sigma: Tensor
    d_alpha: Tensor
    d_sigma: Tensor


class Path(ABC):
    time_range: tuple[float, float] = (0.0, 1.0)

    @property
    def prior_std(self) -> float:
        return 1.0

    @abstractmethod
    def __call__(self, t: Tensor) -> Coefficients:
        """α, σ and their derivatives in t, each with t's shape and dtype."""

    def network_time(self, t: Tensor) -> Tensor:
        """What a network is told of t."""
        return t


@dataclass(frozen=True)
class OTPath(Path):
    """Eq. 20: straight lines at constant speed."""

    sigma_min: float = 1e-4

    def __call__(self, t: Tensor) -> Coefficients:
        one = torch.ones_like(t)
        return Coefficients(t, (1 - t) + self.sigma_min * t, one, (self.sigma_min - 1) * one)


@dataclass(frozen=True)
class VPPath(Path):
    """Eq. 18: variance-preserving diffusion, reversed in time."""

    beta_min: float = 0.1
    beta_max: float = 20.0
    time_range = (0.0, 1.0 - END_GAP)

    def __call__(self, t: Tensor) -> Coefficients:
        s = 1 - t
        beta = self.beta_min + (self.beta_max - self.beta_min) * s
        integral = (self.beta_min + beta) * s / 2
        alpha = torch.exp(-integral / 2)
        sigma = torch.sqrt(-torch.expm1(-integral))  # 1 − exp(−T) cancels to nothing near the data
        d_alpha = alpha * beta / 2
        return Coefficients(alpha, sigma, d_alpha, -alpha * d_alpha / sigma)


class DiscretePath(Path):
    """The variance-preserving path through the noise levels of a DDPM's steps. Its network is told the step.

    Any clock gives the same trajectories, so t is the one that suits the solvers: α = exp(−z²/2), with z a parabola
    in t. In a DDPM's own time, σ falls as a square root at the end, where a fixed grid then loses the most.
    """

    _BEND = 0.35  # z falls this much faster than its average at the noise, and slower at the data

    def __init__(self, betas: Sequence[float]) -> None:
        alphas = np.cumprod(1 - np.array(betas)) ** 0.5
        noisiest = -2 * math.log(max(alphas[-1], math.exp(-LARGEST_LOG_NOISE / 2)))
        self._start, self._end = math.sqrt(noisiest), math.sqrt(-2 * math.log(alphas[0]))
        self._rising = -alphas
        self._tables: dict[torch.device, Tensor] = {}

    def __call__(self, t: Tensor) -> Coefficients:
        z = self._z(t)
        rate = z * (self._start - self._end) * (1 + self._BEND * (1 - 2 * t))
        alpha, sigma = torch.exp(-z * z / 2), torch.sqrt(-torch.expm1(-z * z))
        return Coefficients(alpha, sigma, rate * alpha, -rate * alpha * alpha / sigma)

    def network_time(self, t: Tensor) -> Tensor:
        """The step that has this α, and between two steps a fraction."""
        if t.device not in self._tables:  # copied once, since a copy from the host waits for the device
            with torch.inference_mode(False):
                self._tables[t.device] = torch.tensor(self._rising, device=t.device)
        table, wanted = self._tables[t.device], -torch.exp(-self._z(t.double()).square() / 2)
        step = (torch.bucketize(wanted, table) - 1).clamp(0, len(table) - 2)
        below = table[step]
        return (step + (wanted - below) / (table[step + 1] - below)).to(t.dtype)

    def _z(self, t: Tensor) -> Tensor:
        return self._end + (self._start - self._end) * (1 - t) * (1 - self._BEND * t)


@dataclass(frozen=True)
class VEPath(Path):
    """Eq. 16: variance-exploding diffusion, with geometrically spaced noise."""

    sigma_min: float = 0.01
    sigma_max: float = 50.0

    @property
    def prior_std(self) -> float:
        return self.sigma_max

    def __call__(self, t: Tensor) -> Coefficients:
        rate = math.log(self.sigma_min / self.sigma_max)
        sigma = self.sigma_max * torch.exp(rate * t)
        return Coefficients(torch.ones_like(t), sigma, torch.zeros_like(t), rate * sigma)


class FormulaPath(Path):
    """A user's own path, as two formulas in t. Being text, it travels with a run and executes no code."""

    def __init__(self, mu: str, sigma: str) -> None:
        self._alpha, self._sigma = Formula(mu, "flow.mu"), Formula(sigma, "flow.sigma")
        ends = torch.stack(self(torch.tensor([0.0, 1.0], dtype=torch.float64, device="cpu")))
        singular_start, singular_end = (~(ends.abs() < 1 / END_GAP).all(0)).tolist()
        self.time_range = (END_GAP * singular_start, 1.0 - END_GAP * singular_end)
        along = self(torch.linspace(*self.time_range, 1001, dtype=torch.float64, device="cpu"))
        _check_joins_noise_to_data(along)
        self._prior_std = along.sigma[0].item()

    @property
    def prior_std(self) -> float:
        return self._prior_std

    def __call__(self, t: Tensor) -> Coefficients:
        (alpha, d_alpha), (sigma, d_sigma) = self._alpha(t), self._sigma(t)
        return Coefficients(alpha, sigma, d_alpha, d_sigma)


def _check_joins_noise_to_data(along: Coefficients) -> None:
    if not torch.stack(along).isfinite().all() or (along.sigma[:-1] <= 0).any():
        raise FmengineError("flow.mu and flow.sigma must be finite and smooth, and flow.sigma positive, for 0 < t < 1.")
    (alpha_0, alpha_1), (sigma_0, sigma_1) = along.alpha[[0, -1]].tolist(), along.sigma[[0, -1]].tolist()
    if abs(alpha_0) > 0.05 * sigma_0 or abs(alpha_1 - 1) > 0.01 or abs(sigma_1) > 0.1:
        raise FmengineError(
            "A path runs from noise at t = 0 (flow.mu far below flow.sigma) to data at t = 1 (flow.mu 1, flow.sigma "
            f"near 0). This one goes from ({alpha_0:.3g}, {sigma_0:.3g}) to ({alpha_1:.3g}, {sigma_1:.3g})."
        )
