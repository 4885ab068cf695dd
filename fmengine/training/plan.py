"""What a run will cost, counted before it starts."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from fmengine.config import Config
from fmengine.models import network_of
from fmengine.training.sizing import state_bytes

H100_FLOPS = 798e12
"""A large bf16 matmul's measured rate."""
H100_BYTES_PER_SECOND = 3.0e12


@dataclass(frozen=True)
class RunCost:
    parameters: int
    forward_flops_per_image: int
    train_flops_per_image: int
    non_matmul_bytes_per_image: int
    saved_bytes_per_image: int
    state_bytes: int
    """Weights, gradients, optimiser and EMA on a single device."""
    checkpoint_bytes: int
    steps: int
    batch_size: int
    h100_images_per_second_ceiling: float
    h100_gpu_hours_floor: float

    def __str__(self) -> str:
        forward, train = _si(self.forward_flops_per_image, "FLOP"), _si(self.train_flops_per_image, "FLOP")
        state, saved = _si(self.state_bytes, "B"), _si(self.saved_bytes_per_image, "B")
        hours, speed = self.h100_gpu_hours_floor, self.h100_images_per_second_ceiling
        lines = {
            "Parameters": f"{self.parameters:,}",
            "Compute an image": f"{forward} forward, {train} to train",
            "Other traffic an image": f"{_si(self.non_matmul_bytes_per_image, 'B')} outside matmuls",
            "Memory on one GPU": f"{state}, and {saved} an image in the micro-batch",
            "Checkpoint": _si(self.checkpoint_bytes, "B"),
            "Run": f"{self.steps:,} steps of {self.batch_size:,} images",
            "On H100s in bf16": f"at least {hours:,.1f} GPU-hours, at most {speed:,.0f} img/s a GPU",
        }
        return "\n".join([*(f"{name:<24}{text}" for name, text in lines.items()), "These are counts, not timings."])


def make_plan(config: Config, own: nn.Module | None = None) -> RunCost:
    cost, train = network_of(config, own).cost(), config.train
    seconds_an_image = cost.train_flops_per_image / H100_FLOPS + cost.non_matmul_bytes_per_image / H100_BYTES_PER_SECOND
    return RunCost(
        parameters=cost.parameters,
        forward_flops_per_image=round(cost.forward_flops_per_image),
        train_flops_per_image=round(cost.train_flops_per_image),
        non_matmul_bytes_per_image=round(cost.non_matmul_bytes_per_image),
        saved_bytes_per_image=round(cost.saved_bytes_per_image),
        state_bytes=state_bytes(cost.parameters, torch.float32 if config.precision == "fp32" else torch.bfloat16, 1),
        checkpoint_bytes=4 * 4 * cost.parameters,  # weights, EMA and two moments
        steps=train.steps,
        batch_size=train.batch_size,
        h100_images_per_second_ceiling=1 / seconds_an_image,
        h100_gpu_hours_floor=train.steps * train.batch_size * seconds_an_image / 3600,
    )


def _si(value: float, unit: str) -> str:
    power = min(int(math.log10(max(value, 1)) // 3), 5)
    return f"{value / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"
