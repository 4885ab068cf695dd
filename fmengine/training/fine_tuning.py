"""Starting from a trained model: its weights keep their meaning, and its classes carry over by name."""

from dataclasses import replace

from torch import Tensor, nn

from fmengine.config import Config, changed
from fmengine.config.schema import IMPORT_OPTIONS
from fmengine.data.matching import known_classes
from fmengine.errors import FmengineError
from fmengine.models import Network
from fmengine.store import StoredModel

# What gives weights their meaning. How t is drawn, the coupling and dropout only say how to train them.
NETWORK_KEYS = (
    *(f"model.{name}" for name in ("kind", "channels", "multipliers", "blocks", "attention_sizes", "head_channels")),
    *(f"model.{name}" for name in ("groups", "time_scale", "low_resolution_size")),
    *(f"model.{name}" for name in ("patch_size", "bottleneck", "class_tokens", "patch_gains", "rotary_base")),
    *(f"model.{name}" for name in IMPORT_OPTIONS),
    *(f"flow.{name}" for name in ("method", "prediction", "sigma_min", "ve_sigma_range", "mu", "sigma")),
    "flow.betas",
    "flow.ddpm_prediction",
    "data.pixel_scale",
    "data.channels",
)


def with_network_of(config: Config, source: Config, name: str) -> Config:
    """The source's network and flow. A setting of the user's own that contradicts them is refused."""
    data = (config if config.states("data.image_size") else source).data
    inherited = {key: source.value(key) for key in NETWORK_KEYS} | {"data.image_size": data.image_size}
    if source.model.kind == "unet":  # at another size, attention stays on the same levels
        levels = zip(source.model.level_sides(source.data.sides), source.model.level_sides(data.sides), strict=True)
        inherited["model.attention_sizes"] = tuple(map(dict(levels).get, source.model.attention_sizes))
    for key, value in inherited.items():
        if config.states(key) and config.value(key) != value:
            raise FmengineError(
                f"{key} is {config.value(key)!r}, but the weights of {name} were trained with {value!r}. "
                "Leave it out: a fine-tune inherits its source's network and flow."
            )
    return changed(config, inherited | {"data.kind": source.data.kind})


def starting_weights(source: StoredModel, network: Network) -> dict[str, Tensor]:
    """A class that the source lacks starts as its model without a label, and so does a model without classes."""
    config, module, weights = network.config, network.skeleton(), dict(source.weights)
    before, now = source.config.model.num_classes, config.model.num_classes
    known = known_classes(source.config, config.data.classes) if before else {}

    def unlabelled(table: Tensor) -> Tensor:
        trained = [*known.values()] or list(range(len(table) - 1))
        return table[-1] if source.config.train.label_dropout else table[trained].mean(0)

    tables = {f"{name}.weight": layer for name, layer in module.named_modules() if isinstance(layer, nn.Embedding)}
    for name, layer in tables.items():
        if not now or layer.num_embeddings != now + 1:
            continue
        if (old := weights.get(name)) is None:
            weights[name] = layer.weight.new_zeros(layer.weight.shape, device="cpu")
        elif len(old) - 1 == before:
            weights[name] = unlabelled(old).repeat(now + 1, 1)
            for class_name in known.keys() & config.data.classes.keys():
                weights[name][config.data.classes[class_name]] = old[known[class_name]]
    if before and not now and (bias := getattr(module, "bias_beside_labels", None)):
        weights[bias] = weights[bias] + unlabelled(weights.pop("labels.weight"))
    replace(source, weights=weights).check_fits(module)
    return weights
