"""Run the benchmarks and the GPU tests for 9 minutes, headline first, and set the results beside the H100 targets.

Each part is a process with a time limit, so one that fails or hangs loses nothing else. What there was no time for
is listed, and --parts runs it.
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
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import harness
from harness import FAILED, OUT_OF_TIME, ROOT, Row
from targets import TARGETS

# isort: split
from fmengine.files import replacing

BUDGET_SECONDS = 520  # with this script's own imports, 9 minutes
LEAST_SECONDS = 30  # a part would spend less than this on starting
START_AND_STOP_SECONDS = 20
NO_TIME, INTERRUPTED = "left out: no time", "interrupted"
GRACE_SECONDS = 5  # between the request to stop and the kill


@dataclass(frozen=True)
class Part:
    seconds: float
    """What it may take while time lasts. Time beyond the sum of these is shared in proportion."""
    command: tuple[str, ...]
    needs: tuple[str, ...] = ()
    by_default: bool = True


def _files_with_gpu_tests() -> list[str]:
    """The others import packages that nothing here needs."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(file.relative_to(ROOT)) for file in files if b"mark.gpu" in file.read_bytes()]


PARTS = {
    "sweep": Part(300, ("benchmarks/kernel_microbench.py", "--sweep"), by_default=False),  # first, for all to use
    "headline": Part(BUDGET_SECONDS, ("benchmarks/train_throughput.py", "--parts", "headline")),
    "transformer": Part(180, ("benchmarks/train_throughput.py", "--parts", "transformer")),
    "sampling": Part(300, ("benchmarks/nfe_throughput.py", "--parts", "presets", "equal-error")),
    "kernels": Part(120, ("benchmarks/kernel_microbench.py",)),
    "tests": Part(180, ("-m", "pytest", "-v", "-m", "gpu", *_files_with_gpu_tests()), needs=("pytest", "hypothesis")),
    "training": Part(400, ("benchmarks/train_throughput.py", "--parts", "others")),
    "input": Part(40, ("benchmarks/input_throughput.py",), needs=("nvidia.dali",)),
}


def run_limited(command: list[str], log: Path, seconds: float, environment: dict[str, str]) -> str:
    """Run a command and say how it ended. Neither it nor a child of it outlives the call."""
    with log.open("ab", buffering=0) as output:
        output.write(f"\n$ {' '.join(command)}\n".encode())
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        status = process.wait(max(0, seconds - GRACE_SECONDS))
        return f"{FAILED} with status {status}" if status else "ok"
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as cause:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGINT)  # on which pytest still writes its results
            process.wait(GRACE_SECONDS)
        return INTERRUPTED if isinstance(cause, KeyboardInterrupt) else OUT_OF_TIME
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_results(file: Path) -> dict[str, Any]:
    """What a part left, however it ended."""
    if not file.exists():
        return {}
    if file.suffix == ".json":
        results = json.loads(file.read_bytes())
        return {key: results[key] for key in ("headline", "left_out", "rows") if key in results}
    tests = [{child.tag for child in test} for test in ElementTree.parse(file).iter("testcase") if test.get("name")]
    failed, skipped = (sum(bool(test & tags) for test in tests) for tags in ({"failure", "error"}, {"skipped"}))
    counts = {"tests_passed": len(tests) - failed - skipped, "tests_failed": failed, "tests_skipped": skipped}
    return {"headline": counts}


def run_part(name: str, seconds: float, args: argparse.Namespace, results: Path) -> dict[str, Any]:
    """Its status, and what it wrote to `results`."""
    part = PARTS[name]
    if missing := [module for module in part.needs if not harness.installed(module)]:
        return {"status": f"left out: needs {', '.join(missing)}"}
    if seconds < LEAST_SECONDS:
        return {"status": NO_TIME}
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if name == "tests":
        # Most of the tests' time goes on compiling kernels, which workers do side by side.
        workers = ["-n", "4"] if harness.installed("xdist") and not args.rehearse else []
        flags = [f"--junitxml={results}", "--continue-on-collection-errors", *workers]
    else:
        # A benchmark's own clock starts after its imports, and it should stop before it has to be stopped.
        flags = ["--json", str(results), "--budget", f"{max(seconds / 2, seconds - START_AND_STOP_SECONDS):.0f}"]
        flags += ["--rehearse"] * args.rehearse + ["--slow"] * args.slow
    if args.rehearse:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "FMKERNELS_TUNING_DIR": str(args.out)}
    status = run_limited([sys.executable, *part.command, *flags], args.out / "report.log", seconds, environment)
    try:
        found = read_results(results)
    except (ValueError, ElementTree.ParseError):
        return {"status": f"{FAILED}: {results.name} is unreadable"}
    if count := len(found.get("left_out", ())):
        status = f"{'' if status == 'ok' else f'{status}; '}left out {count} case{'s' * (count > 1)}"
    return {"status": status, **found}


def summary(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)
    parts = report["parts"]
    figures = [{"figure": name, "value": value} for name, value in report["headline"].items()]
    left_out = [
        f"- {part['part']}, {line}" for part in parts for line in harness.left_out_lines(part.get("left_out", {}))
    ]
    sections = [
        f"# {report['gpu'] or 'Rehearsal on a CPU: its figures say nothing about speed'}",
        f"Commit {report['commit']}; {versions}",
        harness.table(figures, ("figure", "value")),
        harness.table(report["targets"]),
        harness.table(parts, ("part", "status", "seconds")),
    ]
    if left_out:
        sections += ["Cases left out:", "\n".join(left_out)]
    if short := [part["part"] for part in parts if _was_short_of_time(part)]:
        sections.append(f"Time ran short for `--parts {' '.join(short)}`: run them again, a few at a time.")
    return "\n\n".join(sections) + "\n"


def _was_short_of_time(part: dict[str, Any]) -> bool:
    cut_short = part["status"].startswith((NO_TIME, OUT_OF_TIME, INTERRUPTED))
    return cut_short or OUT_OF_TIME in part.get("left_out", {}).values()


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
        args.budget = 3600 if args.slow else BUDGET_SECONDS
    return args


def main() -> int:
    args = parse()
    deadline = time.monotonic() + args.budget
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cancelled job stops its running part
    args.out.mkdir(parents=True, exist_ok=True)
    names = [name for name in PARTS if name in args.parts]
    parts: list[Row] = [{"part": name, "status": NO_TIME} for name in names]
    report = {**harness.environment(), "headline": {}, "parts": parts}
    if args.rehearse:
        report["gpu"] = None
    for index, name in enumerate(names):
        start = time.monotonic()
        left, wanted = deadline - start, PARTS[name].seconds
        seconds = min(left, wanted * max(1, left / sum(PARTS[later].seconds for later in names[index:])))
        print(f"{name}: up to {seconds:.0f} s, logged in {args.out / 'report.log'}", flush=True)
        # Beside the report until it is in it, so that it is left even if this process is killed.
        file = args.out / f"{name}.{'xml' if name == 'tests' else 'json'}"
        results = run_part(name, seconds, args, file)
        report["headline"] |= results.pop("headline", {})
        parts[index] |= {"seconds": time.monotonic() - start, **results}
        save(report, args)
        file.unlink(missing_ok=True)
        if results["status"].startswith(INTERRUPTED):
            break
    print(summary(report))
    return int(any(part["status"].startswith((FAILED, OUT_OF_TIME, INTERRUPTED)) for part in parts))


if __name__ == "__main__":
    sys.exit(main())
