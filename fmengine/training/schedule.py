"""The learning rate and the EMA's decay, as functions of the step alone."""

from fmengine.config import TrainConfig

LEAST_LEARNING_RATE = 1e-8
_EMA_POWER = 8


def learning_rate(train: TrainConfig, step: int, peak: float | None = None) -> float:
    """For the step counted from 0. The paper's "polynomial" is linear: up to the peak, then down at the end."""
    if step < train.warmup_steps:
        share = step / train.warmup_steps
    elif train.schedule == "constant":
        share = 1.0
    else:
        decay_steps = min(train.steps - train.warmup_steps, train.decay_share * train.steps)
        share = min(1.0, (train.steps - step) / decay_steps)
    return LEAST_LEARNING_RATE + share * ((peak or train.learning_rate) - LEAST_LEARNING_RATE)


def ema_decay(train: TrainConfig, updates: int) -> float:
    """For the update counted from 1.

    Until it reaches `train.ema_decay` this is a power-function average, in which update i of n weighs about
    (i/n)^7. It follows the last fifth of a run of any length, and keeps nothing of the initial weights.
    """
    return min(train.ema_decay, (1 - 1 / updates) ** _EMA_POWER)
