"""`sample --log-prob`: each sample's log p, from the solve that draws it."""

from dataclasses import replace

from fmengine.evaluation.likelihood import choose_trace
from fmengine.evaluation.runtime import Report, default_batch_size
from fmengine.evaluation.sampler import Drawn, Request, Sampler, Setting
from fmengine.ode import DensityIntegrator
from fmengine.ode.solve import Driver
from fmengine.store import TrainedField


class DensitySampler(Sampler):
    """The density is that of the field which is solved, so with guidance it is the guided one."""

    takes_fitted_solvers = False

    def __init__(self, field: TrainedField, request: Request, batch_size: int | None = None) -> None:
        super().__init__(field, request, batch_size)
        self.batch_size = batch_size or default_batch_size(self.config, self.device, backward=True)

    def integrator(self, setting: Setting, count: int) -> DensityIntegrator:  # type: ignore[override]
        options = {name: getattr(setting.options, name) for name in ("solver", "nfe", "atol", "rtol", "shift")}
        trace, slots = choose_trace(self.field, None, 1), min(self.batch_size, count)
        return DensityIntegrator(self.velocity, trace, seed=self.request.seed, batch_size=slots, **options)

    def solve(self, integrator: Driver, chunk: range, report: Report | None = None) -> Drawn:
        assert isinstance(integrator, DensityIntegrator)
        start = self.start(chunk)
        solution = integrator(start.x0, start.cond, report, start.indices)
        assert solution.log_prob is not None
        log_prob = solution.log_prob[solution.ok].cpu().double() + self.field.space.log_determinant
        return replace(self.drawn(start, solution), log_prob=log_prob)
