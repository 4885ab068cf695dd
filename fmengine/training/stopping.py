"""What ends a run early, on all ranks after the same step: a signal, the launcher's death, or a loss that diverges."""

import math
import os
import signal
import statistics
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from fmengine.errors import FmengineError
from fmengine.ranks import Ranks
from fmengine.store.run_folder import LossTrend

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_INNER_LAUNCHER = "deepspeed.launcher.launch"
_LAUNCHERS = {"deepspeed", "ds", "deepspeed.launcher.runner", _INNER_LAUNCHER, "torchrun", "torch.distributed.run"}

WRITE_FAILED = "a failed checkpoint"
_LAUNCHER_DIED = "the launcher's death"
_REASONS = (None, _LAUNCHER_DIED, *(number.name for number in _SIGNALS), WRITE_FAILED)

DIVERGED_STEPS = 300
"""A spike shorter than this may pass, unless the run ends in it."""
_RISE, _RECOVERED = 5, 1.5  # times the lowest loss so far


class TrainingStopped(FmengineError):
    """The run was told to stop, and has saved its last step."""

    exit_code = 75  # EX_TEMPFAIL, so that a batch script can tell "run me again" from a failure


class TrainingDiverged(FmengineError):
    """The loss has climbed, or is no longer finite. The run's best checkpoint is kept."""


def follow(trend: LossTrend, loss: float, batch_size: int, harmless: float = 0.0) -> None:
    """Add a step's loss. The run has diverged once its level is five times its lowest and over half its first loss.

    Score losses have tails so heavy that one step in a hundred is five times the rest. So the level is a median, which
    such steps do not raise, and the ceiling comes from a mean, which a few lucky samples do not lower. No level up to
    `harmless` counts.
    """
    recent = trend.recent = [*trend.recent, loss][-max(9, math.ceil(256 / batch_size)) :]
    if trend.first is None:
        trend.first = loss
    # The last few steps show a sudden climb long before the median does.
    trend.level = max(statistics.median_low(recent), min(recent[-max(3, math.ceil(32 / batch_size)) :]))
    if size := statistics.fmean(map(abs, recent)):  # a user's loss may be negative
        luck = 1e4 ** (1 / (len(recent) * batch_size))  # how far below its mean so few samples may fall
        trend.ceiling = min(_RISE * luck * size, trend.ceiling or math.inf)
    limit = (trend.ceiling or math.inf) * (_RECOVERED / _RISE if trend.steps_diverged else 1)
    too_high = trend.level > max(limit, abs(trend.first) / 2, harmless)
    trend.steps_diverged = trend.steps_diverged + 1 if too_high else 0


class StopRequests:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._launchers = _launchers()
        self._reason = _LAUNCHER_DIED if _orphaned_at_start(self._launchers) else None
        self._tally = torch.zeros(1, dtype=torch.int32, pin_memory=ranks.device.type == "cuda")

    def request(self, reason: str) -> None:
        self._reason = self._reason or reason

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        allowed = threading.current_thread() is threading.main_thread()
        numbers = [number for number in _SIGNALS if allowed]
        if allowed and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            numbers.remove(signal.SIGHUP)  # nohup
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def vote(self) -> Callable[[], str | None]:
        """Call before a step, and the result after it: by then the count is in, so reading it waits for nothing."""
        if not all(map(_is_alive, self._launchers)):
            self.request(_LAUNCHER_DIED)
        if self._ranks.world_size == 1:
            return lambda: self._reason
        ballot = torch.full((1,), _REASONS.index(self._reason), dtype=torch.int32, device=self._ranks.device)
        dist.all_reduce(ballot, dist.ReduceOp.MAX)
        self._tally.copy_(ballot, non_blocking=True)
        counted = torch.get_device_module(self._ranks.device).Event()
        counted.record()

        def result() -> str | None:
            counted.synchronize()
            return _REASONS[int(self._tally)]

        return result

    def _on_signal(self, number: int, _frame: object) -> None:
        self.request(signal.Signals(number).name)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait for the save


def _launchers() -> list[psutil.Process]:
    """The launchers among our ancestors: `deepspeed` has two, and the inner one outlives the outer."""
    found = []
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if _LAUNCHERS & {Path(word).name for word in ancestor.cmdline()[:4]}:
                found.append(ancestor)
                continue
        break  # a launcher further up did not start this process itself
    return found


def _orphaned_at_start(launchers: list[psutil.Process]) -> bool:
    """Whether one of `deepspeed`'s launchers died while we were importing, so that init adopted its child."""
    if not launchers:
        return "CROSS_RANK" in os.environ and os.getppid() == 1  # only the inner launcher sets it
    return _INNER_LAUNCHER in launchers[-1].cmdline() and launchers[-1].ppid() == 1


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
