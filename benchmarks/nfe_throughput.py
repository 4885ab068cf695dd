"""Time sampling and likelihood beside torchcfm's U-Net on flow_matching + torchdiffeq and on torchode.

presets       evaluations a second by preset, solver and batch, with random weights; the default on a GPU
equal-error   img/s of our best solver and of a student, beside flow_matching's best at the same error; a default
networks      our `tiny` beside torchcfm's at batch 1 to 64; the default on a CPU, with
solvers       a solver's own time an evaluation
"""

import json
import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import harness
from harness import DEVICE, ON_GPU, Report, Row

# isort: split
import ahead
import baselines
from fmengine.config import load_config
from fmengine.models.cost import Step
from solving import equal_error, libraries, networks, on_cpu
from solving.libraries import Job
from workers import Case, Listing, measure_all

TASKS: tuple[Step, ...] = ("sample", "likelihood")
THEIRS = {"flow_matching": libraries.flow_matching, "torchode": libraries.torchode}
OURS: dict[str, Callable[..., libraries.Run]] = {"ours": partial(libraries.ours, graphs=False)}
if ON_GPU:
    OURS = {"ours": libraries.ours, "ours, no graphs": OURS["ours"]}
# Batches that fill an H100, and that the eager baseline has the memory for.
LARGE_BATCH = {"sample": {"in128": 32, "in32": 256}, "likelihood": {"in128": 16, "in32": 128}}


@dataclass(frozen=True)
class Timing:
    preset: str
    task: Step
    batch: int
    network: networks.Kind
    solvers: tuple[str, ...] = ("heun",)
    rehearse: bool = False

    def __str__(self) -> str:
        return f"{self.preset} {self.task} {self.network} at batch {self.batch}"

    @property
    def needs(self) -> list[str]:
        return [] if self.network == "ours" else ["torchcfm", "flow_matching"]

    @property
    def setting(self) -> baselines.Setting:
        config = load_config(self.preset, harness.TOY_NETWORK if self.rehearse else [])
        return networks.setting_for(config, self.task, "eager" if self.rehearse else "inductor")

    def ahead(self) -> list[Listing]:
        setting = self.setting
        if self.network == "ours":
            return [partial(ahead.kernel_jobs, setting.config, self.task, self.batch, setting.dtype)]
        return [partial(ahead.block_jobs, setting, self.batch)] if self.network == "compiled" else []

    def measure(self) -> list[Row]:
        setting, rows = self.setting, []
        field = networks.build(self.network, setting)
        x = torch.randn(self.batch, *setting.config.sample_shape, device=DEVICE)
        # Enough evaluations for a call's set-up not to show, and no more: a large batch takes a second for each.
        steps = 1 if self.rehearse else 8 if x.numel() < 100_000 else 2
        contenders = OURS if self.network == "ours" else {key: THEIRS[key] for key in THEIRS if harness.installed(key)}
        labels = {"preset": self.preset, "task": self.task, "precision": setting.precision, "batch": self.batch}
        for solver in self.solvers:
            job = Job(self.task, solver, None if solver == "dopri5" else steps)
            for library, build in contenders.items():
                with setting.arithmetic():
                    figures = _time(partial(build, field, job), x, 0 if self.rehearse else 0.3)
                rows.append({**labels, "solver": solver, "network": self.network, "library": library, **figures})
        return rows


def _time(build: Callable[[], libraries.Run], x: torch.Tensor, least_seconds: float) -> Row:
    harness.release_memory()
    run = build()
    nfe = run(x)
    if ON_GPU:
        harness.release_memory()  # the memory of a first trial is not counted
        run(x)  # gives an eager contender its memory back before the clock starts
    times = [harness.wall_seconds(lambda: run(x))]
    while sum(times) < least_seconds:
        times.append(harness.wall_seconds(lambda: run(x)))
    memory = {"peak_gb": torch.cuda.max_memory_reserved() / 1e9} if ON_GPU else {}
    return {"nfe": nfe, "evaluations_s": nfe * len(x) / min(times), **memory}


@dataclass(frozen=True)
class EqualError:
    scratch: Path
    run: Path | None
    student: Path | None
    rehearse: bool
    needs = ("deepspeed", "flow_matching", "torchcfm")

    def __str__(self) -> str:
        return "solvers and a student at equal error"

    def ahead(self) -> list[Listing]:
        """Training and the search time nothing, so they can be done beside the compiling."""
        return [partial(list, [self._search])]

    def measure(self) -> list[Row]:
        """On a GPU the compiled baseline is timed on the presets, which are large enough to fill it."""
        return equal_error.timed(*self._search(), 1 if self.rehearse else 9, compiled=not (ON_GPU or self.rehearse))

    def _search(self) -> tuple[Path, Path, list[list[equal_error.Found]], int]:
        run = self.run or equal_error.train_small_model(self.scratch, steps=2 if self.rehearse else 800)
        student = self.student or equal_error.distil(run, self.scratch, steps=2 if self.rehearse else 800)
        found, samples = self.scratch / "equal_error.json", 2 if self.rehearse else 64
        if not found.exists():
            found.write_text(json.dumps(equal_error.search(run, student, samples)))
        return (
            run,
            student,
            [[equal_error.Found(*one) for one in pair] for pair in json.loads(found.read_text())],
            samples,
        )


