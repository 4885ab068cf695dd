"""Fields for the solver's tests, most with flows or densities known in closed form."""

import math

import torch

from fmengine import load_config
from fmengine.flow import VelocityField, build_objective
from fmengine.models import build_network


class Mixture:
    """The exact velocity of the straight path from N(0, prior_std²) to a mixture of round Gaussians."""

    def __init__(self, shape=(2,), std=0.3, components=3, prior_std=1.0, dtype=torch.float32, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        self.shape, self.std, self.prior_std = shape, std, prior_std
        self.means = (1.5 * torch.randn(components, math.prod(shape), generator=generator)).to(device, dtype)

    def __call__(self, x, t):
        t = t[:, None, None]
        offsets = x.reshape(len(x), 1, -1) - t * self.means
        variance = ((1 - t) * self.prior_std) ** 2 + (t * self.std) ** 2
        shares = (-0.5 * offsets.square().sum(2, keepdim=True) / variance).softmax(1)
        stretch = (t * self.std**2 - (1 - t) * self.prior_std**2) / variance
        return (shares * (self.means + stretch * offsets)).sum(1).reshape(x.shape)

    def draw(self, count):
        generator = torch.Generator().manual_seed(1)
        noise = torch.randn(count, self.means.shape[1], generator=generator).to(self.means)
        return (self.means[torch.arange(count) % len(self.means)] + self.std * noise).view(count, *self.shape)

    def log_prob(self, x):
        each = torch.distributions.Normal(self.means.double(), self.std).log_prob(x.double().reshape(len(x), 1, -1))
        return each.sum(2).logsumexp(1) - math.log(len(self.means))


def rotation(x, t, turns):
    """Turns each point in the plane at its own rate, so that samples need different numbers of steps."""
    return turns[:, None] * torch.stack([-x[:, 1], x[:, 0]], dim=1)


def rotated(x, turns):
    return torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones_like(turns), turns))


def riccati(x, t):
    """Nonlinear and time-dependent, so that no order condition goes untested."""
    return -x * x * torch.cos(_frequencies(x) * t[:, None])


def riccati_at(x0, t):
    return 1 / (1 / x0 + torch.sin(_frequencies(x0) * t) / _frequencies(x0))


def _frequencies(x):
    """One for each column, so that the leading error terms cannot all cancel at once."""
    return 2 + 3 * torch.arange(x.shape[1]).to(x)


def tiny_field(*overrides):
    """Our U-Net, trainable, with no layer left at zero."""
    config = load_config("tiny", overrides=list(overrides))
    torch.manual_seed(0)
    network = build_network(config)
    for weight in network.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.01)
    return VelocityField(network, build_objective(config.flow))


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2), dtype=dtype)
