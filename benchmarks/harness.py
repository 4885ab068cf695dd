"""What every benchmark shares: its flags, its timer and its report."""

import argparse
import gc
import json
import math
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]  # measure this checkout, installed or not

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
PACKAGES = (
    "torch",
    "triton",
    "deepspeed",
    "nvidia-dali-cuda130",
    "torchcfm",
    "flow_matching",
    "torchdiffeq",
    "torchode",
    "diffusers",
)

TOY_NETWORK = ["data.image_size=8", "model.multipliers=[1]"]  # `tiny`, cut down for rehearsals
OUT_OF_TIME, FAILED = "out of time", "failed"

Row = dict[str, Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    flags.add_argument("--rehearse", action="store_true", help="the smallest sizes, to check that it runs")
    flags.add_argument("--budget", type=float, default=math.inf, metavar="SECONDS", help="start nothing new after this")
    flags.add_argument("--slow", action="store_true", help="more cases, and baselines compiled whole: an hour")
    return flags


def installed(module: str) -> bool:
    with suppress(ModuleNotFoundError):  # raised when the parent package is absent too
        return find_spec(module) is not None
    return False


def environment() -> dict[str, Any]:
    versions = {package.name: package.version for package in metadata.distributions()}
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    return {
        "gpu": torch.cuda.get_device_name() if ON_GPU else None,
        "cpu_threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()} | {name: versions.get(name) for name in PACKAGES},
        "commit": commit.stdout.strip() or None,
    }


def wall_seconds(work: Callable[[], object]) -> float:
    """One call, from an idle device to an idle device."""
    synchronise = torch.cuda.synchronize if ON_GPU else lambda: None
    synchronise()
    start = time.perf_counter()
    work()
    synchronise()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], warmup: int = 2, repeats: int = 5) -> float:
    return statistics.median([wall_seconds(work) for _ in range(warmup + repeats)][warmup:])


def release_memory() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def table(rows: Sequence[Row], columns: Sequence[str] | None = None) -> str:
    """Markdown that also reads well in a terminal."""
    columns = columns or list({name: None for row in rows for name in row})
    cells = [list(columns)] + [[_cell(row.get(name)) for name in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


class Report:
    """Rows and headline figures, saved after every addition so that a crash or a time limit loses none."""

    def __init__(self, file: Path | None, budget_seconds: float = math.inf) -> None:
        self.file = file
        self._deadline = time.monotonic() + budget_seconds
        self.rows: list[Row] = []
        self.headline: dict[str, Any] = {}
        self.left_out: dict[str, str] = {}
        """Why each case that has no result has none."""
        self.environment = environment()

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def expect(self, cases: Iterable[object]) -> None:
        """List cases as left out beforehand, which stays true however this process ends."""
        self.left_out |= {str(case): OUT_OF_TIME for case in cases}
        self.save()

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        self.save()

    def save(self) -> None:
        from fmengine.files import replacing

        if self.file:
            results = {"headline": self.headline, "left_out": self.left_out, "rows": self.rows}
            with replacing(self.file) as draft:
                draft.write_text(json.dumps(self.environment | results, indent=1))

    def finish(self) -> int:
        """Say what was left out, and give the exit status."""
        self.save()
        for line in left_out_lines(self.left_out):
            print(f"Left out, {line}")
        return int(any(why.startswith(FAILED) for why in self.left_out.values()))


def left_out_lines(left_out: dict[str, str]) -> list[str]:
    """One for each reason."""
    reasons = dict.fromkeys(left_out.values())
    return [f"{why}: {'; '.join(case for case in left_out if left_out[case] == why)}" for why in reasons]
