"""The GPU report and the microbenchmark, rehearsed on a CPU."""

import importlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from fmengine import load_config
from fmengine.evaluation.runtime import choose_precision
from fmengine.models import Network, network_of
from fmengine.ranks import Ranks
from fmengine.training.trainer import Trainer
from fmkernels.tuning import Table, Tunable, entry_name

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def run_report(*flags):
    return subprocess.run([sys.executable, BENCHMARKS / "gpu_report.py", *flags], capture_output=True, text=True)


def test_rehearsal_runs_each_benchmark_and_claims_no_target(tmp_path):
    chosen = ["--parts", "tests", "sweep", "headline", "sampling", "input"]
    finished = run_report("--out", tmp_path, "--rehearse", "--budget", "3000", *chosen)  # ample for a busy machine
    assert finished.returncode == 0, finished.stdout + finished.stderr + (tmp_path / "report.log").read_text()[-9000:]
    report = json.loads((tmp_path / "report.json").read_bytes())
    parts, headline = {part["part"]: part for part in report["parts"]}, report["headline"]
    assert report["gpu"] is None and report["versions"]["torch"]
    assert {part["status"] for part in parts.values()} == {"ok"}
    assert headline["tests_skipped"] > 0 and headline["tests_failed"] == 0
    trained = [f"tiny_train_img_s_{name}" for name in ("ours", "stock", "tuned", "stage1", "stage2", "stage3")]
    trained.append("tiny_transformer_train_img_s_ours")
    assert all(headline[name] > 0 for name in (*trained, "tiny_start_up_s", "tiny_sample_img_s_speedup"))
    assert all(headline[f"{name}_equal_error_speedup"] > 0 for name in ("solver", "student_1_nfe", "student_4_nfe"))
    assert {target["verdict"] for target in report["targets"]} == {"not measured"}
    assert (tmp_path / "report.md").read_text(encoding="utf-8") in finished.stdout

    errors = {row["op"]: row["error"] for row in parts["sweep"]["rows"]}
    assert errors["group_norm"] < 1e-5 and errors["attention"] < 1e-5 and errors["fp8_conv"] < 0.05
    assert Table.read(tmp_path / "cpu.json").library_wins["attention"]  # SDPA beats an interpreter


def test_the_headline_comes_first_and_may_take_all_the_time(benchmark_module, monkeypatch, tmp_path):
    gpu_report, training = benchmark_module("gpu_report"), benchmark_module("train_throughput")
    name, part = next((name, part) for name, part in gpu_report.PARTS.items() if part.by_default)
    assert name == "headline" and part.seconds >= gpu_report.BUDGET_SECONDS and gpu_report.BUDGET_SECONDS < 540
    monkeypatch.setattr(training, "ON_GPU", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    (cases,) = training.groups_of_cases("headline", tmp_path, rehearse=False, slow=False)
    assert [case.figure for case in cases[:4]] == [f"in128_train_img_s_{n}" for n in ("ours", "tuned", "stock", "fp8")]
    assert cases[4].figure == "in256_transformer_train_img_s_ours"
    assert [case.config.deepspeed["zero_optimization"]["stage"] for case in cases[-3:]] == [1, 2, 3]
    assert len({case.config.output_dir for case in cases}) == len(cases)


@pytest.mark.parametrize("contender", ["ours", "fp8", "warm start"])
def test_every_check_before_a_timed_run_is_compiled_ahead(benchmark_module, monkeypatch, tmp_path, contender):
    """Left to the run, in128's 29 float32 kernels would be compiled one by one, within its time limit."""
    training, checked = benchmark_module("train_throughput"), []
    monkeypatch.setattr(training.ahead, "kernel_jobs", lambda *_: [])
    monkeypatch.setattr(Network, "check", lambda network, _, dtype: checked.append((network.config.precision, dtype)))
    first, case = (training.Case("in128", name, 48, tmp_path) for name in ("ours", contender))
    for listing in (*first.ahead(), *case.ahead()):
        for job in listing():
            job()
    ahead = set(checked)
    checked.clear()
    trainer = SimpleNamespace(ranks=Ranks(), evaluates=contender == "warm start" or case.config.eval.held_out_images)
    Trainer._check_kernels(trainer, network_of(case.config), SimpleNamespace(dtype=torch.bfloat16))
    assert checked and set(checked) <= ahead


def test_a_baseline_that_cudnn_finds_no_memory_for_is_halved_and_not_lost(benchmark_module):
    fits = benchmark_module("train_throughput")._fits
    assert not fits(Mock(side_effect=RuntimeError("FIND was unable to find an engine to execute this computation")))
    assert not fits(Mock(side_effect=[None, torch.OutOfMemoryError("CUDA out of memory.")]))
    with pytest.raises(RuntimeError, match="illegal"):
        fits(Mock(side_effect=RuntimeError("CUDA error: an illegal memory access was encountered")))


def test_likelihood_is_timed_at_the_commands_precision(benchmark_module, monkeypatch):
    networks, gpu = benchmark_module("solving.networks"), torch.device("cuda")
    monkeypatch.setattr(networks, "DEVICE", gpu)
    assert networks.setting_for(load_config("in32"), "likelihood").precision == choose_precision("auto", None, gpu)


def test_equal_error_takes_each_sides_cheapest_solver(benchmark_module):
    """dx/dt = 3x, on which Euler's method needs hundreds of steps and RK4's few."""
    x0 = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)) / 20
    ours, theirs = benchmark_module("solving.equal_error").compare(lambda x, t: 3 * x, x0, x0.flip(1), error=1e-3)
    assert ours["solver"] == "fitted" and ours["nfe"] == 2 and ours["error"] < 1e-3  # least squares finds e³
    rk4_steps = next(n for n in range(2, 64) if rk4_error(n) * x0.square().mean().sqrt() < 1e-3)
    assert ours["nfe"] < theirs["nfe"] <= 4 * rk4_steps and theirs["error"] <= 1e-3

    def timed(network, library, rate):
        problem = {"preset": "in32", "task": "sample", "solver": "heun", "batch": 256}
        return problem | {"network": network, "library": library, "evaluations_s": rate}

    rows = [
        ours,
        theirs,
        timed("ours", "ours", 300),
        timed("eager", "torchode", 50),
        timed("compiled", "torchode", 200),
    ]
    headline = benchmark_module("nfe_throughput").speedups(rows)
    assert headline["in32_sample_speedup_compiled"] == 1.5
    assert headline["in32_sample_img_s_speedup"] == pytest.approx(1.5 * theirs["nfe"] / 2)


