"""A flow map in a network of one time: the jumps that a student makes, and what it is asked for each.

Sampling in a few steps makes few different jumps: the whole way, its halves, their halves. Each is named to the network
by a time of its own, inside it. So any network is a flow map as it stands, with no second time and no new weight.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.flow.fields import DerivedField, VelocityField
from fmengine.flow.objectives import Objective, Predictor
from fmengine.flow.paths import Path

# The share of a jump at which its time lies. Nearer its start the network begins more like its teacher, and further on
# the jumps are easier to tell apart. Stored students depend on it.
_NAMED_AT = 0.25
_FLAT = 0.01  # a contrast below this counts as none, which keeps the root's slope finite


class Jumps:
    """Jump 0 goes from noise to data, and jumps 2j + 1 and 2j + 2 are the halves of jump j.

    With m = α + σ, every path is the OT path in y = x/m and r = α/m. Jumps are measured in r, and each is an Euler step
    of y along the velocity that the network gives at the jump's time. Whatever the network was trained to predict, its
    output then keeps its size, and no jump divides by the α of pure noise.
    """

    def __init__(self, objective: Objective, most: int, device: torch.device | str = "cpu") -> None:
        self._objective, self.most, path = objective, most, objective.path
        lengths = [most >> level for level in range(most.bit_length())]
        spans = [(first, first + length) for length in lengths for first in range(0, most, length)]
        first, last = torch.tensor(spans).T
        self.knots = _times_at(path, torch.arange(most + 1) / most)
        """The times at which the shortest jumps meet."""
        self.spans = torch.stack([first, last]).to(device)
        """[2, jumps]: the knots that each jump leaves and reaches."""

        times = _times_at(path, torch.lerp(first / most, last / most, _NAMED_AT))
        at, knots = path(times), path(self.knots)
        m, m_knots = at.alpha + at.sigma, knots.alpha + knots.sigma
        r_knots, d_r = knots.alpha / m_knots, (at.d_alpha * at.sigma - at.alpha * at.d_sigma) / m**2
        reach = m_knots[last] * (r_knots[last] - r_knots[first])
        on_velocity = reach / (m * d_r)
        on_x = (m_knots[last] - on_velocity * (at.d_alpha + at.d_sigma)) / m_knots[first]
        self._table = torch.stack([times, m / m_knots[first], on_x, on_velocity, reach]).float().to(device)

    def route(self, nfe: int) -> list[int]:
        """`nfe` jumps from noise to data. Where they cannot be equal, the shorter ones are near the noise."""
        if not 1 <= nfe <= self.most:
            raise FmengineError(
                f"This student samples in at most {self.most} evaluations, not {nfe}. Ask for fewer, sample its "
                "teacher, or distil with a larger distill.most_nfe."
            )
        route = list(range(nfe - 1, 2 * nfe - 1))  # the leaves of a heap, of which the deepest come first in time
        deepest = 2 ** (2 * nfe - 1).bit_length() // 2 - 1
        return sorted(route, key=lambda jump: jump < deepest)

    def land(self, network: Predictor, x: Tensor, jump: Tensor, cond: Tensor | None = None) -> Tensor:
        """Where each sample's jump, int64 [N], takes it."""
        row = self._table[:, jump].to(x.dtype)
        scale, on_x, on_velocity = row[1:4].view(3, -1, *[1] * (x.ndim - 1))
        return torch.addcmul(on_x * x, on_velocity, self._objective.velocity(network, scale * x, row[0], cond))

    def loss(
        self, network: Predictor, start: Tensor, end: Tensor, jump: Tensor, cond: Tensor | None, contrast: float = 0.0
    ) -> Tensor:
        """The mean squared error of each sample's average velocity, and `contrast` times that of its local contrast.

        Where a student cannot place an edge, the least squared error comes from leaving it out.
        """
        landed = self.land(network, start, jump, cond)
        error = (landed - end).square().flatten(1).mean(1)
        if contrast and end.ndim == 4 and min(end.shape[2:]) > 1:
            error = error + contrast * (_contrast(landed) - _contrast(end)).square().flatten(1).mean(1)
        return error / self._table[4, jump].square()


class JumpField(DerivedField):
    """What Euler's method follows to make a route's jumps, one a step. So they run as any solve does."""

    def __init__(self, field: VelocityField, jumps: Jumps, nfe: int) -> None:
        super().__init__(field)
        self.time_range, self._jumps = (0.0, 1.0), jumps
        self._route = torch.tensor(jumps.route(nfe), device=jumps.spans.device)

    def forward(self, x: Tensor, t: Tensor, *cond: Tensor) -> Tensor:
        steps = len(self._route)
        jump = self._route[(t * steps).round().long()]
        return (self._jumps.land(self.field.get_submodule("network"), x, jump, *cond) - x) * steps


def _contrast(images: Tensor) -> Tensor:
    """The RMS of the gradient, over the channels and 3×3 pixels."""
    corner = images[..., :-1, :-1]
    energy = ((images[..., 1:, :-1] - corner).square() + (images[..., :-1, 1:] - corner).square()).mean(1, keepdim=True)
    return (F.avg_pool2d(energy, 3, stride=1, padding=1, count_include_pad=False) + _FLAT**2).sqrt()


def _times_at(path: Path, shares: Tensor) -> Tensor:
    """When r = α/(α + σ) has come each share of its way. By bisection, since a path may be any formula."""

    def r(t: Tensor) -> Tensor:
        at = path(t)
        return at.alpha / (at.alpha + at.sigma)

    ends = torch.tensor(path.time_range, dtype=torch.float64)
    (first, last), (early, late) = r(ends), ends
    wanted = torch.lerp(first, last, shares.double())
    for _ in range(52):
        middle = (early + late) / 2
        is_short = r(middle) < wanted
        early, late = middle.where(is_short, early), late.where(is_short, middle)
    return torch.where(shares == 0, ends[0], torch.where(shares == 1, ends[1], late))
