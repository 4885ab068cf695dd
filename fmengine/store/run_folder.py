"""A run's folder: who may write it, and which checkpoints it keeps."""

import fcntl
import json
import logging
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fmengine.config import Config, load_config
from fmengine.errors import FmengineError
from fmengine.store.bundle import (
    CONFIG,
    FORMAT_VERSION,
    Bundle,
    DamagedError,
    Parts,
    Progress,
    read_versioned,
    write_bundle,
)
from fmengine.store.disk import replace_text, writing

log = logging.getLogger(__name__)

MARKER = "run.json"
_RUN_NAMES = (CONFIG, "metrics.jsonl", "checkpoints", "samples", "tensorboard", "loss.png", "solvers.json")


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

    def config_of_metrics(self) -> Config | None:
        """None until a row has been logged."""
        has_rows = self.metrics.is_file() and self.metrics.stat().st_size > 0
        return load_config(self.path / CONFIG) if has_rows else None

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

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder if need be, and be its only writer. The lock ends with the process, however that ends."""
        self._refuse_foreign_files()
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FmengineError(f"Another job is writing {self.path}. Stop it, or change output_dir.") from None
            except OSError as error:
                raise FmengineError(
                    f"Cannot lock {self.path}: {error.strerror}. Put output_dir on a file system with flock."
                ) from None
            yield

    def begin(self, config: Config, step: int) -> None:
        """Get ready to train on from `step`, that of the newest whole checkpoint."""
        replace_text(self.path / MARKER, json.dumps({"format_version": FORMAT_VERSION}))
        replace_text(self.path / CONFIG, config.model_dump_json(indent=2))
        with writing(self._checkpoints):
            for unfinished in self._checkpoints.glob(".*.step-*"):
                shutil.rmtree(unfinished)
            for damaged in (later for later in self.checkpoint_steps() if later > step):
                self._rename(damaged, "damaged")

    def add_checkpoint(self, config: Config, step: int, parts: Parts, progress: Progress) -> None:
        write_bundle(self.checkpoint(step), config, step, parts, progress)
        with writing(self._checkpoints):
            for old in self.checkpoint_steps()[config.train.keep_checkpoints :]:
                if not self._is_milestone(old, config):
                    shutil.rmtree(self._rename(old, ""))  # hidden first: a half-removed one must not look damaged

    @property
    def _checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def _is_milestone(self, step: int, config: Config) -> bool:
        """By today's config or by its own, so that a resume which forgets the setting costs no milestone."""
        try:
            return step in (*config.train.milestones, *Bundle.open(self.checkpoint(step), ()).config.train.milestones)
        except DamagedError:
            return step in config.train.milestones

    def _rename(self, step: int, prefix: str) -> Path:
        path = self.checkpoint(step)
        return path.rename(path.with_name(f"{prefix}.{uuid.uuid4().hex[:8]}.{path.name}"))

    def _refuse_foreign_files(self) -> None:
        taken = [name for name in _RUN_NAMES if (self.path / name).exists()]
        if taken and not self.exists:
            raise FmengineError(
                f"{self.path} is not an fmengine run, and training would overwrite its {taken[0]}. Change output_dir."
            )
