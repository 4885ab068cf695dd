"""A network and a recipe for a user's own images."""

import re
from pathlib import Path
from typing import Any

import torch

from fmengine.config import load_config
from fmengine.data import open_dataset
from fmengine.errors import FmengineError

_SMALLEST_LEVEL = 4
_MULTIPLIERS = {1: (1,), 2: (1, 2), 3: (1, 2, 2), 4: (1, 2, 3, 4), 5: (1, 1, 2, 3, 4), 6: (1, 1, 2, 2, 4, 4)}
_EPOCHS = 500


def recipe_for(path: str, size: int | None) -> dict[str, Any]:
    """Config values: a `-fast` preset's recipe, on a network that suits the image size, the data and the device."""
    dataset = open_dataset(path, size)
    channels, size, _ = dataset.sample_shape
    on_gpu, is_large = torch.cuda.is_available(), len(dataset) >= 20_000
    levels = _levels(size)
    sides = [size >> level for level in range(levels)]
    base = load_config("cifar10-fast" if on_gpu else "tiny-fast").model_dump()
    batch_size = (256 if is_large else 64) if on_gpu else base["train"]["batch_size"]
    steps = min(max(_EPOCHS * len(dataset) // batch_size, 10_000), 200_000) if on_gpu else 2000
    attention = [side for side in sides if on_gpu and side <= 16]
    model: dict[str, Any] = {"multipliers": _MULTIPLIERS[levels], "attention_sizes": attention}
    if on_gpu:
        model["channels"] = 128 if is_large else 64  # a wide network would memorise a small set
    name = re.sub(r"[^\w.-]+", "-", Path(path).resolve().stem)
    return base | {
        "output_dir": f"runs/{name}-{size}",
        "data": {"path": path, "image_size": size, "channels": channels, "flip": False},  # mirrored text is not text
        "model": base["model"] | model,
        "train": base["train"]
        | {
            "batch_size": batch_size,
            "steps": steps,
            "warmup_steps": steps // 50,
            "checkpoint_every": min(steps // 10, 5000),
        },
        "eval": {"every": min(steps // 10, 5000), "grid_images": 64 if on_gpu else 16},
    }


def _levels(size: int) -> int:
    """Halve down to 8 px, or to 4 px for a small image."""
    levels = 1
    while (
        levels < len(_MULTIPLIERS) and size % 2**levels == 0 and size >> levels >= (8 if size > 16 else _SMALLEST_LEVEL)
    ):
        levels += 1
    if size >> (levels - 1) > 32 and levels < len(_MULTIPLIERS):
        step = 2 ** max(size.bit_length() - 5, 2)
        raise FmengineError(f"A U-Net cannot halve {size} px often enough. Try --size {round(size / step) * step}.")
    return levels
