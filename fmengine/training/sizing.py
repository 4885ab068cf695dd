"""How a global batch is laid out: the precision, the micro-batch and the ZeRO stage."""

from dataclasses import dataclass

import torch

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.models import Network, Workload
from fmengine.ranks import Ranks

# A fixed figure, not the free memory: a resumed CPU run must split its batch as before to repeat bit for bit.
CPU_ACTIVATION_BYTES = 2**30
_CPU_EVALUATION_FLOPS = 2e12  # under a minute on two cores
_GPU_RESERVE_BYTES = 4 * 2**30  # cuDNN's workspaces, the decoder's buffers and NCCL's
# Peak over saved activations: gradients in flight and fragmentation, and one whole block more when recomputing.
_MARGIN, _RECOMPUTING_MARGIN = 1.3, 1.9


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    micro_batch: int
    accumulation: int
    """Micro-batches a rank and step."""
    stage: int
    autocast: bool = False
    """Whether the weights stay in float32, and `dtype` is only autocast's."""


def choose_layout(config: Config, network: Network, workload: Workload, ranks: Ranks) -> Layout:
    """Every rank calls this, and gets the same answer."""
    share, remainder = divmod(config.train.batch_size, ranks.world_size)
    if remainder:
        raise FmengineError(
            f"train.batch_size ({config.train.batch_size}) must be a multiple of the {ranks.world_size} ranks. "
            "Change one of the two."
        )
    in_fp32 = config.precision == "fp32" or (config.precision == "auto" and ranks.device.type == "cpu")
    dtype = torch.float32 if in_fp32 else torch.bfloat16
    weights = torch.float32 if network.autocasts else dtype
    limit = config.train.micro_batch_size or min(ranks.gather(_images_that_fit(config, workload, weights, ranks)))
    micro_batch = largest_divisor(share, limit)
    # Stage 2 issues thousands of small ops a step, and reduces the gradient of every micro-batch.
    stage = config.deepspeed.get("zero_optimization", {}).get("stage", 1)
    return Layout(dtype, micro_batch, share // micro_batch, stage, network.autocasts)


def with_affordable_evaluation(config: Config, workload: Workload, device: torch.device) -> Config:
    """The default counts are for a GPU. With a large network they would hold a CPU for hours after its last step."""
    if device.type != "cpu":
        return config
    passes = int(_CPU_EVALUATION_FLOPS / max(workload.train_flops_per_image / 3, 1))
    limits = {"held_out_images": passes, "grid_images": passes // config.eval.sample_nfe}
    unset = limits.keys() - config.eval.model_fields_set
    counts = {key: min(getattr(config.eval, key), limits[key]) for key in unset}
    return config.model_copy(update={"eval": config.eval.model_copy(update=counts)})


def largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, max(1, min(number, limit)) + 1) if number % size == 0)


def state_bytes(parameters: int, dtype: torch.dtype, world_size: int) -> int:
    """A device's memory besides activations at stage 1, the hungriest."""
    replicated = 2 * dtype.itemsize + 4  # weights, their gradient, its float32 sum
    sharded = 4 * 4  # master weights, two moments, EMA
    return parameters * replicated + parameters * sharded // world_size


def _images_that_fit(config: Config, workload: Workload, weights: torch.dtype, ranks: Ranks) -> int:
    budget = CPU_ACTIVATION_BYTES
    if ranks.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(ranks.device)
        usable = total * 15 // 16 if config.deterministic else free
        budget = usable - _GPU_RESERVE_BYTES - state_bytes(workload.parameters, weights, ranks.world_size)
    margin = _RECOMPUTING_MARGIN if config.model.activation_checkpointing else _MARGIN
    return int(budget / (margin * workload.saved_bytes_per_image))
