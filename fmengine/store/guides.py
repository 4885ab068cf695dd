"""Guidance of a trained model: by its condition or by which other model, and whether it can be had."""

import math
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.flow import AutoguidedField, DerivedField, GuidedField, build_objective, condition_of
from fmengine.store.bundle import Bundle
from fmengine.store.models import TrainedField, load, no_velocity, read_model
from fmengine.store.run_folder import RunFolder


def guided(
    field: TrainedField, scale: float, interval: tuple[float, float], guide: TrainedField | None = None
) -> TrainedField | DerivedField:
    start, end = interval
    if not (math.isfinite(scale) and 0 <= start < end <= 1):
        raise FmengineError("--guidance must be finite, and --guidance-interval two rising times from 0 to 1.")
    taught = field.config.distill
    if scale == 1 or (field.config.is_student and (scale, (start, end)) == (taught.guidance, taught.guidance_interval)):
        return field
    if field.config.is_student:
        raise FmengineError(
            f"This student was taught guidance {taught.guidance:g} on t in {taught.guidance_interval}, and can give no "
            "other. Leave out --guidance, or distil another with it."
        )
    if guide is not None:
        return AutoguidedField(field, guide, scale, interval)
    if not field.condition.droppable:
        raise FmengineError(
            "--guidance needs a model trained with model.num_classes or data.condition_path, or else a --guide, "
            "such as the run's own folder."
        )
    if not field.config.train.label_dropout:
        raise FmengineError(
            "This model was trained with train.label_dropout=0, so it cannot be guided without --guide."
        )
    return GuidedField(field, field.condition, scale, interval)


def open_guide(
    guide: str | Path | None, field: TrainedField, is_guided: bool, network: nn.Module | None
) -> TrainedField | None:
    """On the model's device and in its precision. The model's own run stands for that run's early checkpoint."""
    if guide is None:
        return None
    if not is_guided:
        raise FmengineError("--guide does nothing at --guidance 1. Give a weight, such as --guidance 2.")
    field.require_velocity("--guide")
    stored = read_model(guide)
    if stored.config.is_student:
        raise no_velocity(stored.folder, "--guide")
    run = RunFolder(stored.folder)
    if run.exists and (stored.checksum == field.checksum or run.path.resolve() in field.folder.resolve().parents):
        stored = read_model(run.early_checkpoint(field.step))
    if stored.checksum == field.checksum:
        raise FmengineError(
            f"{guide} has the model's own weights, so it would change nothing. "
            "Give the run's folder, an earlier checkpoint or a smaller run."
        )
    theirs, ours = _likeness(stored.config), _likeness(field.config)
    differences = [name for name in ours if theirs[name] != ours[name]]
    if len({_fingerprint(stored.folder), _fingerprint(field.folder)} - {None}) > 1:
        differences.append("training data")
    if differences:
        raise FmengineError(
            f"{guide} cannot guide this model: they differ in their {' and '.join(differences)}. "
            "Give an earlier checkpoint, or a smaller run with the same data and flow settings."
        )
    own = network if stored.config.model.kind == "own" else None
    kernels: Literal["auto", "reference"] = "reference" if field.kernels == "reference" else "auto"
    return load(stored.folder, next(field.parameters()).device, field.precision, network=own, kernels=kernels)


def _likeness(config: Config) -> dict[str, object]:
    """All that must agree for two velocities to estimate the same thing. What a network predicts need not."""
    condition, path = condition_of(config), build_objective(config.flow).path
    along = torch.stack(path(torch.linspace(*path.time_range, 9, dtype=torch.float64)))
    return {
        "samples' shape": config.sample_shape,
        "space": (config.data.kind, config.data.units, config.data.encoder and config.data.encoder.checksum),
        "condition": (condition.shape, condition.classes, config.data.condition),
        "path": along.round(decimals=9).tolist(),
        "flow.coupling": config.flow.coupling,
    }


def _fingerprint(folder: Path) -> str | None:
    """Of the training data. An export does not record it."""
    run = RunFolder(folder)
    bundle = run.newest_checkpoint(()) if run.exists else Bundle.open(folder, ())
    return bundle.manifest.progress.data_fingerprint if bundle and bundle.manifest.progress else None
