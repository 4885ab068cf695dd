"""Closed forms that tests in several folders compare with."""

import math

import torch


class Mixture:
    """Isotropic Gaussians as the data. Every marginal along a path is then a mixture too."""

    def __init__(self, path):
        self.path = path
        self.means = torch.tensor([[-1.0, 0.5], [0.8, -0.3], [0.2, 1.2]], dtype=torch.float64)
        self.stds = torch.tensor([0.3, 0.5, 0.4], dtype=torch.float64)
        self.weights = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)

    def draw(self, count, generator):
        which = torch.multinomial(self.weights, count, replacement=True, generator=generator)
        return self.means[which] + self.stds[which, None] * torch.randn(count, 2, generator=generator).double()

    def _components(self, x, t):
        c = self.path(t.double())
        alpha, sigma = c.alpha[:, None], c.sigma[:, None]
        variance = (alpha * self.stds) ** 2 + sigma**2
        offset = x.double()[:, None] - alpha[..., None] * self.means
        log_joint = self.weights.log() - offset.square().sum(-1) / (2 * variance) - torch.log(2 * math.pi * variance)
        return log_joint, offset / variance[..., None], alpha, sigma

    def log_prob(self, x, t):
        return self._components(x, t)[0].logsumexp(1)

    def posterior_ends(self, x, t):
        """E[x0 | x_t] and E[x1 | x_t]."""
        log_joint, whitened, alpha, sigma = self._components(x, t)
        share = log_joint.softmax(1)[..., None]
        x1 = self.means + (alpha * self.stds**2)[..., None] * whitened
        return sigma * (share * whitened).sum(1), (share * x1).sum(1)

    def network(self, prediction):
        """What a perfectly trained network would output."""

        def predict(x, t):
            c = self.path(t.double())
            if self.path.prior_std != 1:
                x = x * torch.hypot(c.alpha, c.sigma)[:, None]
            x0, x1 = self.posterior_ends(x, t)
            velocity = c.d_alpha[:, None] * x1 + c.d_sigma[:, None] * x0
            return {"velocity": velocity, "noise": x0, "score": -x0 / c.sigma[:, None], "data": x1}[prediction]

        return predict
