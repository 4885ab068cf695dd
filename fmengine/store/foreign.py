"""What every importer needs: a file's tensors without its code, and a U-Net's shape in our settings."""

import argparse
import math
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fmengine.config import Config, ModelConfig
from fmengine.errors import FmengineError
from fmengine.files import in_utf8

# Training scripts store their command line. These hold it as data, and can do nothing.
_INERT: list[Any] = [argparse.Namespace, *((PurePosixPath, f"pathlib{part}.PosixPath") for part in ("", "._local"))]


@dataclass(frozen=True)
class Foreign:
    """A model from elsewhere, as far as its files describe it."""

    settings: dict[str, Any]
    """By dotted key."""
    weights: Callable[[Config], dict[str, Tensor]]
    """Under our names, once the user's own settings have been added."""
    notes: list[str]
    """What was read, and all that was taken to be so without being recorded."""


def refuse(reason: str) -> NoReturn:
    raise FmengineError(f"This model cannot be imported: {reason}.")


def read_checkpoint(file: Path) -> dict[str, Any]:
    """Memory-mapped where the format allows, since most of a training checkpoint is the optimiser's."""
    try:
        with in_utf8(file) as name, torch.serialization.safe_globals(_INERT):
            if file.suffix == ".safetensors":
                return load_file(name)
            contents = torch.load(name, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise FmengineError(
                f"{file} holds a pickled {needed[1]}, and loading that would run code. If you trust the file, save its "
                "state dict alone with torch.save, and import that."
            ) from None
        raise FmengineError(f"{file} is damaged, or neither a safetensors file nor a PyTorch checkpoint.") from None
    if not isinstance(contents, Mapping):
        raise FmengineError(f"{file} holds a {type(contents).__name__}, not a state dict or a checkpoint.")
    return {str(name): value for name, value in contents.items()}


def unet_shape(
    widths: Sequence[int], attends: Sequence[bool], time_widths: tuple[int, int], size: int | Sequence[int]
) -> dict[str, Any]:
    """Our settings for levels of these widths, with attention or without, on images of this size."""
    sides = (size, size) if isinstance(size, int) else (size[0], size[1])
    if any(side % 2 ** (len(widths) - 1) for side in sides):
        raise FmengineError(f"A U-Net of {len(widths)} levels cannot halve {sides[0]}×{sides[1]} px. Give its --size.")
    channels = math.gcd(*widths)
    if channels % time_widths[0] == 0:
        channels = time_widths[0]
    multipliers = tuple(width // channels for width in widths)
    levels = ModelConfig.model_construct(multipliers=multipliers).level_sides(sides)
    return {
        "data.image_size": sides,
        "model.channels": channels,
        "model.multipliers": multipliers,
        "model.attention_sizes": [side for side, attend in zip(levels, attends, strict=True) if attend],
        "model.time_widths": None if time_widths == (channels, 4 * channels) else time_widths,
    }
