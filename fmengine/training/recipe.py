"""A network and a recipe for a user's own data."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fmengine.config import Config, DataConfig, data_settings, load_config, load_recipe
from fmengine.config.reading import parse_override
from fmengine.data import Dataset, open_dataset
from fmengine.errors import FmengineError
from fmengine.store.bundle import CONFIG
from fmengine.training.settle import kind_of

_SMALLEST_LEVEL, _LARGEST_BOTTOM = 4, 32
_MULTIPLIERS = {1: (1,), 2: (1, 2), 3: (1, 2, 2), 4: (1, 2, 3, 4), 5: (1, 1, 2, 3, 4), 6: (1, 1, 2, 2, 4, 4)}
_EPOCHS = 500
_LARGE_SET = 20_000
_ASKS_FOR_A_UNET = {
    *(f"model.{name}" for name in ("channels", "blocks", "multipliers", "attention_sizes", "groups")),
    "flow.method",
}


def recipe_for(overrides: Sequence[str], own: bool = False) -> Config:
    """A network and a recipe that suit the data and the device. `overrides` name the data; `own` is for --network."""
    data = data_settings(overrides)
    dataset = _open(data)
    (channels, *sides), kind = dataset.sample_shape, kind_of(dataset)
    name = re.sub(r"[^\w.-]+", "-", Path(str(data.path)).resolve().stem)
    size = "x".join(map(str, dict.fromkeys(sides)))
    folder = f"runs/{name}-{size}" if sides else f"runs/{name}"
    if not sides:
        values = _for_table(dataset)
    elif not own and _takes_transformer(dataset, {"output_dir": folder} | dict(map(parse_override, overrides))):
        values = _for_transformer(dataset)
    else:
        values = _for_images(dataset)
    values["output_dir"] = folder
    values["data"] = {"kind": kind, "channels": channels, "flip": False}  # mirrored text is not text
    values["data"] |= {"image_size": sides} if sides else {}
    values["train"] |= {"warmup_steps": values["train"]["steps"] // 50}
    in_latents = [f"data.image_size={size}"] * (kind == "latents")  # --size may be that of their pictures
    return load_recipe(values, [*overrides, *in_latents])


def _open(data: DataConfig) -> Dataset:
    size, channels = (
        getattr(data, key) if key in data.model_fields_set else None for key in ("image_size", "channels")
    )
    deep = data.kind != "images" if "kind" in data.model_fields_set else None
    return open_dataset(data.path, size, channels, axes=data.axes, deep=deep)


def _preset(name: str) -> dict[str, Any]:
    return load_config(name).model_dump(exclude_unset=True)


def _for_table(dataset: Dataset) -> dict[str, Any]:
    """A small table gets a short run, since a long one would learn its rows by heart."""
    values, (columns,) = _preset("checkerboard-fast"), dataset.sample_shape
    values["model"] = {"kind": "mlp", "channels": min(max(256, 4 * columns), 8192), "blocks": 4}
    steps = min(max(len(dataset) // 4, 500), 20_000 if torch.cuda.is_available() else 5000)
    values["train"] |= {"steps": steps, "checkpoint_every": math.ceil(steps / 4)}
    values["eval"] |= {"every": math.ceil(steps / 4)}
    return values


def _for_images(dataset: Dataset) -> dict[str, Any]:
    channels, height, width = dataset.sample_shape
    on_gpu, is_large = torch.cuda.is_available(), len(dataset) >= _LARGE_SET
    values = _preset("cifar10-fast" if on_gpu else "tiny-fast")
    batch_size = (256 if is_large else 64) if on_gpu else values["train"]["batch_size"]
    steps = min(max(_EPOCHS * len(dataset) // batch_size, 10_000), 200_000) if on_gpu else 2000
    multipliers = _MULTIPLIERS[_levels(height, width)]
    sides = Config().model.model_copy(update={"multipliers": multipliers}).level_sides((height, width))
    least = (128 if is_large else 64) if on_gpu else 32  # a wide network would memorise a small set
    values["model"] |= {
        # Noise must pass through every level of the network, so it is wider than the data.
        "channels": least * math.ceil(2 * channels / least),
        "multipliers": multipliers,
        "attention_sizes": [side for side in sides if on_gpu and side <= 16],
    }
    values["train"] |= {"batch_size": batch_size, "steps": steps, "checkpoint_every": min(steps // 10, 5000)}
    values["eval"] = {"every": min(steps // 10, 5000), "grid_images": 64 if on_gpu else 16}
    return values


def _takes_transformer(dataset: Dataset, stated: dict[str, Any]) -> bool:
    """Where it is known to win: many 8-bit images, of the study's size on a CPU and of JiT's on a GPU.

    A run keeps the recipe that it began with, and a fine-tune, whose source decides the network, has the U-Net's.
    """
    kind, source = stated.get("model.kind"), stated.get("train.init_from")
    with suppress(FmengineError):  # there is none yet
        earlier = load_config(Path(str(stated["output_dir"]), CONFIG))
        kind, source = kind or earlier.model.kind, source or earlier.train.init_from
    if kind or source:
        return kind == "transformer" and not source
    if stated.keys() & _ASKS_FOR_A_UNET or stated.get("precision") == "fp8":
        return False
    side = min(dataset.sample_shape[1:])
    is_known = side >= 128 if torch.cuda.is_available() else side == 32
    return is_known and kind_of(dataset) == "images" and len(dataset) >= _LARGE_SET


def _for_transformer(dataset: Dataset) -> dict[str, Any]:
    """As many tokens as the preset has."""
    on_gpu, side = torch.cuda.is_available(), math.sqrt(math.prod(dataset.sample_shape[1:]))
    values = _preset("in256-transformer" if on_gpu else "tiny-transformer")
    model, flow, train = values["model"], values["flow"], values["train"]
    scale = side / values["data"]["image_size"]
    model |= {"patch_size": max(1, round(model["patch_size"] * scale)), "num_classes": None, "class_tokens": 0}
    if 2 * dataset.sample_shape[0] * model["patch_size"] ** 2 > model["channels"]:
        flow["prediction"] = "data"
    if on_gpu:
        flow["logit_mean"] = round(flow["logit_mean"] - math.log(scale), 2)  # JiT scales its noise with the side
        train["steps"] = min(max(_EPOCHS * len(dataset) // train["batch_size"], 10_000), train["steps"])
    train["checkpoint_every"] = min(train["steps"] // 10, 5000)
    values["eval"] = {"every": train["checkpoint_every"], "grid_images": 64 if on_gpu else 16}
    return values


def _levels(height: int, width: int) -> int:
    """Halve down to 8 px, or to 4 px for a small image. An image is padded only while it is still large."""
    side, levels = min(height, width), 1
    while levels < len(_MULTIPLIERS) and side >> levels >= (8 if side > 16 else _SMALLEST_LEVEL):
        if math.gcd(height, width) % 2**levels and side >> (levels - 1) <= _LARGEST_BOTTOM:
            break
        levels += 1
    return levels
