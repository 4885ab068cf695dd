"""A run's folder: who may write it, and which checkpoints it keeps."""

import json
import logging
import math
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from fmengine.config import Config, load_config
from fmengine.errors import FmengineError
from fmengine.files import locked, replacing
from fmengine.store.bundle import (
    CONFIG,
    FORMAT_VERSION,
    Bundle,
    DamagedError,
    Parts,
    ResumeState,
    read_versioned,
    write_bundle,
)
from fmengine.store.disk import flush_to_disk, replace_text, writing

log = logging.getLogger(__name__)

MARKER = "run.json"
_RUN_NAMES = (CONFIG, "metrics.jsonl", "checkpoints", "samples", "tensorboard", "loss.png", "solvers.json")
_TREND = "trend.json"
_EARLY_SHARE = 16  # the best guides are trained for a sixteenth as long (Karras et al., arXiv 2406.02507)

Row = dict[str, Any]


def early_step(steps: int) -> int | None:
    """That of the checkpoint which a run of this length keeps as its guide. One step makes no model."""
    return steps // _EARLY_SHARE if steps >= 2 * _EARLY_SHARE else None


class LossTrend(BaseModel):
    """How the training loss stood at a checkpoint."""

    first: float | None = None
    level: float | None = None
    """The typical loss of the last few steps."""
    ceiling: float | None = None
    """The highest level that the steps so far make credible."""
    recent: list[float] = []
    """The last steps' own losses."""
    steps_diverged: int = 0
    """For how many steps in a row the level has been too high; 0 in a healthy run."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / MARKER).is_file()

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def rows(self) -> list[Row]:
        """The rows of metrics.jsonl, passing over blank, torn and foreign lines."""
        return [row for line in self._lines() if (row := _row_of(line))]

    def drop_rows_after(self, step: int) -> None:
        """They are about to be trained again. A torn last row goes too, but what a person wrote stays."""
        lines = self._lines()
        if lines and lines[-1].startswith(b"{") and not lines[-1].endswith(b"\n") and not _row_of(lines[-1]):
            lines.pop()
        kept = (line for line in lines if (_row_of(line) or {"step": step})["step"] <= step)
        with writing(self.metrics), replacing(self.metrics) as draft:
            draft.write_bytes(b"".join(line if line.endswith(b"\n") else line + b"\n" for line in kept))
            flush_to_disk(draft)

    def config_of_metrics(self) -> Config | None:
        """None until a row has been logged."""
        return load_config(self.path / CONFIG) if self.rows() else None

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:08d}"

    def checkpoint_steps(self) -> list[int]:
        """Newest first."""
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self._checkpoints.glob("step-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def newest_checkpoint(self, parts: Iterable[str] | None = None) -> Bundle | None:
        """The newest one whose named parts (by default all) are whole; None if the run has saved none yet."""
        if self.exists:
            read_versioned(self.path / MARKER)
        steps = self.checkpoint_steps()
        for step in steps:
            try:
                return Bundle.open(self.checkpoint(step), parts)
            except DamagedError as error:
                if step == steps[-1]:
                    raise DamagedError(
                        f"{error} No earlier checkpoint is left: restore one from a backup, or start a new run."
                    ) from None
                log.warning("%s Using the checkpoint before it.", error)
        return None

    def checkpoint_to_use(self, parts: Iterable[str] | None = None) -> Bundle | None:
        """The one that stands for the run: its newest, or its best if the run had diverged by then."""
        newest = self.newest_checkpoint(parts)
        if newest is None or not self.trend(newest.step).steps_diverged:
            return newest
        if (best := self.best_step()) is None:
            raise FmengineError(
                f"{self.path} diverged before its first checkpoint. Train again with a lower train.learning_rate, "
                f"or give {newest.path} to use its weights all the same."
            )
        log.warning("%s had diverged by step %d. Using its best checkpoint, at step %d.", self.path, newest.step, best)
        return Bundle.open(self.checkpoint(best), parts)

    def early_checkpoint(self, step: int) -> Path:
        """The best guide to the weights at `step`. One more than half as well trained is too like them."""
        earlier = [one for one in self.checkpoint_steps() if 0 < one <= step / 2]
        if not earlier:
            raise FmengineError(
                f"{self.path} has no checkpoint from before step {step // 2 + 1} to guide with. Train the same run "
                "for a sixteenth of the steps into another folder, and give that as --guide."
            )
        return self.checkpoint(min(earlier, key=lambda one: abs(math.log(one * _EARLY_SHARE / step))))

    def trend(self, step: int) -> LossTrend:
        """Empty for a checkpoint that has no record of it."""
        try:
            return LossTrend.model_validate_json((self.checkpoint(step) / _TREND).read_bytes())
        except (OSError, ValidationError):
            return LossTrend()

    def best_step(self) -> int | None:
        """Of the checkpoint with the lowest training loss; None if the run had diverged at every one."""
        levels = self._levels()
        return min(levels, key=levels.__getitem__, default=None)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder if need be, and be its only writer. If no run begins there, no new folder is left."""
        self._refuse_foreign_files()
        with ExitStack() as stack:
            with writing(self.path):
                made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
                stack.enter_context(
                    locked(self.path, f"Another job is writing {self.path}. Stop it, or change output_dir.")
                )
            try:
                yield
            finally:
                if not self.exists:
                    with suppress(OSError):
                        (self.path / ".lock").unlink()
                        for folder in made:
                            folder.rmdir()

    def begin(self, config: Config, step: int) -> None:
        """Get ready to train on from `step`, that of the newest whole checkpoint."""
        replace_text(self.path / MARKER, json.dumps({"format_version": FORMAT_VERSION}))
        replace_text(self.path / CONFIG, config.to_json())
        with writing(self._checkpoints):
            for unfinished in self._checkpoints.glob(".*.step-*"):
                shutil.rmtree(unfinished)
            for damaged in (later for later in self.checkpoint_steps() if later > step):
                self._rename(damaged, "damaged")

    def add_checkpoint(
        self, config: Config, step: int, parts: Parts, progress: ResumeState, trend: LossTrend | None = None
    ) -> None:
        texts = {_TREND: trend.model_dump_json()} if trend else None
        write_bundle(self.checkpoint(step), config, step, parts, progress, texts)
        with writing(self._checkpoints):
            # Until the run has ended well, nobody knows whether a slow rise of its loss is the start of a climb.
            best, levels = self.best_step(), self._levels()
            if best is not None and step == config.train.steps and step in levels:
                has_doubled = levels[step] - levels[best] > abs(levels[best])
                best = best if has_doubled else None
            for old in self.checkpoint_steps()[config.train.keep_checkpoints :]:
                if old != best and not self._is_promised(old, config):
                    shutil.rmtree(self._rename(old, ""))  # hidden first: a half-removed one must not look damaged

    @property
    def _checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def _lines(self) -> list[bytes]:
        return self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.is_file() else []

    def _levels(self) -> dict[int, float]:
        """The loss at each checkpoint that had not diverged, newest first."""
        trends = {step: self.trend(step) for step in self.checkpoint_steps()}
        # One with no record stands where the record begins.
        unrecorded = next((trend.first for trend in trends.values() if trend.first is not None), 0.0)
        healthy = {step: trend.level for step, trend in trends.items() if not trend.steps_diverged}
        return {step: unrecorded if level is None else level for step, level in healthy.items()}

    def _is_promised(self, step: int, config: Config) -> bool:
        """A milestone, the guide, the end of a run since made longer, or one of more than today's config would keep.

        Its own config counts too, so that a resume with other settings removes nothing that was to be kept.
        """
        if step in config.train.milestones:
            return True
        try:
            then = Bundle.open(self.checkpoint(step), ()).config.train
        except DamagedError:
            return False
        promised = (then.steps, early_step(then.steps), *then.milestones)
        return step in promised or then.keep_checkpoints > config.train.keep_checkpoints

    def _rename(self, step: int, prefix: str) -> Path:
        path = self.checkpoint(step)
        return path.rename(path.with_name(f"{prefix}.{uuid.uuid4().hex[:8]}.{path.name}"))

    def _refuse_foreign_files(self) -> None:
        taken = [name for name in _RUN_NAMES if (self.path / name).exists()]
        if taken and not self.exists:
            raise FmengineError(
                f"{self.path} is not an fmengine run, and training would overwrite its {taken[0]}. Change output_dir."
            )


def _row_of(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
