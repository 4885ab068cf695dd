"""Run the GPU tests and the benchmarks in under 8 minutes, and set the results beside the H100 targets.

Each part is a process with a time limit, so one that fails or hangs loses nothing else.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import harness
from harness import ROOT, Row
from targets import TARGETS

# isort: split
from fmengine.files import replacing

GRACE_SECONDS = 5  # between the request to stop and the kill


@dataclass(frozen=True)
class Part:
    share: float  # of the time; what one part leaves unused goes to those after it
    command: tuple[str, ...]
    needs: tuple[str, ...] = ()
    by_default: bool = True


PARTS = {
    # tests/evaluation has no GPU test, and imports packages that nothing here needs.
    "tests": Part(
        100, ("-m", "pytest", "-v", "-m", "gpu", "--ignore=tests/evaluation"), needs=("pytest", "hypothesis")
    ),
    "sweep": Part(300, ("benchmarks/kernel_microbench.py", "--sweep"), by_default=False),
    "training": Part(150, ("benchmarks/train_throughput.py",), needs=("deepspeed",)),
    "kernels": Part(85, ("benchmarks/kernel_microbench.py",)),
    "sampling": Part(90, ("benchmarks/nfe_throughput.py",)),
    "input": Part(25, ("benchmarks/input_throughput.py",), needs=("nvidia.dali",)),
}


def installed(module: str) -> bool:
    with suppress(ModuleNotFoundError):  # raised when the parent package is absent too
        return find_spec(module) is not None
    return False


def run_limited(command: list[str], log: Path, seconds: float, environment: dict[str, str]) -> str:
    """Run a command and say how it ended. Neither it nor a child of it outlives the call."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        status = process.wait(max(0, seconds - GRACE_SECONDS))
        return f"failed with status {status}" if status else "ok"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # on which pytest still writes its results
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_results(file: Path) -> dict[str, Any]:
    """The headline figures that a part left, however it ended."""
    if not file.exists():
        return {}
    if file.suffix == ".json":
        return json.loads(file.read_bytes())["headline"]
    tests = [{child.tag for child in test} for test in ElementTree.parse(file).iter("testcase") if test.get("name")]
    failed, skipped = (sum(bool(test & tags) for test in tests) for tags in ({"failure", "error"}, {"skipped"}))
    return {"tests_passed": len(tests) - failed - skipped, "tests_failed": failed, "tests_skipped": skipped}


def run_part(name: str, seconds: float, args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    part = PARTS[name]
    if missing := [module for module in part.needs if not installed(module)]:
        return f"skipped: needs {', '.join(missing)}", {}
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if name == "tests":
        results = args.out / "tests.xml"
        # Most of the tests' time goes on compiling kernels, which workers do side by side.
        workers = ["-n", "4"] if installed("xdist") and not args.rehearse else []
        flags = [f"--junitxml={results}", "--continue-on-collection-errors", *workers]
    else:
        results = args.out / f"{name}.json"
        # A benchmark starts nothing new after its budget; the rest is for its imports and its last measurement.
        flags = ["--json", str(results), "--budget", f"{0.75 * seconds:.0f}"]
        flags += ["--rehearse"] * args.rehearse + ["--slow"] * args.slow
    if args.rehearse:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "FMKERNELS_TUNING_DIR": str(args.out)}
    status = run_limited([sys.executable, *part.command, *flags], args.out / f"{name}.log", seconds, environment)
    try:
        return status, read_results(results)
    except (ValueError, KeyError, ElementTree.ParseError):
        return f"failed: {results.name} is unreadable", {}


def summary(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)
    sections = [
        f"# {report['gpu'] or 'Rehearsal on a CPU: its figures say nothing about speed'}",
        f"Commit {report['commit']}; {versions}",
        harness.table(report["parts"]),
        harness.table(
            [{"figure": name, "value": value} for name, value in report["headline"].items()], ("figure", "value")
        ),
        harness.table(report["targets"]),
    ]
    return "\n\n".join(sections) + "\n"


def save(report: dict[str, Any], args: argparse.Namespace) -> None:
    report["targets"] = [target.row(report["headline"], report["gpu"]) for target in TARGETS]
    texts = {args.out / "report.md": summary(report), args.out / "report.json": json.dumps(report, indent=1)}
    if args.json:
        texts[args.json] = json.dumps(report, indent=1)
    for file, text in texts.items():
        with replacing(file) as draft:
            draft.write_text(text, encoding="utf-8")


def parse() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    defaults = [name for name, part in PARTS.items() if part.by_default]
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=defaults, help="by default all but the sweep")
    args = parser.parse_args()
    args.out = args.out.resolve()
    if harness.DEVICE.type != "cuda" and not args.rehearse:
        parser.error("PyTorch sees no GPU here; add --rehearse to run at toy size on the CPU")
    if args.out.is_file() or any(args.out.glob("*")):
        parser.error(f"{args.out} is not an empty folder; choose another --out")
    if math.isinf(args.budget):
        args.budget = 3600 if args.slow else max(450, sum(PARTS[name].share for name in args.parts))
    return args


def main() -> int:
    args = parse()
    deadline = time.monotonic() + args.budget
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cancelled job stops its running part
    args.out.mkdir(parents=True, exist_ok=True)
    parts: list[Row] = []
    report = {**harness.environment(), "headline": {}, "parts": parts}
    if args.rehearse:
        report["gpu"] = None
    names = [name for name in PARTS if name in args.parts]
    for index, name in enumerate(names):
        start = time.monotonic()
        seconds = (deadline - start) * PARTS[name].share / sum(PARTS[later].share for later in names[index:])
        print(f"{name}: up to {seconds:.0f} s, logged in {args.out / name}.log", flush=True)
        status, figures = run_part(name, seconds, args)
        parts.append({"part": name, "status": status, "seconds": time.monotonic() - start})
        report["headline"] |= figures
        save(report, args)
    print(summary(report))
    return int(any(part["status"].startswith(("failed", "out of time")) for part in parts))


if __name__ == "__main__":
    sys.exit(main())
