"""What a config's network costs on a GPU, counted by tracing real steps on the meta device."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from fmengine import rng
from fmengine.config import Config
from fmengine.flow import build_objective
from fmengine.models.build import meta_inputs, meta_network
from fmengine.models.counting import Trace, trace

Step = Literal["train", "sample", "likelihood"]

# The paper's smallest batch on one GPU. Work on the weights is shared among this many images.
BATCH = 48


@dataclass(frozen=True)
class Cost:
    """FLOPs are those of matmuls, recomputation included. The optimiser's work is left out."""

    parameters: int
    forward_flops_per_image: int
    train_flops_per_image: int
    non_matmul_bytes_per_image: int
    saved_bytes_per_image: int


def count_cost(config: Config) -> Cost:
    """In 16 bits unless `precision` is fp32, and on the Triton kernels unless `kernels` is reference."""
    network = meta_network(config, torch.float32 if config.precision == "fp32" else torch.bfloat16)
    train, sample = (trace_network(network, config, step) for step in ("train", "sample"))
    return Cost(
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        forward_flops_per_image=sample.flops // BATCH,
        train_flops_per_image=train.flops // BATCH,
        non_matmul_bytes_per_image=train.non_matmul_bytes // BATCH,
        saved_bytes_per_image=train.saved_bytes // BATCH,
    )


def trace_step(config: Config, step: Step = "train", batch: int = BATCH, dtype: torch.dtype = torch.bfloat16) -> Trace:
    """Every op of one step of the config's own network."""
    return trace_network(meta_network(config, dtype), config, step, batch)


def trace_network(network: nn.Module, config: Config, step: str, batch: int = BATCH) -> Trace:
    """Every op of the loss and its gradients, or of one evaluation by a solver, for any network on the meta device."""
    objective = build_objective(config.flow)
    x, t, cond = meta_inputs(config, batch)
    network.requires_grad_(step == "train")

    def train() -> None:
        keys = rng.keys(0, "count", 0, torch.empty_like(t, dtype=torch.int64))
        loss = objective(network, rng.normal(keys, x.shape[1:]), x, objective.draw_time(keys), cond)
        torch.autograd.grad(loss.mean(), list(network.parameters()))

    def sample() -> None:
        with torch.no_grad():
            objective.velocity(network, x, t, cond)

    def likelihood() -> None:
        torch.autograd.grad(objective.velocity(network, x.requires_grad_(), t, cond), x, torch.empty_like(x))

    work = {"train": train, "sample": sample, "likelihood": likelihood}[step]
    with torch.enable_grad():
        if step != "train":
            work()  # a solve's first evaluation prepares the weights for all the others
        return trace(work, network.parameters())
