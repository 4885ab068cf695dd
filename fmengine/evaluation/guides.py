"""`--guide`: which model guides another, and whether it can."""

from pathlib import Path

import torch
from torch import nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.evaluation.runtime import device_of
from fmengine.flow import build_objective, condition_of
from fmengine.store import Bundle, RunFolder, TrainedField, load, read_model


def open_guide(
    guide: str | Path | None, field: TrainedField, is_guided: bool, network: nn.Module | None
) -> TrainedField | None:
    """On the model's device and in its precision. The model's own run stands for that run's early checkpoint."""
    if guide is None:
        return None
    if not is_guided:
        raise FmengineError("--guide does nothing at --guidance 1. Give a weight, such as --guidance 2.")
    stored = read_model(guide)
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
    kernels = "reference" if field.kernels == "reference" else "auto"
    return load(stored.folder, device_of(field), field.precision, network=own, kernels=kernels)


def _likeness(config: Config) -> dict[str, object]:
    """All that must agree for two velocities to estimate the same thing. What a network predicts need not."""
    condition, path = condition_of(config), build_objective(config.flow).path
    along = torch.stack(path(torch.linspace(*path.time_range, 9, dtype=torch.float64)))
    return {
        "samples' shape": config.sample_shape,
        "space": (config.data.kind, config.data.units),
        "condition": (condition.shape, condition.classes, config.data.condition),
        "path": along.round(decimals=9).tolist(),
        "flow.coupling": config.flow.coupling,
    }


def _fingerprint(folder: Path) -> str | None:
    """Of the training data. An export does not record it."""
    run = RunFolder(folder)
    bundle = run.newest_checkpoint(()) if run.exists else Bundle.open(folder, ())
    return bundle.manifest.progress.data_fingerprint if bundle and bundle.manifest.progress else None
