"""A training run: its set-up, its loop and its step."""

import gc
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fmengine import rng
from fmengine.config import Config
from fmengine.data import Batch, read_batches, training_batches
from fmengine.errors import FmengineError
from fmengine.flow import Draw, Draws, build_objective
from fmengine.models import Network, network_of
from fmengine.precision import full_float32
from fmengine.ranks import Ranks, joined
from fmengine.store import Bundle, ResumeState, RunFolder, StoredModel, TrainedField, build_field
from fmengine.store.run_folder import LossTrend, Row, early_step
from fmengine.training.checkpoints import Checkpointer, Parts, Untrained
from fmengine.training.distill import HARMLESS_LOSS, settle_student
from fmengine.training.loggers import Logbook, Logger, StepResult, Terminal, Unlogged, check_loggers
from fmengine.training.optimizers import Ema, Muon, ema_decay, learning_rate, optimizer_for, parameter_groups
from fmengine.training.settle import settle
from fmengine.training.sizing import Layout, choose_layout, with_affordable_evaluation
from fmengine.training.stopping import (
    DIVERGED_STEPS,
    WRITE_FAILED,
    StopRequests,
    TrainingDiverged,
    TrainingStopped,
    follow,
)
from fmengine.training.zero import Zero

Loss = Callable[[Any, Tensor, Tensor, Tensor, Tensor | None], Tensor]
OnEvaluate = Callable[[TrainedField, int], dict[str, float]]

_MOMENTS = ("exp_avg", "exp_avg_sq")


def train(
    config: Config,
    on_evaluate: OnEvaluate | None = None,
    network: nn.Module | None = None,
    dataset: Any = None,
    loss: Loss | None = None,
    callbacks: Sequence[Logger] = (),
) -> None:
    """Train up to `train.steps`, alone or as one rank of a job, resuming whatever `output_dir` holds.

    Every rank calls `on_evaluate(ema_field, step)` each `eval.every` steps and at the end; its result is logged.
    A `network` of your own is called as `network(x, t)` or `network(x, t, cond)`, and ends up with the EMA weights.
    `loss(network, x0, x1, t, cond)` gives one value a sample. Rank 0 calls each callback with each row of metrics.
    Raises TrainingStopped, after saving, on a signal or the launcher's death, and TrainingDiverged if the loss climbs.
    """
    optimizer_for(config.train)  # a missing apex is refused before any work
    check_loggers(config, callbacks)
    if loss is not None and not callable(loss):
        raise FmengineError(f"loss must be a function, loss(network, x0, x1, t, cond), not {type(loss).__name__}.")
    if loss is not None and config.is_student:
        raise FmengineError("A student has its own loss, on its teacher's trajectories. Leave out `loss`.")
    with joined(training=True) as ranks, ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []))
        try:
            Trainer(config, on_evaluate, network, dataset, loss, callbacks, ranks, stack).run()
        except torch.OutOfMemoryError:
            raise FmengineError(
                "The GPU ran out of memory. Set a smaller train.micro_batch_size, or "
                "model.activation_checkpointing=true; the run resumes with either."
            ) from None
    gc.collect()  # the engine is full of cycles, and would hold its gigabytes through whatever the caller does next


