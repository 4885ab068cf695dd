"""Data as a model needs it: read as in its training, with its conditions, and with classes matched by name."""

import logging
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fmengine.config import Config
from fmengine.data.checkerboard import Checkerboard
from fmengine.data.dataset import Dataset, paired
from fmengine.data.latents import Reconstructions
from fmengine.data.manifest import holds_latents
from fmengine.data.sources import open_dataset
from fmengine.errors import FmengineError
from fmengine.flow import Classes, Space, condition_of, space_of
from fmengine.flow.conditions import listed

log = logging.getLogger(__name__)


def open_as_configured(config: Config, source: Any, held_out: bool = False, suggested: Collection[str] = ()) -> Dataset:
    """Before a run has measured its data. The `suggested` keys of `data` give way to the data's own shape.

    8-bit values that are neither grey nor RGB are fields.
    """
    data = config.data
    options: dict[str, Any] = {"axes": data.axes, "suggested": {*suggested} & {"image_size", "channels"}}
    opening = partial(open_dataset, source, data.image_size, data.channels, held_out, **options, **reading_of(config))
    if "kind" not in suggested:
        return opening(deep=data.kind != "images")
    dataset = opening()
    return dataset if dataset.deep or dataset.sample_shape[0] in (1, 3) else opening(deep=True)


def open_beside(
    config: Config,
    source: Any,
    size: tuple[int, int] | None,
    channels: int | None = None,
    held_out: bool = False,
    deep: bool | None = None,
) -> Dataset:
    """Conditions or further samples. Their axes need not be in the order of the training data's."""
    axes = config.data.axes
    return open_dataset(
        source, size, channels, held_out, deep=deep, axes=axes, suggested={"axes"}, **reading_of(config)
    )


def open_in_space(config: Config, source: Any, space: Space, held_out: bool = True) -> Dataset:
    """`source` in the shape of the model's samples or of its conditions, or an error that says how it differs."""
    if holds_latents(source):
        return _open_latents(source, space, held_out)
    (channels, *sides), units = space.decoded_shape, space.units
    size = (sides[0], sides[1]) if sides else None
    dataset = open_beside(config, source, size, channels, held_out, deep=units is not None)
    # 8-bit pictures of a float field are in other units, and would be scored without complaint.
    if dataset.sample_shape != space.decoded_shape or (units and sides and dataset.dtype == np.uint8 != units.dtype):
        raise FmengineError(
            f"{_name(source)} holds {dataset.dtype} samples of shape {list(dataset.sample_shape)}, and the model takes "
            f"{units.dtype if units else 'uint8'} ones of shape {list(space.decoded_shape)}."
        )
    return dataset


def _open_latents(source: Any, space: Space, held_out: bool) -> Dataset:
    dataset = open_dataset(source, held_out=held_out, deep=space.encoder is not None)
    assert dataset.encoder and space.encoder
    if (dataset.encoder.checksum, dataset.sample_shape) != (space.encoder.checksum, space.shape):
        raise FmengineError(
            f"{_name(source)} holds latents of another VAE or size than the model's. Give the pictures, or prepare "
            f"them with --encoder {space.encoder.name} --size {'x'.join(map(str, space.decoded_shape[1:]))}."
        )
    return dataset


def open_pictures(source: Any, shape: tuple[int, ...] | None, **options: Any) -> Dataset:
    """8-bit images to be scored, in `shape` or else their own. Latents are decoded."""
    if holds_latents(source):
        log.warning("%s holds latents, so the VAE's reconstructions stand in for its pictures.", _name(source))
        return Reconstructions(open_dataset(source), shape)
    sides, channels = ((shape[1], shape[2]), shape[0]) if shape else (None, None)
    return open_dataset(source, sides, channels, deep=False, **options)


