"""From the config as given to the one that a run stores: what it inherits, and what its data decides."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fmengine.config import DATA_PATHS, FORMAT_VERSION, Config, ModelConfig, Units, changed
from fmengine.config.schema import IMPORT_OPTIONS
from fmengine.data import Checkerboard, Dataset, Summary, paired, summarise
from fmengine.data.matching import class_labels, labelled_by, open_as_configured, open_beside, open_for_model
from fmengine.errors import FmengineError
from fmengine.flow import Draws, condition_of, space_of
from fmengine.flow.conditions import listed
from fmengine.models import network_of
from fmengine.store import Bundle, read_model
from fmengine.store.models import no_velocity
from fmengine.training.fine_tuning import starting_weights, with_network_of
from fmengine.training.resume import MEASURED_KEYS, refuse_changes, refuse_other_data, with_settings_of
from fmengine.vae import Vae

_UNET_KEYS: tuple[str, ...] = ("model.multipliers", "model.attention_sizes", "model.groups")
_UNET_KEYS += tuple(f"model.{name}" for name in IMPORT_OPTIONS)
_TRANSFORMER_KEYS = (
    *(f"model.{name}" for name in ("patch_size", "bottleneck", "class_tokens")),
    *(f"model.{name}" for name in ("patch_gains", "rotary_base", "initial_gate")),
    "compile",
)
_OUR_KEYS = ("model.channels", "model.blocks", "model.time_scale", "model.dropout", "model.activation_checkpointing")
_STUDENT_KEYS = tuple(f"distill.{name}" for name in type(Config().distill).model_fields)
_USED_ONLY_WITH: dict[str, tuple[tuple[str, ...], Callable[[Config], object]]] = {
    "a U-Net": (_UNET_KEYS, lambda config: config.model.kind == "unet"),
    "a transformer": (_TRANSFORMER_KEYS, lambda config: config.model.kind == "transformer"),
    "attention": (("model.head_channels",), lambda config: config.model.kind in ("unet", "transformer")),
    "fmengine's networks": (_OUR_KEYS, lambda config: config.model.kind != "own"),
    "images": (("data.image_size", "data.flip"), lambda config: config.sample_shape[1:]),
    "8-bit images": (("data.pixel_scale",), lambda config: config.data.kind == "images"),
    "data of your own": (("data.path", "data.held_out_path"), lambda config: config.data.kind != "checkerboard"),
    "flow.method=fm-ot": (("flow.sigma_min",), lambda config: config.flow.method == "fm-ot"),
    "flow.method=fm-ve": (("flow.ve_sigma_range",), lambda config: config.flow.method == "fm-ve"),
    "logit-normal t": (
        ("flow.logit_mean", "flow.logit_std"),
        lambda config: config.flow.time_distribution != "uniform",
    ),
    "Muon": (("train.muon_learning_rate", "train.muon_momentum"), lambda config: config.train.optimizer == "muon"),
    "fmengine distill": (_STUDENT_KEYS, lambda config: False),
    "a falling schedule": (("train.decay_share",), lambda config: config.train.schedule != "constant"),
    "a class, vector or paired image": (("train.label_dropout",), lambda config: condition_of(config).droppable),
}


@dataclass(frozen=True)
class Settled:
    config: Config
    dataset: Dataset
    held_out: Dataset | None
    """The checkerboard's own positions are held out from its training."""
    description: str
    """What was read, to be printed."""
    initial_weights: dict[str, Tensor] | None
    """For the first step of a fine-tune or of a student."""
    draws: Draws | None = None
    loss: Callable[..., Tensor] | None = None
    """A student has these two of its own."""