def rk4_error(steps):
    return math.exp(3) - sum((3 / steps) ** power / math.factorial(power) for power in range(5)) ** steps


class Call(SimpleNamespace):
    """A case of a benchmark."""

    needs, ahead = (), tuple

    def __str__(self):
        return self.name


def test_a_case_that_crashes_or_hangs_is_listed_and_costs_no_other(benchmark_module, monkeypatch, tmp_path):
    workers, harness = benchmark_module("workers"), benchmark_module("harness")
    report = harness.Report(tmp_path / "results.json")
    crashes, works = Call(name="crashes", measure=partial(os._exit, 3)), Call(name="works", measure=partial(list, [7]))
    hangs, absent = Call(name="hangs", measure=partial(time.sleep, 60)), Call(name="absent", needs=["no_such_package"])
    results = workers.measure_all(report, [[crashes, absent, works], [hangs]], slow=False)
    assert next(results) == (works, [7])
    assert json.loads(report.file.read_bytes())["left_out"]["hangs"] == "out of time"  # were it killed now
    monkeypatch.setattr(workers, "CASE_SECONDS", 0.1)
    assert list(results) == [] and report.finish() == 1
    assert report.left_out == {
        "crashes": "failed (its process ended with status 3)",
        "absent": "needs no_such_package",
        "hangs": "out of time",
    }


@pytest.fixture
def run_parts(benchmark_module, monkeypatch, tmp_path):
    """Run the report's main function on parts given as Python source."""
    gpu_report = benchmark_module("gpu_report")

    def run(budget, **sources):
        needs = {"absent": ("no_such_package.module",)}
        parts = {name: gpu_report.Part(1, ("-c", source), needs.get(name, ())) for name, source in sources.items()}
        monkeypatch.setattr(gpu_report, "PARTS", parts)
        monkeypatch.setattr(gpu_report, "GRACE_SECONDS", 0.2)
        monkeypatch.setattr(gpu_report, "LEAST_SECONDS", 1)
        monkeypatch.setattr(sys, "argv", ["gpu_report", "--out", str(tmp_path), "--rehearse", "--budget", str(budget)])
        return gpu_report.main(), json.loads((tmp_path / "report.json").read_bytes())

    before = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, before)


def leaving(name, **left_out):
    results = json.dumps({"headline": {name: 1}, "left_out": left_out})
    return f"import sys; print({results!r}, file=open(sys.argv[2], 'w'), flush=True); "


