"""The GPU report and the microbenchmark, rehearsed on a CPU."""

import importlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from fmkernels.tuning import Table, Tunable, entry_name

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def run_report(*flags):
    return subprocess.run([sys.executable, BENCHMARKS / "gpu_report.py", *flags], capture_output=True, text=True)


def test_rehearsal_runs_every_part_and_claims_no_target(tmp_path):
    finished = run_report("--out", tmp_path, "--rehearse", "--parts", "tests", "sweep", "training", "sampling", "input")
    logs = "\n".join(log.read_text()[-2000:] for log in tmp_path.glob("*.log"))
    assert finished.returncode == 0, finished.stdout + finished.stderr + logs
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert report["gpu"] is None and report["versions"]["torch"]
    assert report["headline"]["tests_skipped"] > 0 and report["headline"]["tests_failed"] == 0
    assert {target["verdict"] for target in report["targets"]} == {"not measured"}
    assert (tmp_path / "report.md").read_text(encoding="utf-8") in finished.stdout

    errors = {row["op"]: row["error"] for row in json.loads((tmp_path / "sweep.json").read_bytes())["rows"]}
    assert errors["group_norm"] < 1e-5 and errors["attention"] < 1e-5 and errors["fp8_conv"] < 0.05
    assert Table.read(tmp_path / "cpu.json").library_wins["attention"]  # SDPA beats an interpreter


@pytest.fixture
def run_parts(benchmark_module, monkeypatch, tmp_path):
    """Run the report's main function on parts given as Python source."""
    gpu_report = benchmark_module("gpu_report")

    def run(budget, **sources):
        needs = {"absent": ("no_such_package.module",)}
        parts = {name: gpu_report.Part(1, ("-c", source), needs.get(name, ())) for name, source in sources.items()}
        monkeypatch.setattr(gpu_report, "PARTS", parts)
        monkeypatch.setattr(gpu_report, "GRACE_SECONDS", 0.2)
        monkeypatch.setattr(gpu_report.signal, "signal", lambda *_: None)
        monkeypatch.setattr(sys, "argv", ["gpu_report", "--out", str(tmp_path), "--rehearse", "--budget", str(budget)])
        return gpu_report.main(), json.loads((tmp_path / "report.json").read_bytes())

    return run


def leaving(name):
    return f"import sys; print({json.dumps({'headline': {name: 1}})!r}, file=open(sys.argv[2], 'w'), flush=True); "


def test_a_part_that_fails_loses_nothing_else(run_parts):
    status, report = run_parts(60, crashes=leaving("first") + "sys.exit(3)", absent="", works=leaving("last"))
    assert status == 1 and report["headline"] == {"first": 1, "last": 1}
    statuses = [part["status"] for part in report["parts"]]
    assert statuses == ["failed with status 3", "skipped: needs no_such_package.module", "ok"]


def test_a_part_that_hangs_is_killed_with_its_children(run_parts, tmp_path):
    beats = tmp_path / "beats"
    child = f"trap '' INT; for i in $(seq 600); do echo >> {beats}; sleep 0.05; done"
    status, report = run_parts(3, hangs=leaving("early") + f"import os; os.system({child!r})")
    assert (status, report["parts"][0]["status"], report["headline"]) == (1, "out of time", {"early": 1})
    size = os.path.getsize(beats)
    time.sleep(0.3)
    assert os.path.getsize(beats) == size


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
    assert {shape[1:] for shape in cifar if shape.op == "attention"} == {(16, 512, 64), (4, 512, 64)}
    assert {("group_norm", 32, 768, 32), ("fp8_conv", 4, 1024, 512)} <= cifar
    assert all("in128" in users[shape] for shape in benchmark_module("kernel_microbench").COMPILED_SHAPES)