def settle(
    config: Config,
    checkpoint: Bundle | None = None,
    logged: Config | None = None,
    own: nn.Module | None = None,
    dataset: Any = None,
) -> Settled:
    """`checkpoint` is the one to resume from. Without one, `logged` is the config of any rows in the run's folder."""
    given, earlier = config, checkpoint.config if checkpoint else logged
    config = changed(with_full_paths(config), {key: Config().value(key) for key in MEASURED_KEYS})
    if own is not None:
        condition = config.model.model_dump(include={"num_classes", "low_resolution_size"}, exclude_unset=True)
        config = changed(config.model_copy(update={"model": ModelConfig(kind="own", **condition)}), {})
    if earlier:
        config = with_settings_of(config, earlier, resuming=bool(checkpoint))
    source = read_model(config.train.init_from) if config.train.init_from and not checkpoint else None
    if source:
        if source.config.is_student:
            raise no_velocity(source.folder, "Fine-tuning")
        if (source.config.model.kind == "own") != (own is not None):
            network_of(source.config)  # says how to name it
        config = with_network_of(config, source.config, str(source.folder))

    bound = ("kind", "image_size", "channels") if checkpoint or source else ()
    config, training_set = _with_data(config, dataset, bound)
    if (
        source
        and training_set.labels is not None
        and not config.states("model.num_classes")
        and not config.data.condition
    ):
        config = changed(config, {"model.num_classes": source.config.model.num_classes and _count(training_set)})
    if earlier:
        refuse_changes(earlier, config)
    if checkpoint:
        refuse_other_data(config, checkpoint, training_set.fingerprint)
    config, training_set, ranges = _measured(config, training_set)

    if config.data.encoder and (config.eval.grid_images or config.eval.score_images):
        Vae.of(config.data.encoder).check()  # now, and not at the first evaluation
    data = config.data
    held_out: Dataset | None = training_set if isinstance(training_set, Checkerboard) else None
    if data.held_out_path and not held_out:
        held_out = open_for_model(config, data.held_out_path, data.held_out_condition_path)
    lines = [_describe(config, training_set, ranges), *_describe_held_out(config, training_set, held_out)]
    lines += [f"Starting from {source.folder}, with its network and flow."] if source else []
    lines += [] if checkpoint else _unused_settings(given, config)
    weights = starting_weights(source, network_of(config, own)) if source else None
    return Settled(config, training_set, held_out, "\n".join(lines), weights)


def with_full_paths(config: Config) -> Config:
    """They then work from any folder. `train.init_from` may be a Hugging Face id."""
    keys = ["output_dir", *(f"data.{name}" for name in DATA_PATHS)]
    keys += ["train.init_from"] * Path(config.train.init_from or "\n").exists()
    return changed(config, {key: str(Path(path).absolute()) for key in keys if (path := config.value(key))})


