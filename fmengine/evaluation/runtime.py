"""How a trained model is run: its precision and its batch size."""

import math
from pathlib import Path
from typing import Literal

import torch

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.ranks import Ranks
from fmengine.store import TrainedField, load

DEFAULT_TOLERANCE = 1e-5
"""The paper's atol and rtol."""
# Below these, fp16's rounding costs an adaptive solver steps. A likelihood starts where the field is steep.
_LEAST_FP16_TOLERANCE = {"sample": 1e-5, "likelihood": 1e-4}

Task = Literal["sample", "likelihood"]


def choose_precision(precision: str, tolerance: float | None, device: torch.device, task: Task) -> str:
    """Resolve `auto`. An adaptive solver takes rounding in the network for error, and pays for it in steps."""
    if precision != "auto":
        return precision
    if device.type == "cpu" or (tolerance is not None and tolerance < _LEAST_FP16_TOLERANCE[task]):
        return "fp32"
    return "fp16"  # as fast as bf16, with an eighth of its rounding


def open_field(
    run: str | Path,
    precision: str,
    tolerance: float | None,
    kernels: Literal["auto", "reference"],
    task: Task = "sample",
) -> tuple[TrainedField, str]:
    """The run's field on this rank's device, and the precision that it runs in."""
    device = Ranks.connected().device
    precision = choose_precision(precision, tolerance, device, task)
    torch.backends.cudnn.allow_tf32 = False  # or fp32 convolutions would round as fp16 ones do
    return load(run, device, precision, kernels=kernels), precision


def device_of(field: TrainedField) -> torch.device:
    return next(field.parameters()).device


def default_batch_size(config: Config, device: torch.device, backward: bool = False) -> int:
    """Enough pixels to fill a GPU, or few enough to stay in a CPU's cache."""
    if config.data.kind == "checkerboard":
        return 4096 if device.type == "cuda" else 1024
    pixels = 2**14 if device.type == "cpu" else 2**19 if backward else 2**20
    return max(1, min(256, pixels // math.prod(config.sample_shape[1:])))


def require_some_solved(solved: int) -> None:
    if not solved:
        raise FmengineError(
            "Every solve failed: the model's output is not finite, or the tolerance is beyond its precision. "
            "Try --precision fp32 or a looser --tol."
        )
