"""All that a training step does outside the network, counted on a real DeepSpeed step in bf16 on CPU ranks.

The network is a stand-in with the real one's modules and parameters, and no arithmetic. Every parameter and every
bucket of DeepSpeed's is smaller by one factor, which leaves the number of ops and the bytes a parameter as they were.
"""

import math
import os
import socket
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from fmengine.config import Config, load_config
from fmengine.data import Batch
from fmengine.models import Network, Workload, network_of
from fmengine.ranks import Ranks, joined
from fmengine.training import Learner, choose_layout
from harness import Row
from workers import Worker

STAGES = (None, 1, 2, 3)  # None is the default
SCALED_PARAMETERS = 4_000_000
SCALED_SETTINGS = {  # and the engine's method that tells each
    "reduce_bucket_size": "zero_reduce_bucket_size",
    "allgather_bucket_size": "zero_allgather_bucket_size",
    "sub_group_size": "zero_sub_group_size",
    "stage3_prefetch_bucket_size": "zero_prefetch_bucket_size",
    "stage3_param_persistence_threshold": "zero_param_persistence_threshold",
    "stage3_max_live_parameters": "zero_max_live_parameters",
    "stage3_max_reuse_distance": "zero_max_reuse_distance",
}
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_record_function", "record_stream", "set_")
_OVERWRITING = ("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_")


class Traffic(TorchDispatchMode):
    """Charges each op one pass over each tensor that it reads, and one over each that it writes."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        if func.is_view or name.startswith(_NO_KERNEL):
            return result
        self.counts["ops"] += 1
        if func.namespace == "c10d":
            self.counts["collectives"] += 1
        elif name == "_local_scalar_dense":
            self.counts["host_reads"] += 1
        else:
            self.counts["bytes"] += _bytes_moved(func, args, kwargs, result)
        return result


def _bytes_moved(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = {argument.name for argument in arguments if argument.is_write}
    if name == "_fused_adam_":
        written.remove("grads")  # only a loss scaler has it write them
    unread = {"out", "self"} if name in _OVERWRITING or name.endswith("_like") or name.startswith("new_") else {"out"}
    read = [value for key, value in given.items() if key not in unread]
    touched = tree_leaves([read, [given[key] for key in written] or result])
    return sum(tensor.nbytes for tensor in touched if isinstance(tensor, Tensor))


class Passes(torch.autograd.Function):
    """Hands x on and gives each weight a gradient, uncounted: that is the network's own work."""

    @staticmethod
    def forward(context: Any, x: Tensor, *weights: Tensor) -> Tensor:
        context.shapes = [weight.shape for weight in weights]
        with _disable_current_modes():
            return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        with _disable_current_modes():
            return gradient, *(gradient.new_full(shape, 1e-3, dtype=torch.bfloat16) for shape in context.shapes)


class _Layer(nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        for index, size in enumerate(sizes):
            self.register_parameter(f"weight{index}", nn.Parameter(torch.zeros(size)))

    def forward(self, x: Tensor) -> Tensor:
        return Passes.apply(x, *self.parameters())


class _Layers(nn.Sequential):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)


class StandIn(Network):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        modules = network_of(config).skeleton().modules()
        self._sizes = [sizes for each in modules if (sizes := [one.numel() for one in each.parameters(recurse=False)])]
        self.scale = 2 ** max(0, math.ceil(math.log2(sum(map(sum, self._sizes)) / SCALED_PARAMETERS)))
        self.parameters = sum(parameter.numel() for parameter in self.initial().parameters())

    def initial(self) -> nn.Module:
        return _Layers(*(_Layer([math.ceil(size / self.scale) for size in sizes]) for sizes in self._sizes))


def count_adam(config: Config, **options: bool) -> Row:
    """torch's Adam on float32 weights, which is all that a baseline does outside its network.

    The numbers that it reads are step counts, which stay on the host beside a GPU.
    """
    network = StandIn(config)
    weights = list(network.initial().parameters())
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    adam = torch.optim.Adam(weights, **options)  # type: ignore[arg-type]
    counted = _count(lambda _: adam.step(), network.parameters)
    return {"ops": counted["ops"] - counted["host_reads"], "bytes_a_parameter": counted["bytes_a_parameter"]}


def count_stages(config: Config, world_size: int) -> list[Row]:
    """For the first rank, each rank being a process."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with ThreadPoolExecutor(world_size) as threads, ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker())) for _ in range(world_size)]
        jobs = [partial(_as_rank, config, rank, world_size, port) for rank in range(world_size)]
        return list(threads.map(Worker.run, workers, jobs))[0]


def _as_rank(config: Config, rank: int, world_size: int, port: int) -> list[Row]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({name: str(value) for name, value in (place | {"MASTER_PORT": port}).items()})
    with joined(training=True) as ranks:
        return count_steps(config, ranks)


def count_steps(config: Config, ranks: Ranks, stages: tuple[int | None, ...] = STAGES) -> list[Row]:
    network = StandIn(config)
    with closing(_learner(network, ranks, {})) as learner:
        sizes = {key: getattr(learner.zero.engine, getter)() for key, getter in SCALED_SETTINGS.items()}
    scaled = {key: int(size) // network.scale // 2 * 2 for key, size in sizes.items()}  # buckets must be even
    images, indices = torch.zeros(1, 4, 4, 3, dtype=torch.uint8), torch.tensor([ranks.rank])
    rows = []
    for stage in stages:
        with closing(_learner(network, ranks, scaled | ({"stage": stage} if stage else {}))) as learner:

            def step(number: int, learner: Learner = learner) -> None:
                if not learner.step(iter([Batch(images, None, indices, number)]), number).applied:
                    raise RuntimeError("the step was skipped, so the optimiser did not run")

            name = f"ZeRO {learner.layout.stage}{'' if stage else ', the default'}"
            rows.append({"optimiser": name, "ranks": ranks.world_size, **_count(step, network.parameters)})
    return rows


def _learner(network: StandIn, ranks: Ranks, zero_settings: dict[str, int]) -> Learner:
    """On one image a rank, so small that noise and loss add ops and no bytes to speak of."""
    toy = ["data.image_size=4", "model.multipliers=[1]", "precision=bf16", f"train.batch_size={ranks.world_size}"]
    config = load_config(
        "tiny", [*toy, *(f"deepspeed.zero_optimization.{key}={n}" for key, n in zero_settings.items())]
    )
    return Learner(config, network, choose_layout(config, network, Workload(network.parameters, 1, 1), ranks), ranks)


def _count(step: Callable[[int], object], parameters: int) -> Row:
    """The third step: state is made in the first, and stage 3 learns what to prefetch."""
    step(0)
    step(1)
    with Traffic() as traffic:
        step(2)
    counts = {name: traffic.counts[name] for name in ("ops", "collectives", "host_reads")}
    return counts | {"bytes_a_parameter": traffic.counts["bytes"] / parameters}
