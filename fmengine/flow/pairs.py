"""From a batch as stored to what the flow sees: a data point and its condition."""

from typing import Protocol

import torch
from torch import Tensor

from fmengine import rng
from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.flow.pixels import dequantise, resize


class StoredBatch(Protocol):
    @property
    def x(self) -> Tensor: ...
    @property
    def labels(self) -> Tensor | None: ...
    @property
    def indices(self) -> Tensor: ...
    @property
    def step(self) -> int: ...


def training_pair(config: Config, batch: StoredBatch, drop_labels: bool = True) -> tuple[Tensor, Tensor | None]:
    """(x1, cond). Held-out losses pass `drop_labels=False`."""
    x1 = batch.x
    if x1.dtype == torch.uint8:
        x1 = dequantise(x1, rng.keys(config.seed, "dequantise", batch.step, batch.indices))
    cond = condition(config, batch)
    if drop_labels and cond is not None and config.model.num_classes:
        draw = rng.uniform(rng.keys(config.seed, "label dropout", batch.step, batch.indices))
        cond = cond.masked_fill(draw < config.train.label_dropout, config.model.num_classes)
    return x1, cond


def condition(config: Config, batch: StoredBatch) -> Tensor | None:
    """What the model is told about each image: its small version, its label or nothing."""
    if config.model.low_resolution_size:
        return dequantise(resize(batch.x, config.model.low_resolution_size))
    if not config.model.num_classes:
        return None
    if batch.labels is None:
        raise FmengineError("model.num_classes is set, but the data has no labels. Give class folders or `labels`.")
    return batch.labels
