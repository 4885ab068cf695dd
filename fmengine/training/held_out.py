"""The EMA's loss on fixed images, with fixed noise and uniform t: a curve that can be compared between runs."""

from dataclasses import replace

import torch

from fmengine.config import Config
from fmengine.data import Dataset, open_dataset, read_batches
from fmengine.errors import FmengineError
from fmengine.flow import VelocityField, training_pair
from fmengine.ranks import Ranks

_STEP = -1  # no training step draws this noise


class HeldOutLoss:
    def __init__(self, config: Config, training_set: Dataset) -> None:
        data = config.data
        self._config = config.model_copy(update={"seed": 0})
        self._dataset = training_set
        # With nothing held out, the same measure on training images still shows progress, under its own name.
        self._name = "held_out_loss" if data.held_out_path or data.kind == "checkerboard" else "ema_training_loss"
        if data.held_out_path and config.eval.held_out_images:
            self._dataset = open_dataset(data.held_out_path, data.image_size, data.channels, held_out=True)
            check_labels(config, self._dataset, "data.held_out_path")
            if config.model.num_classes:
                _check_same_classes(training_set, self._dataset)

    @torch.no_grad()
    def __call__(self, field: VelocityField, ranks: Ranks, batch_size: int) -> dict[str, float]:
        size = len(self._dataset)
        count = min(self._config.eval.held_out_images, size)
        # Evenly spaced, since a folder's images come sorted by class.
        positions = [index * size // count for index in ranks.share(count)]
        total, images = 0.0, 0
        with read_batches(self._dataset, positions, batch_size, ranks.device) as batches:
            for batch in batches:
                x1, cond = training_pair(self._config, replace(batch, step=_STEP), drop_labels=False)
                losses = field.objective.loss(
                    field.network, x1, cond, seed=0, step=_STEP, indices=batch.indices, uniform_time=True
                )
                total, images = total + losses.double().sum().item(), images + len(losses)
        total, images = map(sum, zip(*ranks.gather((total, images)), strict=True))
        return {self._name: total / images} if images else {}


def check_labels(config: Config, dataset: Dataset, key: str) -> None:
    """A label equal to `num_classes` would silently mean "no label", and a larger one is a device-side crash."""
    wanted, found = config.model.num_classes, dataset.num_classes
    if wanted and not found:
        raise FmengineError(f"model.num_classes is set, but {key} has no labels. Give class folders or `labels`.")
    if wanted and found and found > wanted:
        raise FmengineError(f"{key} has {found} classes, but model.num_classes is {wanted}. Set it to {found}.")


def _check_same_classes(training_set: Dataset, held_out: Dataset) -> None:
    """Folders are numbered in order, so one that is missing shifts the labels of all after it."""
    if training_set.class_names and held_out.class_names and training_set.class_names != held_out.class_names:
        odd = min(set(training_set.class_names) ^ set(held_out.class_names))
        raise FmengineError(f"data.path and data.held_out_path must have the same class folders; only one has {odd}.")
