"""Whether a command continues the run that its folder holds."""

from collections.abc import Iterator
from typing import Any

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.store import Bundle, Progress

# Keys and sections that say where, how and for how long a run goes on, but not what it learns.
FREE_KEYS = (
    "output_dir",
    "precision",
    "kernels",
    "deterministic",
    "data.path",  # the data may move; its fingerprint is compared instead
    "data.held_out_path",
    "model.activation_checkpointing",
    "train.steps",
    "train.micro_batch_size",
    "train.init_from",  # read only before the first step
    "train.max_skipped_steps",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.milestones",
    "train.log_every",
    "eval",
    "deepspeed",
)
_CURE = "To start a new run, change output_dir; train.init_from lets it begin with this one's weights."


def progress_to_resume(config: Config, checkpoint: Bundle, data_fingerprint: str) -> Progress:
    progress = checkpoint.manifest.progress
    if progress is None:
        raise FmengineError(f"{checkpoint.path} is an export, which has no optimiser state. {_CURE}")
    refuse_changes(checkpoint.config, config)
    if progress.data_fingerprint != data_fingerprint:
        raise FmengineError(
            f"data.path ({config.data.path}) does not hold the images that {config.output_dir} was trained on "
            f"(then at {checkpoint.config.data.path}). {_CURE}"
        )
    return progress


def refuse_changes(stored: Config, config: Config) -> None:
    if changes := list(_changes(stored.model_dump(), config.model_dump())):
        raise FmengineError(f"{config.output_dir} holds a run with other settings: {'; '.join(changes)}. {_CURE}")


def _changes(before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in now.items():
        key = prefix + name
        both_adam = key == "train.optimizer" and {value, before[name]} == {"adam", "apex-adam"}
        if key in FREE_KEYS or both_adam:
            continue
        if isinstance(value, dict):
            yield from _changes(before[name], value, f"{key}.")
        elif value != before[name]:
            yield f"{key} was {before[name]!r} and is now {value!r}"
