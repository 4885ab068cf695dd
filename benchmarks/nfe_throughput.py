"""Time sampling and likelihood by preset, solver and batch, beside flow_matching + torchdiffeq and torchode.

The peers run torchcfm's U-Net: as it ships, and tuned and compiled. Weights are random, so this measures the cost of
an evaluation; `fmengine sweep` measures how many a trained model needs. With no GPU the preset is `tiny`.
"""

import functools
import gc
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import harness
from fmengine.config import load_config
from harness import DEVICE, Report, Row
from solving import libraries, networks, overhead
from solving.libraries import Job

CUDA = DEVICE.type == "cuda"
TASKS = ("sample", "likelihood")
PEERS = {"flow_matching": libraries.flow_matching, "torchode": libraries.torchode}
OURS = {"ours": functools.partial(libraries.ours, graphs=False)}
if CUDA:
    OURS = {"ours": functools.partial(libraries.ours, graphs=True), "ours, no graphs": OURS["ours"]}


class Round(NamedTuple):
    """What is timed on one network before the next is built."""

    preset: str
    network: str  # "ours", or the peer's: "eager" or "compiled"
    solvers: tuple[str, ...]
    batches: tuple[int, ...]


def rounds(rehearse: bool, slow: bool) -> Iterator[Round]:
    """Most important first, since the budget may not reach the end."""
    if rehearse or not CUDA:
        for network in ("ours", "eager", "compiled")[: 3 if slow else 2]:
            yield Round("tiny", network, ("heun",) if rehearse else ("heun", "dopri5"), (1,) if rehearse else (1, 16))
    elif slow:
        for preset in ("in32", "in128", "cifar10", "in64"):
            for network in ("ours", "eager", "compiled"):
                yield Round(preset, network, ("heun", "dopri5", "multistep"), (1, 16, 64, 256))
    else:
        for preset, batches in (("in32", (1, 16, 256)), ("in128", (1, 32))):
            yield from (Round(preset, network, ("heun",), batches) for network in ("ours", "eager"))
        yield from (Round("in32", network, ("dopri5", "multistep"), (16,)) for network in ("ours", "eager"))
        yield Round("in32", "compiled", ("heun",), (256, 1))


def time_round(plan: Round, report: Report, rehearse: bool) -> None:
    config = load_config(plan.preset)
    field = networks.build(plan.network, config)
    cases = [(batch, task, solver) for batch in plan.batches for task in TASKS for solver in plan.solvers]
    for batch, task, solver in cases:
        x = torch.randn(batch, *config.sample_shape, device=DEVICE)
        # Enough evaluations for a call's set-up not to show, and no more: a large batch takes a second for each.
        steps = 1 if rehearse else 8 if batch * x[0].numel() < 100_000 else 2
        job = Job(task, solver, None if solver == "dopri5" else steps)
        for library, build in (OURS if plan.network == "ours" else PEERS).items():
            if report.seconds_left > 0 and (solver != "multistep" or library in OURS):
                figures = measure(functools.partial(build, field, job), x, once=rehearse)
                labels = {"task": task, "solver": solver, "batch": batch, "library": library}
                report.add(preset=plan.preset, network=plan.network, **labels, **figures)
                report.headline |= speedups(report.rows, plan.preset)
                report.save()
        torch.compiler.reset()  # or torch.compile would stop at its limit of shapes, and run eagerly


def measure(build: Callable[[], libraries.Run], x: torch.Tensor, once: bool) -> Row:
    gc.collect()
    try:
        run = build()
        nfe = run(x)
        if CUDA:
            torch.cuda.empty_cache()  # the memory of a first trial is not counted
            torch.cuda.reset_peak_memory_stats()
            run(x)  # completes our captures, and gives an eager contender its memory back before the clock starts
        times = [harness.wall_seconds(lambda: run(x))]
        while not once and sum(times) < 0.3:
            times.append(harness.wall_seconds(lambda: run(x)))
    except Exception as error:  # out of memory, or a peer that is not installed, must not cost the other rows
        return {"failed": f"{type(error).__name__}: {str(error)[:80]}"}
    seconds = min(times)
    figures = {"nfe": nfe, "evaluations_s": nfe * len(x) / seconds, "img_s": len(x) / seconds}
    return figures | ({"peak_gb": torch.cuda.max_memory_reserved() / 1e9} if CUDA else {})


def speedups(rows: list[Row], preset: str) -> dict[str, float]:
    """Per evaluation: the worst case, against the faster peer in each. In img/s: each side at its best batch."""
    timed = [row for row in rows if row.get("preset") == preset and "img_s" in row]
    ours = {(row["task"], row["solver"], row["batch"]): row for row in timed if row["library"] == "ours"}
    headline: dict[str, float] = {}
    for row in timed:
        if row["network"] != "ours" and (mine := ours.get((row["task"], row["solver"], row["batch"]))):
            name = f"{preset}_{row['task']}_speedup_{row['network']}"
            headline[name] = min(headline.get(name, math.inf), mine["evaluations_s"] / row["evaluations_s"])
    # The same method at the same NFE has the same error, so this leaves out what a better solver saves.
    heun = [row for row in timed if (row["task"], row["solver"]) == ("sample", "heun")]
    if any(row["network"] == "compiled" for row in heun) and any(row["library"] == "ours" for row in heun):
        best, rival = (max(row["evaluations_s"] for row in heun if row["library"] in side) for side in (OURS, PEERS))
        headline[f"{preset}_sample_img_s_speedup"] = best / rival
    return headline


def time_overhead(report: Report, rehearse: bool) -> None:
    for row in overhead.rows(repeats=1 if rehearse else 10):
        report.add(**row)
    print("CPU time a step with a trivial field, in microseconds:", harness.table(report.rows), sep="\n")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=("overhead", "networks"), default=("overhead", "networks"))
    args = parser.parse_args()
    report = Report(args.json, args.budget)
    torch.backends.cudnn.benchmark = args.slow  # for both sides or neither; it takes seconds for every batch size
    if "overhead" in args.parts:
        try:
            time_overhead(report, args.rehearse)
        except ModuleNotFoundError as error:
            print(f"Solver overhead is skipped: {error}")
    for plan in rounds(args.rehearse, args.slow) if "networks" in args.parts else ():
        if report.seconds_left > 0:
            try:
                time_round(plan, report, args.rehearse)
            except ModuleNotFoundError as error:
                print(f"The {plan.network} peer is skipped: {error}")
    rows = [row for row in report.rows if "preset" in row]
    if rows:
        rows.sort(key=lambda row: [row[name] for name in ("preset", "task", "solver", "batch")])
        print(
            "", harness.table(rows), "", *(f"{name}: {value:.2f}" for name, value in report.headline.items()), sep="\n"
        )
    if failures := [
        row for row in rows if row["network"] == "ours" and not row.get("failed", "OutOf").startswith("OutOf")
    ]:
        raise SystemExit(f"{len(failures)} of our own runs failed.")


if __name__ == "__main__":
    main()
