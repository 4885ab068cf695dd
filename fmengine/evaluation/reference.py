"""The near-exact solutions that solvers are judged against, and how straight the way to them is."""

import torch
from torch import Tensor, nn

from fmengine.evaluation.cache import Tensors, cached, digest
from fmengine.evaluation.sampling import Sampler, Start
from fmengine.evaluation.spread import Report
from fmengine.ode import Integrator

REFERENCE_NFE = 1000


class _WithOdometer(nn.Module):
    """The field on flat samples with one more coordinate, the distance travelled. No trajectory need be kept."""

    def __init__(self, field: nn.Module, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.field, self.shape, self.time_range = field, shape, field.time_range

    def forward(self, state: Tensor, t: Tensor, *cond: Tensor) -> Tensor:
        v = self.field(state[:, :-1].unflatten(1, self.shape), t, *cond).flatten(1)
        return torch.cat([v, v.norm(dim=1, keepdim=True)], dim=1)


class Reference:
    """Midpoint solutions as in the paper's Fig. 7, kept on disk a batch at a time."""

    def __init__(self, sampler: Sampler, nfe: int = REFERENCE_NFE) -> None:
        self._sampler = sampler
        self._integrator = Integrator(_WithOdometer(sampler.velocity, sampler.config.sample_shape), "midpoint", nfe=nfe)
        config, request = sampler.config, sampler.request
        guidance = request.guidance, request.guidance_interval
        self._key = digest(sampler.field.state_dict()), config.model, config.flow, guidance, nfe

    def solve(self, start: Start, report: Report | None = None) -> Tensors:
        """`x` at the data end, and `straightness`: the distance from start to end over the distance travelled."""

        def compute() -> Tensors:
            x0 = start.x0.flatten(1)
            end = self._integrator(nn.functional.pad(x0, (0, 1)), start.cond, report).x
            x, travelled = end[:, :-1], end[:, -1]
            straightness = ((x - x0).norm(dim=1) / travelled).where(travelled != 0, 1.0)
            return {"x": x.reshape(start.x0.shape).cpu().contiguous(), "straightness": straightness.cpu()}

        inputs = {"x0": start.x0} | ({} if start.cond is None else {"cond": start.cond})
        return cached("reference", (self._key, start.x0.shape, digest(inputs)), compute)
