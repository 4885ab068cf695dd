"""What a network may predict at x_t = α·x1 + σ·x0, and the velocity that follows from each."""

from typing import Literal

from torch import Tensor

from fmengine.flow.paths import Coefficients

Prediction = Literal["velocity", "noise", "score", "data"]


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


def to_velocity(prediction: Prediction, c: Coefficients, x: Tensor, output: Tensor) -> Tensor:
    """Each target is linear in (x0, x1) given x, so the same map takes its posterior mean to the marginal field."""
    match prediction:
        case "velocity":
            return output
        case "data":
            rate = c.d_sigma / c.sigma
            return rate * x + (c.d_alpha - c.alpha * rate) * output
    rate = c.d_alpha / c.alpha
    on_noise = c.d_sigma - c.sigma * rate
    return rate * x + (on_noise if prediction == "noise" else -c.sigma * on_noise) * output