def test_a_part_that_left_cases_out_says_so(run_parts, tmp_path):
    status, report = run_parts(60, short=leaving("figure", large="out of time", larger="out of time"))
    assert (status, report["parts"][0]["status"]) == (0, "left out 2 cases")
    summary = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "short, out of time: large; larger" in summary and "--parts short" in summary


def test_a_part_that_fails_loses_nothing_else(run_parts):
    status, report = run_parts(60, crashes=leaving("first") + "sys.exit(3)", absent="", works=leaving("last"))
    assert status == 1 and report["headline"] == {"first": 1, "last": 1}
    statuses = [part["status"] for part in report["parts"]]
    assert statuses == ["failed with status 3", "left out: needs no_such_package.module", "ok"]


def test_a_part_that_hangs_is_killed_with_its_children(run_parts, tmp_path):
    beats = tmp_path / "beats"
    child = f"trap '' INT; for i in $(seq 600); do echo >> {beats}; sleep 0.05; done"
    status, report = run_parts(3, hangs=leaving("early") + f"import os; os.system({child!r})")
    assert (status, report["parts"][0]["status"], report["headline"]) == (1, "out of time", {"early": 1})
    size = os.path.getsize(beats)
    time.sleep(0.3)
    assert os.path.getsize(beats) == size


def test_an_interrupted_report_keeps_the_running_parts_results(run_parts, tmp_path):
    """Were it killed instead, they would be left in the part's own file."""
    pause = "import os, time; time.sleep(0.2); "
    stop = f"assert os.path.exists({str(tmp_path / 'long.json')!r}); os.kill(os.getppid(), 15); "
    try:
        status, report = run_parts(60, long=f"{leaving('early')}{pause}{stop}time.sleep(9)", later=leaving("late"))
    except KeyboardInterrupt:
        pytest.fail("no report was written")
    assert (status, report["headline"]) == (1, {"early": 1})
    assert [part["status"] for part in report["parts"]] == ["interrupted", "left out: no time"]
    assert {file.stem for file in tmp_path.iterdir()} == {"report"}


def test_an_earlier_report_is_not_overwritten(run_parts, tmp_path):
    (tmp_path / "report.json").write_text("mine")
    with pytest.raises(SystemExit):
        run_parts(60, works=leaving("figure"))
    assert (tmp_path / "report.json").read_text() == "mine"


def test_verdicts(benchmark_module):
    targets = benchmark_module("targets").TARGETS
    headline = {"in128_train_img_s_ours": 230, "in128_train_img_s_stock": 120, "group_norm_time_over_copy": 1.1}

    def judged(gpu):
        rows = (target.row(headline, gpu) for target in targets)
        return [(row["measured"], row["verdict"]) for row in rows if row["verdict"] != "not measured"]

    assert judged("NVIDIA H100 80GB HBM3") == [(230, "met"), (230 / 120, "missed"), (1.1, "met")]
    assert {verdict for _, verdict in judged("NVIDIA H200")} == {"not an H100"}
    assert judged(None) == []


@dataclass(frozen=True)
class Toy:
    seconds: float
    result: float = 1.0


@pytest.mark.parametrize(
    "candidates, winner",
    [
        ([Toy(0.8), Toy(0.5), Toy(0.6)], {"seconds": 0.5, "result": 1.0}),
        ([Toy(0.1, result=2.0), Toy(0.1, result=torch.inf), Toy(0.99)], None),
    ],
)
def test_the_sweep_keeps_the_fastest_setting_that_is_right(benchmark_module, monkeypatch, candidates, winner):
    sweep = benchmark_module("microbench.sweep")
    toy = Tunable("toy", lambda: Toy(1.0), lambda: candidates)
    monkeypatch.setattr(sweep, "device_seconds", lambda step: toy().seconds)
    assert (
        sweep.best_settings(lambda: [torch.tensor(toy().result)], Table(), entry_name("toy", ()), candidates) == winner
    )


def test_shapes_are_read_off_the_networks(benchmark_module):
    users = benchmark_module("microbench.shapes").all_shapes()
    cifar = {shape for shape, presets in users.items() if "cifar10" in presets}
    assert {shape[1:4] for shape in cifar if shape.op == "attention"} == {(16, 512, 64), (4, 512, 64)}
    assert {("group_norm", 32, 768, 32), ("fp8_conv", 4, 1024, 512)} <= {shape[:4] for shape in cifar}
    assert {shape.tokens for shape, presets in users.items() if "in256-transformer" in presets} == {256, 288}
    assert all("in128" in users[shape] for shape in benchmark_module("kernel_microbench").COMPILED_SHAPES)
