"""What the terminal shows: a live bar, or one line for each row of metrics when the output is a log file."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fmengine.training.metrics import Row

_SUMMARY = {"loss": "loss {:.4f}", "images_per_second": "{:,.1f} img/s", "tflops_per_device": "{:.3g} TFLOP/s"}
_UNSHOWN = {"step", "learning_rate", "gradient_norm", "skipped_steps", "unreadable_images", "peak_memory_gb"}


class Display:
    def __init__(self, steps: int, visible: bool) -> None:
        self._steps = steps
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=not visible)
        self._live = visible and self._console.is_terminal
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, refresh_per_second=2, speed_estimate_period=600)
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
        if scores or not self._live:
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
