"""What every benchmark shares: its flags, its timer and its report."""

import argparse
import json
import math
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]  # measure this checkout, installed or not

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PACKAGES = (
    "torch",
    "triton",
    "deepspeed",
    "nvidia-dali-cuda130",
    "torchcfm",
    "flow_matching",
    "torchdiffeq",
    "torchode",
)

Row = dict[str, Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    flags.add_argument("--rehearse", action="store_true", help="the smallest sizes, to check that it runs")
    flags.add_argument("--budget", type=float, default=math.inf, metavar="SECONDS", help="start nothing new after this")
    flags.add_argument("--slow", action="store_true", help="include what takes many minutes, such as compiling in128")
    return flags


def environment() -> dict[str, Any]:
    installed = {package.name: package.version for package in metadata.distributions()}
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    return {
        "gpu": torch.cuda.get_device_name() if DEVICE.type == "cuda" else None,
        "cpu_threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()} | {name: installed.get(name) for name in PACKAGES},
        "commit": commit.stdout.strip() or None,
    }


def wall_seconds(work: Callable[[], object]) -> float:
    """One call, from an idle device to an idle device."""
    synchronise = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    synchronise()
    start = time.perf_counter()
    work()
    synchronise()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], warmup: int = 2, repeats: int = 5) -> float:
    return statistics.median([wall_seconds(work) for _ in range(warmup + repeats)][warmup:])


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
        self.environment = environment()

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        self.save()

    def save(self) -> None:
        from fmengine.files import replacing

        if self.file:
            with replacing(self.file) as draft:
                draft.write_text(
                    json.dumps({**self.environment, "headline": self.headline, "rows": self.rows}, indent=1)
                )
