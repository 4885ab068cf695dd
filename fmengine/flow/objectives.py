"""A training method: a path, what the network predicts, a loss weight and a distribution of t."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fmengine import rng
from fmengine.config import FlowConfig
from fmengine.flow.paths import Coefficients, DiscretePath, FormulaPath, OTPath, Path, VEPath, VPPath

Predictor = Callable[..., Tensor]
Prediction = Literal["velocity", "noise", "score", "data", "v"]

NOISE_FLOOR = 0.05
"""The noise, as a share of the data's size, below which a prediction of the data counts for less and less."""
_RARE = 3.72  # one normal number in 10,000 is larger


def target(prediction: Prediction, c: Coefficients, x0: Tensor, x1: Tensor) -> Tensor:
    """The regression target, given both ends. For the velocity this is Eq. 15 at x_t."""
    match prediction:
        case "velocity":
            return c.d_alpha * x1 + c.d_sigma * x0
        case "noise":
            return x0
        case "score":
            return -x0 / c.sigma
        case "data":
            return x1
        case "v":  # Salimans and Ho's, for a path with α² + σ² = 1
            return c.alpha * x0 - c.sigma * x1


def to_velocity(prediction: Prediction, c: Coefficients, x: Tensor, output: Tensor) -> Tensor:
    """Each target is linear in (x0, x1) given x, so the same map takes its posterior mean to the marginal field."""
    match prediction:
        case "velocity":
            return output
        case "v":
            return (c.alpha * c.d_sigma - c.sigma * c.d_alpha) * output
        case "data":
            rate = c.d_sigma / c.sigma
            return rate * x + (c.d_alpha - c.alpha * rate) * output
    rate = c.d_alpha / c.alpha
    on_noise = c.d_sigma - c.sigma * rate
    return rate * x + (on_noise if prediction == "noise" else -c.sigma * on_noise) * output


def velocity_from_data(c: Coefficients, x: Tensor, output: Tensor) -> Tensor:
    """The field of a network that predicts the data, finite up to σ = 0.

    The noise that `output` implies is (x − α·output)/σ, so near the data its errors would grow without bound. Below
    the floor that estimate is scaled by (σ/floor)², which is how the true one falls for data with a smooth density,
    and the data's estimate moves towards x/α to match. The loss is on the true velocity, so its optimum is the exact
    field at every t. Above the floor, the best output is the posterior mean of the data.
    """
    spread = torch.maximum(c.sigma, NOISE_FLOOR * c.alpha)
    to_data = (1 - (c.sigma / spread).square()) / c.alpha.clamp(min=torch.finfo(x.dtype).tiny)
    rate = c.d_alpha * to_data + c.d_sigma * c.sigma / spread.square()
    return torch.addcmul(rate * x, c.d_alpha - c.alpha * rate, output)


@dataclass(frozen=True)
class Objective:
    path: Path
    prediction: Prediction = "velocity"
    weight: Callable[[Coefficients], Tensor] | None = None
    logit_normal: tuple[float, float] | None = None
    """Mean and standard deviation of logit(t); None draws t uniformly."""
    through_data: bool = False
    """Whether the network gives the data, from which the predicted velocity follows."""

    def __call__(self, network: Predictor, x0: Tensor, x1: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        """Eq. 14 for each sample, as a mean over its elements."""
        c = self._coefficients(t, x1)
        output = self._predict(network, c.alpha * x1 + c.sigma * x0, t, cond, c)
        error = (output - target(self.prediction, c, x0, x1)).square().flatten(1).mean(1)
        return error if self.weight is None else error * self.weight(c).flatten()

    def velocity(self, network: Predictor, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        if self.prediction == "velocity" and self.path.prior_std == 1 and not self.through_data:
            return _call(network, x, t, cond)  # saves a dozen tiny launches an evaluation
        c = self._coefficients(t, x)
        return to_velocity(self.prediction, c, x, self._predict(network, x, t, cond, c))

    @property
    def trained_range(self) -> tuple[float, float]:
        """Fewer than one training sample in 10,000 has its t below this range, and as few above."""
        start, end = self.path.time_range
        if not self.logit_normal:
            return start, end
        mean, std = self.logit_normal
        low, high = (start + (end - start) * (1 + math.tanh((mean + z * std) / 2)) / 2 for z in (-_RARE, _RARE))
        return low, high

    def draw_time(self, keys: Tensor, uniform: bool = False, strata: tuple[Tensor, int] | None = None) -> Tensor:
        """With `strata`, (indices, batch size), sample i draws from the i-th of that many equally likely intervals."""
        share = rng.uniform(keys).double()
        if strata:
            share = (strata[0] + share) / strata[1]
        if self.logit_normal and not uniform:
            mean, std = self.logit_normal
            share = torch.sigmoid(mean + std * math.sqrt(2) * torch.erfinv(2 * share - 1))
        start, end = self.path.time_range
        return (start + (end - start) * share.clamp(max=1 - 2**-24)).float()  # σ may be 0 at exactly 1

    def _coefficients(self, t: Tensor, like: Tensor) -> Coefficients:
        exact = torch.stack(self.path(t.double()))
        return Coefficients(*exact.to(like.dtype).view(4, -1, *[1] * (like.ndim - 1)))

    def _predict(self, network: Predictor, x: Tensor, t: Tensor, cond: Tensor | None, c: Coefficients) -> Tensor:
        # An exploding path still shows the network unit-sized inputs.
        seen = x if self.path.prior_std == 1 else x / torch.hypot(c.alpha, c.sigma)
        output = _call(network, seen, self.path.network_time(t), cond)
        return velocity_from_data(c, x, output) if self.through_data else output


def _call(network: Predictor, x: Tensor, t: Tensor, cond: Tensor | None) -> Tensor:
    output = network(x, t) if cond is None else network(x, t, cond)
    return output.to(x.dtype)


def build_objective(config: FlowConfig) -> Objective:
    time = (config.logit_mean, config.logit_std) if config.time_distribution == "logit-normal" else None
    return replace(_method(config), logit_normal=time, through_data=config.prediction == "data")


def _method(config: FlowConfig) -> Objective:
    match config.method:
        case "fm-ot":
            return Objective(OTPath(config.sigma_min))
        case "fm-diffusion":
            return Objective(VPPath())
        case "score-matching":
            return Objective(VPPath(), "score", lambda c: c.sigma.square())
        case "scoreflow":
            return Objective(VPPath(), "score", lambda c: 2 * c.d_alpha / c.alpha)  # β(1 − t)
        case "ddpm":
            return Objective(DiscretePath(config.betas) if config.betas else VPPath(), config.ddpm_prediction)
        case "fm-ve":
            # This path's velocity is σ'·noise, and σ' spans four decades: predict the unit-sized factor.
            return Objective(VEPath(*config.ve_sigma_range), "noise")
        case "fm-custom":
            return Objective(FormulaPath(str(config.mu), str(config.sigma)))