class Trainer:
    """The set-up and the loop, on every rank. `step` is always the number of steps taken so far."""

    def __init__(
        self,
        config: Config,
        on_evaluate: OnEvaluate | None,
        own: nn.Module | None,
        dataset: Any,
        loss: Loss | None,
        callbacks: Sequence[Logger],
        ranks: Ranks,
        stack: ExitStack,
    ) -> None:
        self.ranks, self.on_evaluate, self.own, self.own_loss = ranks, on_evaluate, own, loss
        self.stop = StopRequests(ranks)
        self.terminal = stack.enter_context(closing(Terminal(config.train.steps, visible=ranks.is_first)))
        self.folder = folder = RunFolder(Path(config.output_dir).expanduser().absolute())
        ranks.on_first_rank(lambda: stack.enter_context(folder.claimed()))
        checkpoint = ranks.on_first_rank(folder.newest_checkpoint)
        ranks.on_every_rank(lambda: _check_visible(checkpoint, ranks))
        logged = None if checkpoint else ranks.on_first_rank(folder.config_of_metrics)
        settle_run = settle_student if config.is_student else settle
        self.data = ranks.on_every_rank(lambda: settle_run(config, checkpoint, logged, own, dataset))
        self.terminal.say(self.data.description)
        self.start = checkpoint.step if checkpoint else 0
        if self.start > self.data.config.train.steps:
            raise FmengineError(f"{folder.path} is already at step {self.start}. Raise train.steps to go on.")

        network = network_of(self.data.config, own)
        self.workload = network.workload(ranks.device)
        self.config = config = with_affordable_evaluation(self.data.config, self.workload, ranks.device)
        layout = choose_layout(config, network, self.workload, ranks)
        self.evaluates = bool(config.eval.held_out_images or on_evaluate)
        ranks.on_every_rank(lambda: self._check_kernels(network, layout))
        start = checkpoint or self.data.initial_weights
        self.learner = Learner(config, network, layout, ranks, self.data.loss or loss, start, self.data.draws)
        stack.callback(self.learner.close)

        ranks.on_first_rank(lambda: folder.begin(config, self.start))
        self.batches = training_batches(
            self.data.dataset,
            seed=config.seed,
            batch_size=config.train.batch_size,
            micro_batch=layout.micro_batch,
            rank=ranks.rank,
            world_size=ranks.world_size,
            start_step=self.start,
            flip=config.data.flip,
            device=ranks.device,
        )
        stack.enter_context(self.batches)
        self.logbook = Logbook(config, folder, callbacks, stack)
        self.last_logged = ranks.on_first_rank(lambda: self.logbook.open(self.start))
        self.checkpointer = stack.enter_context(closing(Checkpointer(config, folder, ranks, self.workload.parameters)))
        self.trend = trend = ranks.on_first_rank(lambda: folder.trend(self.start)) if checkpoint else LossTrend()
        progress = checkpoint.manifest.progress if checkpoint else None
        earlier = progress.unlogged if progress else {}
        harmless = HARMLESS_LOSS if config.is_student else 0.0
        self.unlogged = Unlogged(ranks, earlier, lambda value: follow(trend, value, config.train.batch_size, harmless))
        self.skipped_in_a_row = 0
        stack.enter_context(self.stop.catching_signals())

    def run(self) -> None:
        steps = self.config.train.steps
        self.terminal.say(self._plan())
        self.terminal.begin(self.start)
        self.timed_since = (self.start, time.perf_counter())
        if self.last_logged == self.start:
            self.unlogged.close_row()
        elif self._row_is_due(self.start):
            self._report(self.start)  # the last job ended between this checkpoint and its row
        for step in range(self.start + 1, steps + 1):
            if self.checkpointer.has_failed:
                self.stop.request(WRITE_FAILED)
            stop_reason = self.stop.vote()
            self._take(step)
            if reason := stop_reason():
                self._stop(step, reason)
            # The checkpoint comes first, so that an evaluation that fails costs no training.
            if saved := self._checkpoint_is_due(step):
                self._save(step, background=step < steps)
            if self._row_is_due(step):
                self._report(step)
            if min(self.trend.steps_diverged, step - self.start) >= DIVERGED_STEPS:
                if not saved:
                    self._save(step, background=False)
                self._give_up_climbing(step)
        if self.trend.steps_diverged:
            self._give_up_climbing(steps)
        if self.own is not None:
            self._ema(steps).copy_into(self.own)

    def _take(self, step: int) -> None:
        result = self.learner.step(self.batches, step - 1)
        self.unlogged.add(step, result)
        self.terminal.advance()
        self.skipped_in_a_row = 0 if result.applied else self.skipped_in_a_row + 1
        if not result.applied:
            self.terminal.say(f"Step {step} was skipped: its loss or gradient is not finite.")
        if self.skipped_in_a_row >= min(self.config.train.max_skipped_steps, self.config.train.steps):
            self._log(self._training_row(step))
            self._give_up(
                f"Stopped at step {step}: {self.skipped_in_a_row} steps in a row had a non-finite loss or gradient. "
                "None reached the weights or a checkpoint, so resuming with precision=fp32 may get past them."
            )

    def _stop(self, step: int, reason: str) -> NoReturn:
        self._save(step, background=False)  # first raises the error of a failed checkpoint, if that is the reason
        if self._row_is_due(step) and not self._evaluation_is_due(step):  # the next job makes up an evaluation
            self._log(self._training_row(step))
        raise TrainingStopped(f"Stopped by {reason} and saved at step {step}. Run the same command to resume.")

    def _give_up_climbing(self, step: int) -> NoReturn:
        first, level = self.trend.first, self.trend.level
        self._give_up(f"The run diverged: its loss began at {first:,.3g} and is {level:,.6g} at step {step}.")

    def _give_up(self, cause: str) -> NoReturn:
        self.checkpointer.wait()
        cure = "Train into a new output_dir with a lower train.learning_rate"
        if (best := self.ranks.on_first_rank(self.folder.best_step)) is None:
            raise TrainingDiverged(f"{cause} It has no good checkpoint. {cure}.")
        raise TrainingDiverged(
            f"{cause} Its best checkpoint is {self.folder.checkpoint(best)}. {cure}, and that as train.init_from."
        )

    def _save(self, step: int, background: bool) -> None:
        if not all(self.ranks.gather(self.learner.is_finite())):
            self._give_up(f"The run diverged: its weights overflowed by step {step} and were not saved.")
        fingerprint, unlogged = self.data.dataset.fingerprint, self.unlogged.read()
        progress = ResumeState(updates=self.learner.updates, data_fingerprint=fingerprint, unlogged=unlogged)
        self.ranks.on_first_rank(self.logbook.flush)
        self.checkpointer.save(step, self.learner.parts(), progress, self.trend, background)

    def _report(self, step: int) -> None:
        row = self._training_row(step)
        # Sampling from diverged weights may fail, and would then hide the cause.
        if self.evaluates and self._evaluation_is_due(step) and not self.trend.steps_diverged:
            row |= self._evaluate(step)
            gc.collect()  # an exception caught in a library leaves a cycle, which would keep the field's weights
        self._log(row)
        self.terminal.show(row)
        self.timed_since = (step, time.perf_counter())

    def _evaluate(self, step: int) -> dict[str, float]:
        field = build_field(self._ema(step), self.ranks.device, network=self.own)
        scores = self._held_out_loss(field)
        theirs = self.on_evaluate(field, step) if self.on_evaluate else {}
        return scores | {name: float(value) for name, value in theirs.items()}

    def _log(self, row: Row) -> None:
        self.ranks.on_first_rank(lambda: self.logbook.add(row))

    def _training_row(self, step: int) -> Row:
        row = {"step": step, **self.unlogged.close_row(), "learning_rate": learning_rate(self.config.train, step - 1)}
        first_step, first_time = self.timed_since
        if step > first_step:
            speed = (step - first_step) * self.config.train.batch_size / (time.perf_counter() - first_time)
            row["images_per_second"] = speed
            row["tflops_per_device"] = speed * self.workload.train_flops_per_image / self.ranks.world_size / 1e12
        if self.ranks.device.type == "cuda":
            row["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        return row

    def _held_out_loss(self, field: TrainedField) -> dict[str, float]:
        """On fixed samples, with fixed noise and uniform t: a curve that can be compared between runs."""
        # With nothing held out, the same measure on the training data still shows progress, under its own name.
        held_out = self.data.held_out
        name, dataset = ("ema_training_loss", self.data.dataset) if held_out is None else ("held_out_loss", held_out)
        count = min(self.config.eval.held_out_images, len(dataset))
        positions = [index * len(dataset) // count for index in self.ranks.share(count)]  # folders are sorted by class
        total, seen = 0.0, 0
        _seed_torch(self.config, -1, self.ranks)
        with (
            field.scope(),
            torch.set_grad_enabled(self.own_loss is not None),  # it may take derivatives in x or t
            read_batches(dataset, positions, self.learner.layout.micro_batch, self.ranks.device) as batches,
        ):
            for batch in batches:
                losses = self.learner.losses(field.network, self.learner.draws.held_out(batch)).detach()
                total, seen = total + losses.double().sum().item(), seen + len(losses)
        total, seen = map(sum, zip(*self.ranks.gather((total, seen)), strict=True))
        return {name: total / seen} if seen else {}

    def _ema(self, step: int) -> StoredModel:
        return StoredModel(self.config, self.learner.ema_weights(), step, self.folder.path)

    def _check_kernels(self, network: Network, layout: Layout) -> None:
        with full_float32():
            network.check(self.ranks.device, layout.dtype)
            if self.evaluates and layout.dtype != torch.float32:  # or the first use would be thousands of steps in
                network.for_inference("fp32").check(self.ranks.device, torch.float32)

    def _checkpoint_is_due(self, step: int) -> bool:
        train = self.config.train
        return step % train.checkpoint_every == 0 or step in (train.steps, early_step(train.steps), *train.milestones)

    def _evaluation_is_due(self, step: int) -> bool:
        return step % self.config.eval.every == 0 or step == self.config.train.steps

    def _row_is_due(self, step: int) -> bool:
        return step % self.config.train.log_every == 0 or self._evaluation_is_due(step)

    def _plan(self) -> str:
        config, layout, ranks, start = self.config, self.learner.layout, self.ranks, self.start
        if start == config.train.steps:
            return f"{config.output_dir} has finished its {start} steps. Raise train.steps to go on."
        precision = "fp8" if config.precision == "fp8" else "fp32" if layout.dtype == torch.float32 else "bf16"
        return (
            f"{f'Resuming at step {start} in' if start else 'Training into'} {config.output_dir}\n"
            f"{self.workload.parameters:,} parameters, {precision}, ZeRO {layout.stage}, "
            f"{ranks.world_size} × {ranks.device.type}, "
            f"batch {config.train.batch_size} as {layout.accumulation} × {layout.micro_batch} a device"
        )


class Learner:
    """The step, and the state that it changes: weights, moments and EMA. Every rank makes every call."""

    def __init__(
        self,
        config: Config,
        network: Network,
        layout: Layout,
        ranks: Ranks,
        loss: Loss | None = None,
        start: Bundle | Mapping[str, Tensor] | None = None,
        draws: Draws | None = None,
    ) -> None:
        """`start` is a checkpoint to resume, or the weights to begin with."""
        self.config, self.layout, self.ranks = config, layout, ranks
        self.draws = draws or Draws(config, ranks.gather)
        self._loss = build_objective(config.flow) if loss is None else loss
        module, weights = network.initial(), start.read("weights") if isinstance(start, Bundle) else start
        if isinstance(start, Bundle):
            StoredModel(start.config, start.read("weights"), start.step, start.path).check_fits(module)
        self._untrained = Untrained(module, ranks, weights)
        hidden = network.muon_matrices(module) if config.train.optimizer == "muon" else []
        groups = parameter_groups(config.train, module, hidden)
        with ExitStack() as stack:
            stack.enter_context(_backends(config, layout))
            self.zero = zero = Zero(config, module, groups, optimizer_for(config.train), layout, ranks)
            stack.callback(zero.close)
            if isinstance(zero.optimizer, Muon):
                zero.optimizer.attach(zero, layout.dtype if ranks.device.type == "cuda" else torch.float32)
            if weights:  # into the masters, since weights loaded into a bf16 module would be rounded for good
                zero.scatter(weights, zero.masters)
                zero.refresh_module()
            self._ema = Ema(zero.masters)
            stack.callback(self._ema.settled)
            self._restore(start if isinstance(start, Bundle) else None)
            self.close = stack.pop_all().close

    def step(self, batches: Iterator[Batch], step: int) -> StepResult:
        """Take the step counted from 0 as `step`, on the next `layout.accumulation` micro-batches."""
        for group in self.zero.optimizer.param_groups:
            group["lr"] = learning_rate(self.config.train, step, group["peak"])
        _seed_torch(self.config, step, self.ranks)
        self._untrained.begin_step()
        losses, norm = [], None
        unreadable: list[str] = []

        def read() -> Iterator[Batch]:
            for batch in islice(batches, self.layout.accumulation):
                unreadable.extend(batch.skipped)
                yield batch

        for micro_step, draw in enumerate(self.draws.training(read())):
            losses.append(self.zero.backward(partial(self._mean_loss, draw=draw), micro_step))
            self._ema.settled()
            norm = self.zero.step()
        if norm is None:
            self._untrained.undo_step()
        else:
            self.updates += 1
            self._ema.update(ema_decay(self.config.train, self.updates))
        return StepResult(torch.stack(losses).mean(), norm, len(unreadable))

    def losses(self, network: nn.Module, draw: Draw) -> Tensor:
        losses = self._loss(network, *draw)
        if not isinstance(losses, Tensor) or losses.shape != draw.t.shape:
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise FmengineError(
                f"loss(network, x0, x1, t, cond) must give one value a sample, a tensor of shape {list(draw.t.shape)}, "
                f"not {found}. Average over all axes but the first, as in error.flatten(1).mean(1)."
            )
        return losses

    def parts(self) -> Parts:
        """A checkpoint's tensors, copied to rank 0's host memory one part at a time."""
        for name, shards in self._state().items():
            yield name, self.zero.gather(shards) | ({} if name in _MOMENTS else self._untrained.tensors())

    def ema_weights(self) -> dict[str, Tensor]:
        return self.zero.gather(self._ema.settled(), everywhere=True) | self._untrained.tensors()

    def is_finite(self) -> bool:
        """This rank's state. A finite gradient can still overflow a weight, given an absurd learning rate."""
        shards = (shard.detach() for shards in self._state().values() for shard in shards)
        return all(torch.stack(shard.aminmax()).isfinite().all() for shard in shards)

    def _mean_loss(self, network: nn.Module, draw: Draw) -> Tensor:
        losses = self.losses(network, draw)
        if not losses.requires_grad:
            raise FmengineError("The loss does not depend on the network's weights. Remove any detach() or no_grad().")
        return losses.mean()

    def _state(self) -> dict[str, list[Tensor]]:
        masters, state = self.zero.masters, self.zero.optimizer.state
        moments = {moment: [state[master][moment] for master in masters] for moment in _MOMENTS}
        return {"weights": masters, "ema": self._ema.settled(), **moments}

    def _restore(self, checkpoint: Bundle | None) -> None:
        """Adam would make its state at its first step, too late for a checkpoint to fill it."""
        progress = checkpoint.manifest.progress if checkpoint else None
        self.updates = progress.updates if progress else 0
        # Its bias correction counts updates: torch's in each tensor's state, apex's in each group.
        for master in self.zero.masters:
            state = self.zero.optimizer.state[master] = {moment: torch.zeros_like(master) for moment in _MOMENTS}
            state["step"] = torch.tensor(float(self.updates), device=master.device)
        for group in self.zero.optimizer.param_groups:
            group["step"] = self.updates
        if checkpoint:
            for name in ("ema", *_MOMENTS):
                self.zero.scatter(checkpoint.read(name), self._state()[name])


def _seed_torch(config: Config, step: int, ranks: Ranks) -> None:
    """Dropout, and maybe a user's loss, use torch's generator. A resume is exact only if that follows from the step."""
    if config.begun_in_format == 1:
        seed = int(rng.keys(config.seed, "own network", step, torch.tensor([ranks.rank])))
    else:
        seed = random.Random(f"{config.seed}/{step}/{ranks.rank}").getrandbits(63)
    torch.default_generator.manual_seed(seed)
    if ranks.device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def _backends(config: Config, layout: Layout) -> Iterator[None]:
    """fp32 without TF32; and cuDNN times its algorithms, or every op is held to a repeatable one."""
    with ExitStack() as stack:
        if layout.dtype == torch.float32:
            stack.enter_context(full_float32())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = not config.deterministic
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        yield


def _check_visible(checkpoint: Bundle | None, ranks: Ranks) -> None:
    if checkpoint and not checkpoint.path.is_dir():
        raise FmengineError(f"Rank {ranks.rank} cannot see {checkpoint.path}. Put output_dir on a shared file system.")
