"""What a solver itself costs: time per step on the CPU with a field that does next to nothing."""

import functools
import time
from collections.abc import Iterator

import torch

from harness import Row
from solving import libraries
from solving.libraries import Job, Run

# With dx/dt = −x, dopri5 takes 3 or 4 steps to t = 1, and about as many to t = 25 as on the paper's models.
JOBS = (
    Job("sample", "dopri5", end=25),
    Job("sample", "dopri5"),
    Job("sample", "euler", steps=128),
    Job("sample", "heun", steps=64),
    Job("sample", "rk4", steps=32),
)


def rows(repeats: int) -> Iterator[Row]:
    """Whole calls, set-up included, over their steps. The libraries take turns, so that all meet the same noise."""
    for job in JOBS:
        for batch in (1, 256):
            x = torch.randn(batch, 2, generator=torch.Generator().manual_seed(0))
            runs = _runs(job)
            steps = {name: job.steps or _adaptive_steps(name, job, x) for name in runs}
            seconds = [[_seconds(run, x) for run in runs.values()] for _ in range(repeats)]
            micros = {name: 1e6 * min(each) / steps[name] for name, *each in zip(runs, *seconds, strict=True)}
            yield {
                "solver": job.solver,
                "batch": batch,
                "steps": steps["ours"],
                **{f"{name}_us": value for name, value in micros.items()},
                **{f"over_{name}": micros["ours"] / value for name, value in micros.items() if name != "ours"},
            }


def _runs(job: Job, field: libraries.Field = lambda x, t: -x) -> dict[str, Run]:
    runs: dict[str, Run] = {
        "ours": lambda x: libraries.ours(field, job)(x),  # built anew, as `solve` does
        "torchdiffeq": libraries.torchdiffeq(field, job),
    }
    return runs | ({"torchode": libraries.torchode(field, job)} if job.solver in libraries.TORCHODE_SOLVERS else {})


def _adaptive_steps(name: str, job: Job, x: torch.Tensor) -> int:
    """Turns of the solver's loop: each library makes two calls to start, and six a step."""
    calls: list[torch.Tensor] = []
    _runs(job, functools.partial(_noted, calls))[name](x)
    return (len(calls) - 2) // 6


def _noted(calls: list[torch.Tensor], x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
    calls.append(t)
    return -x


def _seconds(run: Run, x: torch.Tensor) -> float:
    start = time.perf_counter()
    run(x)
    return time.perf_counter() - start