def open_for_model(config: Config, source: Any, conditions: Any = None, held_out: bool = True) -> Dataset:
    """Samples with all that the model is told about them."""
    if config.data.kind == "checkerboard":
        return Checkerboard()
    condition, dataset = condition_of(config), open_in_space(config, source, space_of(config), held_out)
    if bool(config.data.condition) != (conditions is not None):
        raise FmengineError(
            f"This model needs a condition for each sample of {_name(source)}, {condition.description}. Give them with "
            "--condition, or in training with data.held_out_condition_path."
            if conditions is None
            else "--condition is for a model trained with data.condition_path."
        )
    if conditions is not None and condition.source:
        return paired(dataset, open_in_space(config, conditions, condition.source, held_out))
    return _with_labels_of(config, dataset, source) if isinstance(condition, Classes) else dataset


def reading_of(config: Config) -> dict[str, Any]:
    return {"colour_profiles": config.data.colour_profiles, "format_version": config.begun_in_format}


def class_labels(dataset: Dataset) -> dict[str, int]:
    """The data's own label for each class that has a sample. A bare number is its own name."""
    present = [] if dataset.labels is None else np.unique(dataset.labels).tolist()
    return {dataset.class_names[label] if dataset.class_names else str(label): label for label in present}


def labelled_by(dataset: Dataset, classes: Mapping[str, int]) -> Dataset:
    """With the labels that `classes` gives to its class names."""
    assert dataset.labels is not None
    own = class_labels(dataset)
    wanted = np.array([classes[name] for name in own])
    return dataset.relabelled(wanted[np.searchsorted([*own.values()], dataset.labels)])


def known_classes(config: Config, names: Collection[str]) -> Mapping[str, int]:
    """A model's classes. Version 1 stored no names: its training data has them, or else a full set of `names` does."""
    known = config.data.classes or _classes_in_training_data(config)
    if config.begun_in_format > 1 or len(names) != config.model.num_classes or _are_names(known, names):
        return known
    return {name: label for label, name in enumerate(sorted(names))}


def _are_names(known: Mapping[str, int], names: Collection[str]) -> bool:
    """An array's bare numbers say nothing about folders called cat and dog."""
    return bool(known) and (known.keys() >= set(names) or not all(name.isdecimal() for name in known))


def _classes_in_training_data(config: Config) -> dict[str, int]:
    try:
        return class_labels(open_as_configured(config, config.data.path)) if config.data.path else {}
    except FmengineError:
        return {}


def _with_labels_of(config: Config, dataset: Dataset, source: Any) -> Dataset:
    condition = condition_of(config)
    assert isinstance(condition, Classes)
    if dataset.labels is None:
        folder = Path(source).resolve().name if isinstance(source, str | Path) else None
        if dataset.why_unlabelled:
            raise FmengineError(f"The classes of {_name(source)} cannot be told: {dataset.why_unlabelled}")
        if folder in config.data.classes:  # one class's own folder
            return dataset.relabelled(np.full(len(dataset), config.data.classes[str(folder)]))
        if not config.train.label_dropout:
            raise FmengineError(
                f"{_name(source)} has no labels, and with train.label_dropout=0 the model never learnt to do without."
            )
        return dataset
    names = class_labels(dataset)
    if not dataset.class_names:
        return labelled_by(dataset, {name: _label(condition, name, source) for name in names})
    classes = known_classes(config, names)
    if not classes:
        raise FmengineError(
            f"This version-1 model has {condition.count} classes and no names for them, so {len(names)} class folders "
            f"cannot be matched. Give {_name(source)} a folder for every class, or use an array with its label numbers."
        )
    if unknown := [name for name in names if name not in classes]:
        raise FmengineError(
            f"{_name(source)} has the class {unknown[0]!r}, and the model was trained on {listed(classes)}. "
            "Leave that class out, or give its folder by itself to have it taken as unlabelled."
        )
    return labelled_by(dataset, classes)


def _label(condition: Classes, number: str, source: Any) -> int:
    try:
        return condition.label(number)
    except FmengineError as error:
        raise FmengineError(f"{_name(source)} has the label {number}. {error}") from None


def _name(source: Any) -> str:
    return str(source) if isinstance(source, str | Path) else "The data"
