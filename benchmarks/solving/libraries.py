"""One solve in each library, behind one face."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmengine.evaluation.likelihood import FAST_TOLERANCE
from fmengine.evaluation.runtime import DEFAULT_TOLERANCE
from fmengine.ode import Integrator, LikelihoodEstimator

Field = Callable[[Tensor, Tensor], Tensor]
Run = Callable[[Tensor], float]  # solves from x, and returns the evaluations that a sample cost

TOLERANCES = {"sample": DEFAULT_TOLERANCE, "likelihood": FAST_TOLERANCE}  # the commands' defaults
TORCHODE_SOLVERS = {"euler": "Euler", "heun": "Heun", "dopri5": "Dopri5"}


@dataclass(frozen=True)
class Job:
    task: str  # "sample" or "likelihood"
    solver: str
    steps: int | None = None  # None for dopri5
    end: float = 1.0

    @property
    def tolerances(self) -> dict[str, float]:
        return dict.fromkeys(("atol", "rtol"), TOLERANCES[self.task])

    @property
    def torchdiffeq_method(self) -> str:
        return "heun2" if self.solver == "heun" else self.solver


def ours(field: Field, job: Job, graphs: bool | None = None) -> Run:
    options: dict[str, Any] = {"solver": job.solver, "steps": job.steps, "graphs": graphs, **job.tolerances}
    if job.task == "sample":
        solver: Any = Integrator(field, time_range=(0, job.end), **options)
    else:
        solver = LikelihoodEstimator(field, **options)

    def run(x: Tensor) -> float:
        if x.is_cuda and solver.graphs is None:
            solver.warm_up(x)
        nfe = solver(x).nfe.sum().item() / len(x)
        if x.is_cuda and graphs is None and solver.graphs.eager_reason:
            warnings.warn(f"Timed without CUDA graphs: {solver.graphs.eager_reason}", stacklevel=1)
        return nfe

    return run


def _counting(solve: Callable[..., None]) -> Callable[[Field, Job], Run]:
    """These libraries evaluate the whole batch until its last sample is done, so a call is an evaluation of each."""

    def build(field: Field, job: Job) -> Run:
        def run(x: Tensor) -> float:
            calls = 0

            def counted(x: Tensor, t: Tensor) -> Tensor:
                nonlocal calls
                calls += 1
                return field(x, t)

            with torch.no_grad():
                solve(counted, job, x)
            return calls

        return run

    return build


@_counting
def torchdiffeq(field: Field, job: Job, x: Tensor) -> None:
    from torchdiffeq import odeint

    options = {"step_size": job.end / job.steps} if job.steps else None
    ends = x.new_tensor([0, job.end])
    odeint(lambda t, x: field(x, t), x, ends, method=job.torchdiffeq_method, options=options, **job.tolerances)


@_counting
def flow_matching(field: Field, job: Job, x: Tensor) -> None:
    from flow_matching.solver import ODESolver

    solver = ODESolver(lambda x, t: field(x, t.expand(len(x))))
    options = {"step_size": job.steps and 1 / job.steps, "method": job.torchdiffeq_method, **job.tolerances}
    if job.task == "sample":
        solver.sample(x, time_grid=x.new_tensor([0, 1]), **options)
    else:
        solver.compute_likelihood(
            x, lambda z: -0.5 * z.square().flatten(1).sum(1), time_grid=x.new_tensor([1, 0]), **options
        )


@_counting
def torchode(field: Field, job: Job, x: Tensor) -> None:
    import torchode as to

    shape, flat = x.shape, x.flatten(1)
    ends = [0, job.end]
    if job.task == "likelihood":
        term = to.ODETerm(_with_divergence(field, torch.randn_like(x).sign()))
        flat, ends = torch.cat([flat, torch.zeros_like(flat[:, :1])], dim=1), ends[::-1]
    elif x.ndim == 2:
        term = to.ODETerm(lambda t, y: field(y, t))
    else:
        term = to.ODETerm(lambda t, y: field(y.view(shape), t).flatten(1))
    start, end = (x.new_full((len(x),), t) for t in ends)
    controller = to.FixedStepController() if job.steps else to.IntegralController(term=term, **job.tolerances)
    solver = to.AutoDiffAdjoint(getattr(to, TORCHODE_SOLVERS[job.solver])(term=term), controller)
    solver.solve(to.InitialValueProblem(flat, start, end), dt0=(end - start) / job.steps if job.steps else None)


def _with_divergence(field: Field, probe: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """torchode has no likelihood of its own, and takes its state as one flat row a sample."""

    def derivative(t: Tensor, state: Tensor) -> Tensor:
        x = state[:, :-1].reshape(probe.shape).detach().requires_grad_()
        with torch.enable_grad():
            velocity = field(x, t)
        (gradient,) = torch.autograd.grad(velocity, x, probe)
        return torch.cat([velocity.flatten(1), (gradient * probe).flatten(1).sum(1, keepdim=True)], dim=1)

    return derivative
