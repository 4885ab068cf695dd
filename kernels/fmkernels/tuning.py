"""Launch settings as data: a default for every problem, and tuned ones where a GPU was measured.

Nothing is autotuned at run time, so a job starts quickly and every run of it adds its floats in
the same order. `benchmarks/kernel_microbench.py --sweep` writes the tables that are read here.
"""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

FORMAT_VERSION = 1
Settings = TypeVar("Settings")
Problem = tuple[Any, ...]


def entry_name(name: str, problem: Problem) -> str:
    """A table's key, such as `attention.forward(1024, 64, torch.bfloat16)`."""
    return f"{name}({', '.join(map(str, problem))})"


@dataclass
class Table:
    """What a sweep found on one model of GPU."""

    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    library_wins: dict[str, list[Problem]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Table":
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != FORMAT_VERSION:
                raise ValueError(f"its format is version {stored['version']}")
            return cls(dict(stored["settings"]), dict(stored["library_wins"]))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"Cannot read the tuning table {path} ({error!r}). Delete it or sweep again.") from error

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        stored = {"version": FORMAT_VERSION, **dataclasses.asdict(self)}
        partial.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n", encoding="utf-8")
        partial.replace(path)


def table_path() -> Path:
    """Where this machine's table is kept: a file for each model of GPU."""
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    folder = os.environ.get("FMKERNELS_TUNING_DIR") or Path.home() / ".cache" / "fmkernels"
    return Path(folder) / f"{re.sub(r'[^a-z0-9]+', '-', device.lower())}.json"


@functools.cache
def _stored_table() -> Table:
    path = table_path()
    return Table.read(path) if path.exists() else Table()


@dataclass
class Trial:
    """A table on trial in place of the stored one, and the choices that were asked of it."""

    table: Table
    asked: dict[str, tuple["Tunable[Any]", Problem]] = field(default_factory=dict)


# A plain list and not a context variable: backward passes run on autograd's own threads.
_trials: list[Trial] = []


@contextmanager
def trying(table: Table) -> Iterator[Trial]:
    """Use `table` in place of the stored one. An empty table gives the defaults."""
    _trials.append(Trial(table))
    try:
        yield _trials[-1]
    finally:
        _trials.pop()


@dataclass(frozen=True, eq=False)
class Tunable(Generic[Settings]):
    """The launch settings of one kernel, or of kernels that must agree on them.

    A problem is the few ints, bools and dtypes that the best settings depend on. It leaves out
    the batch size, so that a sample's result does not depend on the batch that it is in.
    """

    name: str
    default: Callable[..., Settings]  # problem -> a frozen dataclass of ints and bools
    candidates: Callable[..., Iterable[Settings]]  # problem -> the others worth timing

    def __call__(self, *problem: Any) -> Settings:
        if not _trials:
            return _stored_settings(self, problem)
        _trials[-1].asked[entry_name(self.name, problem)] = (self, problem)
        return self.look_up(_trials[-1].table, problem)

    def look_up(self, table: Table, problem: Problem) -> Settings:
        tuned = table.settings.get(entry_name(self.name, problem))
        # Matching against the candidates retires an entry that a later kernel cannot run.
        candidates: Iterable[Any] = self.candidates(*problem) if tuned else ()
        matches = (each for each in candidates if dataclasses.asdict(each) == tuned)
        return next(matches, None) or self.default(*problem)


@functools.cache
def _stored_settings(tunable: Tunable[Settings], problem: Problem) -> Settings:
    return tunable.look_up(_stored_table(), problem)


@torch.compiler.assume_constant_result
def library_wins(op: str) -> tuple[Problem, ...]:
    """The problems on which a sweep on this GPU timed PyTorch's own op faster than ours."""
    table = _trials[-1].table if _trials else _stored_table()
    return tuple(map(tuple, table.library_wins.get(op, ())))
