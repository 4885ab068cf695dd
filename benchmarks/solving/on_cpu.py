"""Two comparisons on a CPU: what a solver itself costs, and our U-Net beside torchcfm's.

The contenders take turns, so that all meet the same noise, and each is given its best time.
"""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

from fmengine.config import load_config
from harness import Row
from solving import libraries, networks
from solving.libraries import Job, Run

# With dx/dt = −x, dopri5 takes 3 or 4 steps to t = 1, and about as many to t = 25 as on the paper's models.
JOBS = (
    Job("sample", "dopri5", end=25),
    Job("sample", "dopri5"),
    Job("sample", "euler", steps=128),
    Job("sample", "heun", steps=64),
    Job("sample", "rk4", steps=32),
)
COLUMNS = 3
BATCHES = (1, 4, 16, 64)


def solver_rows(repeats: int) -> Iterator[Row]:
    """Whole calls, set-up included, over their calls of a field that does next to nothing."""
    for job in JOBS:
        for batch in (1, 256):
            x = torch.randn(batch, COLUMNS, generator=torch.Generator().manual_seed(0))
            seconds = _best_seconds(_solvers(job, lambda x, t: -x), x, repeats)
            calls = {name: _count_calls(name, job, x) for name in seconds}
            micros = {name: 1e6 * seconds[name] / calls[name] for name in seconds}
            yield {
                "solver": job.solver,
                "batch": batch,
                "evaluations": calls["ours"],
                **{f"{name}_us": value for name, value in micros.items()},
                **{f"over_{name}": micros["ours"] / value for name, value in micros.items() if name != "ours"},
            }


def network_rows(repeats: int, batches: tuple[int, ...] = BATCHES) -> Iterator[Row]:
    """`tiny` under Heun's method: ours on our solver, and torchcfm's on flow_matching's."""
    config = load_config("tiny")
    for task in ("sample", "likelihood"):
        ours, theirs = (networks.build(kind, networks.setting_for(config, task)) for kind in ("ours", "eager"))
        for batch in batches:
            steps = max(1, 8 // batch)
            job = Job(task, "heun", steps)
            runs = {"ours": libraries.ours(ours, job), "torchcfm": libraries.flow_matching(theirs, job)}
            seconds = _best_seconds(runs, torch.randn(batch, *config.sample_shape), repeats)
            rates = {f"{name}_evaluations_s": 2 * steps * batch / value for name, value in seconds.items()}
            yield {"task": task, "batch": batch, **rates, "speedup": seconds["torchcfm"] / seconds["ours"]}


def _solvers(job: Job, field: libraries.Field) -> dict[str, Run]:
    runs: dict[str, Run] = {
        "ours": lambda x: libraries.ours(field, job)(x),  # built anew, as `solve` does
        "torchdiffeq": libraries.torchdiffeq(field, job),
    }
    return runs | ({"torchode": libraries.torchode(field, job)} if job.solver in libraries.TORCHODE_SOLVERS else {})


def _count_calls(name: str, job: Job, x: Tensor) -> int:
    calls = []

    def field(x: Tensor, t: Tensor) -> Tensor:
        calls.append(t)
        return -x

    _solvers(job, field)[name](x)
    return len(calls)


def _best_seconds(runs: dict[str, Run], x: Tensor, repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            run(x)
            times[name].append(time.perf_counter() - start)
    return {name: min(each) for name, each in times.items()}
