"""metrics.jsonl and TensorBoard: each step is counted in exactly one row, however often the run restarts."""

import json
import math
import os
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fmengine.ranks import Ranks
from fmengine.store import RunFolder, StepRecord
from fmengine.store.disk import flush_to_disk, writing
from fmengine.training.stepper import StepResult

Row = dict[str, Any]


class Window:
    """The steps since the last row. Their results stay on the device until a row or a checkpoint needs them."""

    def __init__(self, ranks: Ranks, unlogged: dict[int, StepRecord]) -> None:
        self._ranks = ranks
        self._read = dict(unlogged)
        self._unread: dict[int, StepResult] = {}

    def add(self, step: int, result: StepResult) -> None:
        self._unread[step] = result

    def read(self) -> dict[int, StepRecord]:
        """Every rank calls this; it waits for the device."""
        unread, self._unread = self._unread, {}
        if unread:
            losses = torch.stack([result.loss for result in unread.values()]).double() / self._ranks.world_size
            counts = losses.new_tensor([result.unreadable_images for result in unread.values()])
            totals = torch.stack([losses, counts], dim=1)
            dist.all_reduce(totals)
            norms = torch.stack([result.gradient_norm for result in unread.values()]).tolist()
            for (step, result), (loss, count), norm in zip(unread.items(), totals.tolist(), norms, strict=True):
                loss, norm = (loss, norm) if result.applied else (None, None)
                self._read[step] = StepRecord(loss=loss, gradient_norm=norm, unreadable_images=int(count))
        return dict(self._read)

    def close_row(self) -> Row:
        steps, self._read = self.read(), {}
        losses = [record.loss for record in steps.values() if record.loss is not None]
        norms = [record.gradient_norm for record in steps.values() if record.gradient_norm is not None]
        row: Row = {"loss": statistics.fmean(losses) if losses else None, "gradient_norm": max(norms, default=None)}
        if skipped := [step for step, record in steps.items() if record.loss is None]:
            row["skipped_steps"] = skipped
        if unreadable := sum(record.unreadable_images for record in steps.values()):
            row["unreadable_images"] = unreadable
        return row


class MetricsLog:
    """Rank 0's files. Writes are few and small, so they are made at once, where a full disk can be reported."""

    def __init__(self, folder: RunFolder) -> None:
        self._rows = folder.metrics
        self._events = folder.tensorboard / f"events.out.tfevents.{time.time_ns()}.fmengine"

    def rewind(self, step: int) -> int:
        """Drop rows after `step`, which are about to be trained again, and a torn last line. The last step kept."""
        last = 0
        with writing(self._rows), self._rows.open("a+b") as file:
            file.seek(0)
            kept_bytes = 0
            for line in file:
                logged = _step_of(line)
                if logged is None or logged > step:
                    break
                last, kept_bytes = logged, kept_bytes + len(line)
            os.truncate(self._rows, kept_bytes)
        self._add_event(Event(file_version="brain.Event:2"))
        # TensorBoard hides what earlier files hold from a START event's step on.
        self._add_event(Event(step=last + 1, session_log=SessionLog(status=SessionLog.START)))
        return last

    def add(self, row: Row) -> None:
        # JSON has no NaN, and a score can be one.
        row = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
        }
        with writing(self._rows), self._rows.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        values = [Summary.Value(tag=key, simple_value=value) for key, value in row.items() if isinstance(value, float)]
        self._add_event(Event(step=row["step"], summary=Summary(value=values)))

    def flush(self) -> None:
        """Before a checkpoint, so that no power cut leaves the log behind it."""
        with writing(self._rows):
            flush_to_disk(self._rows)

    def _add_event(self, event: Event) -> None:
        event.wall_time = time.time()
        with writing(self._events):
            self._events.parent.mkdir(exist_ok=True)
            with self._events.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else None
    except (ValueError, KeyError, TypeError):
        return None
