"""Whether a command continues the run that its folder holds."""

from collections.abc import Iterator
from typing import Any

from fmengine.config import Config, changed
from fmengine.errors import FmengineError
from fmengine.flow import space_of
from fmengine.store import Bundle
from fmengine.training.fine_tuning import NETWORK_KEYS

# Keys and sections that say where, how and for how long a run goes on, but not what it learns.
FREE_KEYS = (
    "output_dir",
    "precision",
    "kernels",
    "compile",
    "deterministic",
    "data.path",  # the data may move; its fingerprint is compared instead
    "data.held_out_path",
    "data.condition_path",
    "data.held_out_condition_path",
    "model.activation_checkpointing",
    "train.steps",
    "train.micro_batch_size",
    "train.init_from",  # read only before the first step
    "train.max_skipped_steps",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.milestones",
    "train.log_every",
    "train.wandb_project",
    "eval",
    "distill.teacher",  # these too may move; their checksums are compared
    "distill.guide",
    "deepspeed",
)
MEASURED_KEYS = ("data.classes", "data.units", "data.condition", "data.encoder", "begun_in_format")
# Unless the user gives them again, these are the run's own: to forget one must lose nothing, and defaults may change.
_REMEMBERED_KEYS = (
    "train.keep_checkpoints",
    "train.milestones",
    "train.init_from",
    "train.wandb_project",
    "model.time_scale",
    "data.colour_profiles",
    "data.kind",
    "data.axes",
)
_CURE = "To start a new run, change output_dir; train.init_from lets it begin with this one's weights."


def with_settings_of(config: Config, earlier: Config, resuming: bool) -> Config:
    """What the run decided for itself when it began, or took from its data or from the model that it fine-tunes."""
    if earlier.data.encoder and config.data.sides == space_of(earlier).decoded_shape[1:]:
        config = changed(config, {"data.image_size": earlier.data.image_size})  # it was given in pixels
    keys = [*_REMEMBERED_KEYS]
    if earlier.data.kind != "images" or config.data.kind != "images":
        keys += ["data.image_size", "data.channels", "data.flip", "model.attention_sizes"]
    if earlier.data.encoder:
        keys += ["model.patch_size"]
    if earlier.train.init_from:
        keys += [*NETWORK_KEYS, "data.image_size", "model.num_classes"]
    changes = {key: earlier.value(key) for key in keys if not config.states(key)}
    if not config.states("train.warmup_steps"):
        # A suggested warm-up that had shrunk with a short run grows again with a longer one.
        longer = config.train.warmup_steps if config.train.steps > earlier.train.steps else 0
        changes["train.warmup_steps"] = max(longer, earlier.train.warmup_steps)
    stored = earlier.model_dump()
    measured = {key: stored["data"].get(key.removeprefix("data."), stored.get(key)) for key in MEASURED_KEYS}
    try:
        return changed(config, changes | (measured if resuming else {}))
    except FmengineError:
        refuse_changes(earlier, config)  # these do not go together, and this says why
        raise


def refuse_other_data(config: Config, checkpoint: Bundle, fingerprint: str) -> None:
    progress = checkpoint.manifest.progress
    if progress is None:
        raise FmengineError(f"{checkpoint.path} is an export, which has no optimiser state. {_CURE}")
    if progress.data_fingerprint != fingerprint:
        raise FmengineError(
            f"data.path ({config.data.path}) does not hold the images that {config.output_dir} was trained on "
            f"(then at {checkpoint.config.data.path}). {_CURE}"
        )


def refuse_changes(stored: Config, config: Config) -> None:
    allowed = [*FREE_KEYS, *MEASURED_KEYS, *["train.warmup_steps"] * (not config.states("train.warmup_steps"))]
    if {stored.train.optimizer, config.train.optimizer} == {"adam", "apex-adam"}:
        allowed.append("train.optimizer")
    if changes := list(_changes(stored.model_dump(), config.model_dump(), allowed)):
        raise FmengineError(f"{config.output_dir} holds a run with other settings: {'; '.join(changes)}. {_CURE}")


def _changes(before: dict[str, Any], now: dict[str, Any], allowed: list[str], prefix: str = "") -> Iterator[str]:
    for name, value in now.items():
        key = prefix + name
        if key in allowed:
            continue
        if isinstance(value, dict):
            yield from _changes(before[name], value, allowed, f"{key}.")
        elif value != before[name]:
            yield f"{key} was {before[name]!r} and is now {value!r}"