def timings(rehearse: bool, slow: bool) -> list[list[Timing]]:
    """The most wanted first, since the budget may end the list early."""
    kinds: tuple[networks.Kind, ...] = ("ours", "eager", "compiled whole" if slow else "compiled")
    if rehearse or not ON_GPU:
        return [[Timing("tiny", task, 2, kind, rehearse=rehearse) for task in TASKS for kind in kinds]]
    if slow:
        return [
            [Timing(preset, task, batch, kind, ("heun", "dopri5")) for task in TASKS for kind in kinds]
            for preset in ("in32", "in128", "cifar10", "in64")
            for batch in sorted({1, 16, LARGE_BATCH["likelihood"].get(preset, 64)})
        ]
    large = [
        [Timing(preset, task, batch, kind) for preset, batch in LARGE_BATCH[task].items() for kind in kinds]
        for task in TASKS
    ]
    # Compiled block by block, a network would wait for the host at these sizes.
    small = [Timing(preset, task, 1, kind) for preset in ("in32", "in128") for task in TASKS for kind in kinds[:2]]
    small += [Timing("in32", task, 16, kind, ("heun", "dopri5")) for task in TASKS for kind in kinds[:2]]
    return [*large, small]


def speedups(rows: list[Row]) -> dict[str, float]:
    """An evaluation: the worst case, against the faster library in each. At equal error: each side at its best."""
    timed = [row for row in rows if "evaluations_s" in row]
    ours = {_problem(row): row["evaluations_s"] for row in timed if row["library"] == "ours"}
    headline: dict[str, float] = {}
    for row in timed:
        if row["network"] != "ours" and _problem(row) in ours:
            name = f"{row['preset']}_{row['task']}_speedup_{row['network'].split()[0]}"
            headline[name] = min(headline.get(name, math.inf), ours[_problem(row)] / row["evaluations_s"])
    nfe = {row["library"]: row["nfe"] for row in rows if "error" in row}
    headline |= {f"equal_error_nfe_{library}": count for library, count in nfe.items()}
    for row in (row for row in rows if "rms" in row):
        name = f"student_{row['nfe']}_nfe" if row["ours"] == "student" else "solver"
        headline |= {f"{name}_img_s": row["img_s"], f"{name}_equal_error_speedup": row["speedup"]}
    for preset in {row["preset"] for row in timed}:
        if nfe and f"{preset}_sample_speedup_compiled" in headline:
            sampling = [row for row in timed if (row["preset"], row["task"]) == (preset, "sample")]
            best, theirs = (
                max(r["evaluations_s"] for r in sampling if r["library"] in side) for side in (OURS, THEIRS)
            )
            headline[f"{preset}_sample_img_s_speedup"] = (best / nfe["ours"]) / (theirs / nfe["torchdiffeq"])
    return headline


def _problem(row: Row) -> tuple[object, ...]:
    return row["preset"], row["task"], row["solver"], row["batch"]


def show(title: str, rows: list[Row]) -> None:
    if rows:
        print(f"\n{title}\n{harness.table(rows)}", flush=True)


def main() -> int:
    parser = harness.parser(__doc__)
    parts = ("presets", "equal-error", "networks", "solvers")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:2] if ON_GPU else parts[1:])
    parser.add_argument("--run", type=Path, help="the model for equal-error; by default `tiny` is trained for it")
    parser.add_argument("--student", type=Path, help="a student of --run; by default one is distilled")
    args = parser.parse_args()
    if args.student and not args.run:
        parser.error("--student needs its teacher, as --run")
    if ON_GPU and "networks" in args.parts:
        parser.error("networks compares on a CPU; set CUDA_VISIBLE_DEVICES= to hide the GPU")
    report = Report(args.json, args.budget)
    if "solvers" in args.parts:
        report.rows += (rows := list(on_cpu.solver_rows(repeats=1 if args.rehearse else 20)))
        show(f"A solver's own microseconds an evaluation, on {on_cpu.COLUMNS} columns", rows)
    if "networks" in args.parts:
        report.rows += (rows := list(on_cpu.network_rows(1, (1,)) if args.rehearse else on_cpu.network_rows(10)))
        show("`tiny`, evaluations of an image a second", rows)
    with tempfile.TemporaryDirectory() as scratch:
        first, *later = timings(args.rehearse, args.slow) if "presets" in args.parts else [[]]
        errors = (
            [EqualError(Path(scratch), args.run, args.student, args.rehearse)] if "equal-error" in args.parts else []
        )
        groups: list[Sequence[Case]] = [[*errors, *first], *later]
        for _, rows in measure_all(report, groups, args.slow):
            report.rows += rows
            report.headline = speedups(report.rows)
    show("The cheapest solver within one 8-bit level", [row for row in report.rows if "error" in row])
    show("Images a second at equal error, in float32", [row for row in report.rows if "rms" in row])
    show("Evaluations of an image a second", sorted((row for row in report.rows if "preset" in row), key=_problem))
    show("Headline", [{"figure": name, "value": value} for name, value in report.headline.items()])
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