def _with_data(config: Config, given: Any, bound: Collection[str]) -> tuple[Config, Dataset]:
    """The data decides its kind and, unless it is 8-bit images, its shape, where the user has not."""
    data, source = config.data, config.data.path if given is None else given
    suggested = [name for name in ("kind", "image_size", "channels") if not config.states(f"data.{name}")]
    suggested = [name for name in suggested if name not in bound]
    if data.kind == "checkerboard" and (source is None or "kind" not in suggested):
        return config, Checkerboard()
    if source is None:
        raise FmengineError("No training data is named. Add --data path/to/images.")
    dataset = open_as_configured(config, source, suggested=suggested)
    (channels, *sides), kind = dataset.sample_shape, kind_of(dataset)
    if "kind" not in suggested and kind != data.kind and {kind, data.kind} & {"table", "latents"}:
        raise FmengineError(f"data.kind is {data.kind}, but the data is of kind {kind}.")
    if not config.model.takes(dataset.sample_shape):
        raise FmengineError(
            f"The data's samples have shape {list(dataset.sample_shape)}, which model.kind={config.model.kind} does "
            "not take. Leave out --config, and a network is chosen for them."
        )
    changes: dict[str, Any] = {"data.kind": kind if "kind" in suggested else data.kind, "data.channels": channels}
    changes |= {"data.image_size": sides} if sides else {}
    if dataset.encoder and config.model.kind == "transformer" and not bound and not config.states("model.patch_size"):
        # A preset's patch is in pixels. Its latents make as many tokens.
        changes["model.patch_size"] = max(1, config.model.patch_size * min(sides) // min(data.sides))
    changes["data.encoder"] = dataset.encoder and dataset.encoder.model_dump()
    if not sides or changes["data.kind"] == "fields" and not config.states("data.flip"):
        changes["data.flip"] = False  # a mirrored wind would blow the wrong way
    if data.condition_path:
        size = (sides[0], sides[1]) if sides else None
        conditions = open_beside(config, data.condition_path, size)
        if conditions.sample_shape[1:] and not sides:
            raise FmengineError("A table's rows take vectors as their condition, and data.condition_path holds images.")
        dataset = paired(dataset, conditions)
        changes |= {} if data.condition else {"data.condition": {"shape": conditions.sample_shape}}
    return changed(config, changes), dataset


def kind_of(dataset: Dataset) -> str:
    if dataset.encoder:
        return "latents"
    channels, *sides = dataset.sample_shape
    return "table" if not sides else "fields" if dataset.deep or channels not in (1, 3) else "images"


def _measured(config: Config, dataset: Dataset) -> tuple[Config, Dataset, str]:
    """With the classes and scaling that the run does not have yet, and the range of its values in words."""
    if isinstance(dataset, Checkerboard):
        return config, dataset, "from −2 to 2"
    data, changes, summary = config.data, dict[str, Any](), summarise(dataset)
    if data.kind != "images" and not data.units:
        changes["data.units"] = _units(dataset, summary, "data.path")
    if data.condition and not data.condition.units and (conditions := dataset.conditions) and conditions.deep:
        units = _units(conditions, summarise(conditions), None)
        changes["data.condition"] = {"shape": data.condition.shape, "units": units}
    if config.model.num_classes:
        changes["data.classes"] = classes = data.classes or _classes(config, dataset, config.model.num_classes)
        if unknown := class_labels(dataset).keys() - classes.keys():
            raise FmengineError(f"The class {min(unknown)!r} has been renamed since the run began: {listed(classes)}.")
        dataset = labelled_by(dataset, classes)
    return changed(config, changes), dataset, f"from {min(summary.low):.4g} to {max(summary.high):.4g}"


def _units(dataset: Dataset, summary: Summary, key: str | None) -> dict[str, Any]:
    """Data with a constant channel has no density. In a condition, which has no `key`, it does no harm."""
    for place, (low, high) in enumerate(zip(summary.low, summary.high, strict=True)):
        if key and low == high:
            part = "Channel" if dataset.sample_shape[1:] else "Column"
            raise FmengineError(f"{part} {place} (from 0) of {key} is constant, always {low:g}. Leave it out.")
    spreads = [
        std if low < high else 1.0 for std, low, high in zip(summary.std, summary.low, summary.high, strict=True)
    ]
    return Units(dtype=dataset.dtype.name, axes=dataset.axes, mean=summary.mean, std=spreads).model_dump()


def _count(dataset: Dataset) -> int:
    return len(class_labels(dataset))


def _classes(config: Config, dataset: Dataset, count: int) -> dict[str, int]:
    """The data's own numbers where they fit, and else the same order without gaps."""
    classes = class_labels(dataset)
    if not classes:
        cause = dataset.why_unlabelled or "Give class folders or `labels`."
        raise FmengineError(f"model.num_classes is set, but data.path has no labels. {cause}")
    if len(classes) > count:
        raise FmengineError(
            f"data.path has {len(classes)} classes, but model.num_classes is {count}. Set it to {len(classes)}."
        )
    if config.begun_in_format == FORMAT_VERSION and all(name.isdecimal() for name in classes):
        classes = dict(
            zip(sorted(classes, key=int), classes.values(), strict=True)
        )  # a version-1 prepared set's are not
    return classes if max(classes.values()) < count else {name: label for label, name in enumerate(classes)}


def _describe(config: Config, dataset: Dataset, ranges: str) -> str:
    if isinstance(dataset, Checkerboard):
        return f"Drawing points from the checkerboard, {ranges}."
    (channels, *sides), names = config.sample_shape, config.data.classes or class_labels(dataset)
    shape = f"{channels} column{'s' * (channels > 1)}"
    unit = "" if config.data.encoder else " px"
    shape = f"{sides[0]}×{sides[1]}{unit}, {channels} channel{'s' * (channels > 1)}" if sides else shape
    text = f"Read {len(dataset):,} {space_of(config).name} of {shape}, {dataset.dtype} {ranges}, "
    text += f"in {len(names):,} class{'es' * (len(names) > 1)}: {listed(names)}." if names else "without classes."
    if len(names) > 1 and condition_of(config).shape is None:
        return f"{text} To condition on them, set model.num_classes={len(names)}."
    return f"{text} Each comes with {condition_of(config).description}." if config.data.condition else text


def _describe_held_out(config: Config, training_set: Dataset, held_out: Dataset | None) -> list[str]:
    data = config.data
    if isinstance(training_set, Checkerboard):
        return []
    if held_out is None:
        return ["No data is held out, so the EMA's loss is measured on the training data."]
    if held_out.fingerprint == training_set.fingerprint:
        return ["The held-out data is the training data, so its loss cannot show overfitting."]
    if (
        data.path
        and Path(data.path).resolve() in Path(str(data.held_out_path)).resolve().parents
        and training_set.has_file_names
    ):
        return ["The held-out data lies inside the training folder, so it is trained on too."]
    return [f"{len(held_out):,} more are held out."]


def _unused_settings(given: Config, config: Config) -> list[str]:
    return [
        f"{key} has no effect here: it is used only with {user}."
        for user, (keys, is_used) in _USED_ONLY_WITH.items()
        for key in keys
        if given.states(key) and given.value(key) != Config().value(key) and not is_used(config)
    ]
