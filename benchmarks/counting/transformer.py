"""A transformer's training step: its blocks as Inductor would run them on an H100, and what it all costs the host."""

import statistics
import time
from collections import Counter
from contextlib import closing
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from baselines import Dit
from counting.compiled import scheduled
from counting.optimiser import Passes, Traffic
from fmengine.config import Config, changed
from fmengine.data import Batch
from fmengine.models import network_of, transformer
from fmengine.ranks import joined
from fmengine.training import Learner, choose_layout
from harness import DEVICE, Row

# As many tensors and ops as the real one, and no arithmetic to speak of.
NARROW = {
    "data.image_size": 4,
    "model.channels": 16,
    "model.head_channels": 8,
    "model.patch_size": 2,
    "precision": "bf16",
    "train.batch_size": 2,
}


class _OurBlock(nn.Module):
    def __init__(self, config: Config, tokens: int, batch: int) -> None:
        super().__init__()
        self.block = transformer.Block(config.model.channels, config.model.head_channels)
        self.modulation = nn.Parameter(torch.empty(batch, 6 * config.model.channels))
        self.turns = nn.Parameter(torch.empty(2, tokens, 1, config.model.head_channels), requires_grad=False)

    def forward(self, t: Tensor, h: Tensor) -> Tensor:
        return transformer.block(h, self.modulation, self.turns, dict(self.block.named_parameters()), 0.0, "reference")


class _DitBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.block = Dit(config).blocks[0].eval()

    def forward(self, t: Tensor, h: Tensor) -> Tensor:
        return self.block(h, timestep=t, class_labels=t.long())


def count_blocks(config: Config, batch: int, with_dit: bool) -> list[Row]:
    """Each is compiled by itself, as in the timed runs. DiT keeps float32 weights, and runs under autocast."""
    model, counts = config.model, transformer.token_counts(config.model, config.sample_shape)
    with torch.device("meta"):
        ours = [
            (_OurBlock(config, tokens, batch).bfloat16(), tokens, times) for tokens, times in Counter(counts).items()
        ]
        networks: dict[str, Any] = {"ours_blocks_compiled": ours}
        if with_dit:
            networks["dit_blocks_compiled"] = [(_DitBlock(config), counts[-1] - model.class_tokens, model.blocks)]
    rows = []
    for name, blocks in networks.items():
        totals: Counter[str] = Counter()
        for block, tokens, times in blocks:
            h = next(block.parameters()).new_empty(batch, tokens, model.channels).requires_grad_()
            kernels, saved = scheduled(block, h, torch.bfloat16)
            totals.update(launches=times * len(kernels), saved_gb=times * saved / batch / 1e9)
            for kernel in kernels:
                totals.update(
                    {"matmul_gb" if kernel.is_matmul else "non_matmul_gb": times * kernel.bytes_moved / batch / 1e9}
                )
        rows.append({"step": "train", "network": name, **totals})
    return rows


def count_host(config: Config, optimizer: str, compile: bool, steps: int = 20) -> Row:
    """Ops outside the blocks, and the time of a whole step, DeepSpeed's included. GPU launches come on top."""
    narrow = changed(config, NARROW | {"train.optimizer": optimizer, "compile": compile})
    indices, network = torch.arange(2, device=DEVICE), network_of(narrow)
    images = torch.zeros(2, 4, 4, narrow.data.channels, dtype=torch.uint8, device=DEVICE)
    with joined(training=True) as ranks:
        layout = choose_layout(narrow, network, network.workload(ranks.device), ranks)
        with closing(Learner(narrow, network, layout, ranks)) as learner:

            def step(number: int) -> float:
                began = time.process_time()
                learner.step(iter([Batch(images, indices * 0, indices, number)]), number)
                return time.process_time() - began

            seconds = statistics.median([step(number) for number in range(3 + steps)][3:])
            with (
                patch.object(transformer, "_compiled", lambda eager: eager),
                patch.object(transformer, "block", _no_block),
                Traffic() as traffic,
            ):
                step(3 + steps)
    counts = {"ops_outside_blocks": traffic.counts["ops"], "host_reads": traffic.counts["host_reads"]}
    return {"optimiser": optimizer, **counts, "host_ms": 1e3 * seconds}


def _no_block(h: Tensor, modulation: Tensor, turns: Tensor, weights: dict[str, Tensor], *_: Any) -> Tensor:
    return Passes.apply(h, modulation, *weights.values())
