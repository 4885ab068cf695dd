"""The training loop: step, checkpoint, evaluate, log."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from fmengine.config import Config
from fmengine.data import Batch
from fmengine.errors import FmengineError
from fmengine.ranks import Ranks
from fmengine.store import Progress, StoredModel, TrainedField, build_field
from fmengine.training.checkpointer import Checkpointer
from fmengine.training.display import Display
from fmengine.training.held_out import HeldOutLoss
from fmengine.training.metrics import MetricsLog, Row, Window
from fmengine.training.schedule import learning_rate
from fmengine.training.stepper import Stepper
from fmengine.training.stopping import WRITE_FAILED, StopRequests, TrainingStopped

OnEvaluate = Callable[[TrainedField, int], dict[str, float]]


@dataclass
class Loop:
    """Every rank runs it. `step` is always the number of steps taken so far."""

    config: Config
    ranks: Ranks
    stepper: Stepper
    batches: Iterator[Batch]
    data_fingerprint: str
    flops_per_image: float
    checkpointer: Checkpointer
    stop: StopRequests
    window: Window
    log: MetricsLog
    display: Display
    held_out_loss: HeldOutLoss
    on_evaluate: OnEvaluate | None
    own_network: nn.Module | None
    _timed_since: tuple[int, float] = field(init=False)
    _skipped_in_a_row: int = field(init=False, default=0)

    def run(self, start: int) -> None:
        self._timed_since = (start, time.perf_counter())
        self.display.begin(start)
        if self.ranks.on_first_rank(lambda: self.log.rewind(start)) == start:
            self.window.close_row()  # logged already
        elif self._row_is_due(start):
            self._report(start)  # the last job ended between this checkpoint and its row
        for step in range(start + 1, self.config.train.steps + 1):
            if self.checkpointer.has_failed:
                self.stop.request(WRITE_FAILED)
            stop_reason = self.stop.vote()
            self._take(step)
            if reason := stop_reason():
                self._stop(step, reason)
            # The checkpoint comes first, so that an evaluation that fails costs no training.
            if self._checkpoint_is_due(step):
                self._save(step, background=step < self.config.train.steps)
            if self._row_is_due(step):
                self._report(step)

    def _take(self, step: int) -> None:
        result = self.stepper(self.batches, step - 1)
        self.window.add(step, result)
        self.display.advance()
        if result.applied:
            self._skipped_in_a_row = 0
            return
        self._skipped_in_a_row += 1
        self.display.say(f"Step {step} was skipped: its loss or gradient is not finite.")
        if self._skipped_in_a_row >= min(self.config.train.max_skipped_steps, self.config.train.steps):
            self._write_row(self._training_row(step))
            self.checkpointer.wait()
            raise FmengineError(
                f"Stopped at step {step}: {self._skipped_in_a_row} steps in a row had a non-finite loss or gradient. "
                "None reached the weights or a checkpoint. Start a run with a lower train.learning_rate "
                "(train.init_from can keep these weights), or resume with precision=fp32."
            )

    def _stop(self, step: int, reason: str) -> None:
        self._save(step, background=False)  # first raises the error of a failed checkpoint, if that is the reason
        if self._row_is_due(step) and not self._evaluation_is_due(step):  # the next job makes up an evaluation
            self._write_row(self._training_row(step))
        raise TrainingStopped(f"Stopped by {reason} and saved at step {step}. Run the same command to resume.")

    def _save(self, step: int, background: bool) -> None:
        if not all(self.ranks.gather(self.stepper.is_finite())):
            raise FmengineError(f"The weights overflowed by step {step} and were not saved. Lower train.learning_rate.")
        unlogged = self.window.read()
        progress = Progress(updates=self.stepper.updates, data_fingerprint=self.data_fingerprint, unlogged=unlogged)
        self.ranks.on_first_rank(self.log.flush)
        self.checkpointer.save(step, self.stepper.parts(), progress, background)

    def _report(self, step: int) -> None:
        row = self._training_row(step)
        if self._evaluation_is_due(step):
            row |= self._evaluate(step)
        self._write_row(row)
        self.display.show(row)
        self._timed_since = (step, time.perf_counter())

    def _write_row(self, row: Row) -> None:
        self.ranks.on_first_rank(lambda: self.log.add(row))

    def _training_row(self, step: int) -> Row:
        row = {"step": step, **self.window.close_row(), "learning_rate": learning_rate(self.config.train, step - 1)}
        first_step, first_time = self._timed_since
        if step > first_step:
            speed = (step - first_step) * self.config.train.batch_size / (time.perf_counter() - first_time)
            row["images_per_second"] = speed
            row["tflops_per_device"] = speed * self.flops_per_image / self.ranks.world_size / 1e12
        if self.ranks.device.type == "cuda":
            row["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        return row

    def _evaluate(self, step: int) -> dict[str, float]:
        if not (self.config.eval.held_out_images or self.on_evaluate):
            return {}
        ema = self._ema_field(step)
        scores = self.held_out_loss(ema, self.ranks, self.stepper.layout.micro_batch)
        if self.on_evaluate:
            scores |= {name: float(value) for name, value in self.on_evaluate(ema, step).items()}
        return scores

    def _ema_field(self, step: int) -> TrainedField:
        model = StoredModel(self.config, self.stepper.ema_weights(), step, Path(self.config.output_dir))
        return build_field(model, self.ranks.device, network=self.own_network)

    def _checkpoint_is_due(self, step: int) -> bool:
        train = self.config.train
        return step % train.checkpoint_every == 0 or step in (train.steps, *train.milestones)

    def _evaluation_is_due(self, step: int) -> bool:
        return step % self.config.eval.every == 0 or step == self.config.train.steps

    def _row_is_due(self, step: int) -> bool:
        return step % self.config.train.log_every == 0 or self._evaluation_is_due(step)
