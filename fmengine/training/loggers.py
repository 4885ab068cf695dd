"""Rows of metrics, and where they go. Each step is counted in exactly one row, however often the run restarts."""

import json
import math
import statistics
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec

import torch
import torch.distributed as dist
from rich.console import Console
from torch import Tensor

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.files import in_utf8
from fmengine.progress import bar_on
from fmengine.ranks import Ranks
from fmengine.store import RunFolder, StepRecord, without_local_details
from fmengine.store.disk import flush_to_disk, replace_text, writing
from fmengine.store.run_folder import Row

Logger = Callable[[Row], object]

_SUMMARY = {"loss": "loss {:.4f}", "images_per_second": "{:,.1f} img/s", "tflops_per_device": "{:.3g} TFLOP/s"}
_UNSHOWN = {"step", "learning_rate", "gradient_norm", "skipped_steps", "unreadable_images", "peak_memory_gb"}


@dataclass(frozen=True)
class StepResult:
    """Its tensors are still on the device: reading one would wait for it."""

    loss: Tensor
    """The mean over this rank's samples."""
    gradient_norm: Tensor | None
    unreadable_images: int

    @property
    def applied(self) -> bool:
        """False, on all ranks, if a non-finite loss or gradient made the step change nothing."""
        return self.gradient_norm is not None


class Unlogged:
    """The steps since the last row. Their results stay on the device until a row or a checkpoint needs them."""

    def __init__(self, ranks: Ranks, earlier: dict[int, StepRecord], on_loss: Callable[[float], None]) -> None:
        self._ranks, self._on_loss = ranks, on_loss
        self._read = dict(earlier)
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
            # Not stacked with the losses: an offloaded optimiser keeps its norms on the host.
            applied = {step: one.gradient_norm for step, one in unread.items() if one.gradient_norm is not None}
            norms = dict(zip(applied, torch.stack([*applied.values()]).tolist(), strict=True)) if applied else {}
            for step, (loss, count) in zip(unread, totals.tolist(), strict=True):
                if step in norms:
                    self._on_loss(loss)
                loss = loss if step in norms else None
                self._read[step] = StepRecord(loss=loss, gradient_norm=norms.get(step), unreadable_images=int(count))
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


class Logbook:
    """Rank 0's metrics.jsonl, TensorBoard, W&B and the user's callbacks. `stack` closes them."""

    def __init__(self, config: Config, folder: RunFolder, callbacks: Sequence[Logger], stack: ExitStack) -> None:
        self._config, self._folder, self._stack = config, folder, stack
        self._loggers = list(callbacks)

    def open(self, step: int) -> int:
        """Drop the rows after `step`, which are about to be trained again. Gives the last step that has a row."""
        self._folder.drop_rows_after(step)
        last = max((row["step"] for row in self._folder.rows()), default=0)
        services = [_tensorboard(self._folder, last)]
        if self._config.train.wandb_project:
            services.append(_wandb(self._config, self._folder))
        self._loggers[:0] = map(self._stack.enter_context, services)
        return last

    def add(self, row: Row) -> None:
        # JSON has no NaN, and a score can be one.
        line = json.dumps({key: None if _is_float(one) and not math.isfinite(one) else one for key, one in row.items()})
        with writing(self._folder.metrics), self._folder.metrics.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
        for logger in self._loggers:
            logger(json.loads(line))

    def flush(self) -> None:
        """Before a checkpoint, so that no power cut leaves the log behind it."""
        with writing(self._folder.metrics):
            flush_to_disk(self._folder.metrics)


def check_loggers(config: Config, callbacks: object) -> None:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise FmengineError("callbacks must be a list of functions, each called as callback(row).")
    if config.train.wandb_project and not find_spec("wandb"):
        raise FmengineError("train.wandb_project needs Weights & Biases. Run `pip install wandb`, or remove the key.")


def _is_float(value: object) -> bool:
    return isinstance(value, float)


@contextmanager
def _tensorboard(folder: RunFolder, last_step: int) -> Iterator[Logger]:
    from torch.utils.tensorboard import SummaryWriter

    def log(row: Row) -> None:
        with writing(folder.tensorboard):
            for key in filter(lambda key: _is_float(row[key]), row):
                writer.add_scalar(key, row[key], row["step"])
            writer.flush()

    with in_utf8(folder.path) as run:
        with writing(folder.tensorboard):
            writer = SummaryWriter(run / folder.tensorboard.name, purge_step=last_step + 1)
        try:
            yield log
        finally:
            with writing(folder.tensorboard):
                writer.close()


@contextmanager
def _wandb(config: Config, folder: RunFolder) -> Iterator[Logger]:
    import wandb

    id_file = folder.path / "wandb" / "run-id"
    if not id_file.is_file():
        replace_text(id_file, uuid.uuid4().hex[:16])
    try:
        run = wandb.init(
            project=config.train.wandb_project,
            id=id_file.read_text("utf-8").strip(),
            resume="allow",
            reinit="create_new",  # beside any run of the user's own
            name=folder.path.name,
            dir=folder.path,
            config=without_local_details(config).model_dump(mode="json"),
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise FmengineError(
            f"W&B did not start for train.wandb_project: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    # W&B's own step cannot go back, so it would drop the rows that a resume trains again.
    run.define_metric("*", step_metric="step")
    exit_code = 1
    try:
        yield lambda row: run.log({key: value for key, value in row.items() if isinstance(value, int | float)})
        exit_code = 0
    finally:
        run.finish(exit_code)


class Terminal:
    """A live bar, or one line for each row of metrics when the output is a log file."""

    def __init__(self, steps: int, visible: bool) -> None:
        self._steps = steps
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=not visible)
        self._live = visible and self._console.is_terminal
        self._bar = bar_on(self._console)
        self._task = self._bar.add_task("", total=steps)
        self._began = (0, 0.0)

    def begin(self, step: int) -> None:
        self._began = (step, time.perf_counter())
        self._bar.reset(self._task, completed=step)
        if self._live:
            self._bar.start()

    def close(self) -> None:
        if self._live:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def advance(self) -> None:
        self._bar.advance(self._task)

    def show(self, row: Row) -> None:
        summary = "  ".join(text.format(row[key]) for key, text in _SUMMARY.items() if row.get(key) is not None)
        scores = [f"{key} {value:.4g}" for key, value in row.items() if key not in _SUMMARY.keys() | _UNSHOWN]
        self._bar.update(self._task, description=summary)
        if scores or not self._live or row["step"] == self._steps:
            self.say(
                "  ".join(
                    [f"step {row['step']}/{self._steps}", summary, *scores, self._time_left(row["step"])]
                ).rstrip()
            )

    def _time_left(self, step: int) -> str:
        first_step, first_time = self._began
        if step in (first_step, self._steps):
            return ""
        seconds = (time.perf_counter() - first_time) / (step - first_step) * (self._steps - step)
        return f"{timedelta(seconds=round(seconds))} left"
