"""How a network is built, cast, counted and checked, and which of its weights are Muon's: ours, or the user's."""

import copy
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.flow import condition_of
from fmengine.models.build import build_network
from fmengine.models.cost import Cost, count_cost
from fmengine.models.counting import trace
from fmengine.models.preflight import check_kernels
from fmengine.models.transformer import compiles, fused_bytes

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
_PROBE_SAMPLES = 2  # the fewest that a batch norm accepts


@dataclass(frozen=True)
class Workload:
    parameters: int
    train_flops_per_image: float
    saved_bytes_per_image: float


class Network:
    """One of ours, which its config describes in full."""

    autocasts = False
    """Whether it keeps float32 weights and runs under autocast, instead of being cast."""
    capturable = True
    """Whether it is known to be safe in a CUDA graph."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def initial(self) -> nn.Module:
        """A module to train. It is drawn on the CPU, so that every device starts from the same weights."""
        parameters = sum(parameter.numel() for parameter in self.skeleton().parameters())
        if 4 * parameters > psutil.virtual_memory().total:
            raise FmengineError(
                f"The network's {parameters:,} parameters do not fit in memory. Choose a smaller model."
            )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)
            return build_network(self.config)

    def skeleton(self) -> nn.Module:
        """A module with the right names and shapes, not to be changed."""
        with torch.device("meta"):
            return build_network(self.config)

    def cost(self, device: torch.device | None = None) -> Cost:
        """By default, on a GPU."""
        on_cpu = {"precision": "fp32", "kernels": "reference"} if device and device.type == "cpu" else {}
        return count_cost(self.config.model_copy(update=on_cpu))

    def workload(self, device: torch.device) -> Workload:
        cost = self.cost(device)
        return Workload(cost.parameters, cost.train_flops_per_image, cost.saved_bytes_per_image)

    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        """Its Triton kernels against their references, if it would run any."""
        check_kernels(self.config, device, dtype)

    def muon_matrices(self, module: nn.Module) -> list[nn.Parameter]:
        """All matrices but embeddings and the two that touch the data, where orthogonalising does harm."""
        tables = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}
        matrices = [weight for weight in module.parameters() if weight.ndim > 1 and weight not in tables]
        ends = self._ends(module, matrices)
        return [matrix for matrix in matrices if matrix not in ends]

    def for_inference(self, precision: str, kernels: str = "auto") -> "Network":
        """How it was run in training binds nobody who loads it: Triton may not run here, and FP8 is opt-in."""
        backend = "reference" if "reference" in (kernels, self.config.kernels) else "auto"
        changes = {"kernels": backend, "precision": "fp8" if precision == "fp8" else "auto"}
        network = copy.copy(self)
        network.config = self.config.model_copy(update=changes)
        return network

    def frozen(self, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> nn.Module:
        """A module that shares no memory with `weights`."""
        module = self.skeleton()
        module.load_state_dict({name: one.to(device, dtype, copy=True) for name, one in weights.items()}, assign=True)
        return module

    def _ends(self, module: Any, matrices: list[nn.Parameter]) -> set[nn.Parameter]:
        return {weight for layer in (module.stem, module.labels, module.head) if layer for weight in layer.parameters()}


class TransformerNetwork(Network):
    """Its blocks may be compiled, which a trace on the meta device does not show."""

    def cost(self, device: torch.device | None = None) -> Cost:
        """Compiled, its traffic is the least that fusion could leave. What it saves stays eager's, which is more."""
        config, cost = self.config, super().cost(device)
        if (device and device.type == "cpu") or not compiles(config.compile, config.kernels, on_gpu=True):
            return cost
        bare = config.model.model_copy(update={"blocks": 0, "class_tokens": 0})
        ends = count_cost(config.model_copy(update={"model": bare})).non_matmul_bytes_per_image
        blocks = fused_bytes(config.model, config.sample_shape, 4 if config.precision == "fp32" else 2)
        return replace(cost, non_matmul_bytes_per_image=ends + blocks)

    def for_inference(self, precision: str, kernels: str = "auto") -> Network:
        """The machine that loads it may have no C++ compiler."""
        if precision == "fp8":
            raise FmengineError(
                "The precision fp8 is for the U-Net's convolutions, and this is a transformer. Choose bf16."
            )
        network = super().for_inference(precision, kernels)
        network.config = network.config.model_copy(update={"compile": self.config.compile and None})
        return network

    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        super().check(device, dtype)
        if device.type == "cpu" and self.config.compile and not shutil.which(os.environ.get("CXX", "g++")):
            raise FmengineError(
                "compile=true needs a C++ compiler on a CPU. Install g++, name one in CXX, or leave it out."
            )

    def _ends(self, module: Any, matrices: list[nn.Parameter]) -> set[nn.Parameter]:
        return super()._ends(module, matrices) | ({module.gains.weight} if module.gains else set())


class OwnNetwork(Network):
    """The user's module. It may have buffers and frozen weights, and cannot be expected to cast its inputs."""

    autocasts = True
    capturable = False

    def __init__(self, config: Config, module: nn.Module) -> None:
        super().__init__(config)
        self._module = module

    def initial(self) -> nn.Module:
        """DeepSpeed takes over the module that it gets, and crashes on channels-last parameters."""
        module = copy.deepcopy(self._module).float().train()
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)  # 1×1 strides too
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise FmengineError("The network has nothing to train. Call network.requires_grad_(True).")
        return module

    def skeleton(self) -> nn.Module:
        return self._module

    def cost(self, device: torch.device | None = None) -> Cost:
        """From one real float32 forward pass, which also checks how the module is called. Training counts as three."""
        device = device or torch.device("cpu")
        module = self.initial().to(device)
        x = torch.zeros(_PROBE_SAMPLES, *self.config.sample_shape, device=device)
        cond = condition_of(self.config).example(_PROBE_SAMPLES, device)

        def forward() -> None:
            output = module(x, x.new_full((_PROBE_SAMPLES,), 0.5), *([] if cond is None else [cond]))
            if not isinstance(output, Tensor) or output.shape != x.shape:
                found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
                raise FmengineError(f"network(x, t) must return a tensor shaped like x, {list(x.shape)}, not {found}.")

        with torch.enable_grad():
            counted = trace(forward, module.parameters())
        return Cost(
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            forward_flops_per_image=counted.flops // _PROBE_SAMPLES,
            train_flops_per_image=3 * counted.flops // _PROBE_SAMPLES,
            non_matmul_bytes_per_image=3 * counted.non_matmul_bytes // _PROBE_SAMPLES,
            saved_bytes_per_image=max(x.nbytes, counted.saved_bytes) // _PROBE_SAMPLES,
        )

    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        if self.config.precision == "fp8":
            raise FmengineError("The precision fp8 needs our U-Net. Choose bf16.")

    def frozen(self, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> nn.Module:
        module = copy.deepcopy(self._module).to(device)
        for name, tensor in stored_tensors(module).items():
            tensor.detach().copy_(weights[name])
        return module if dtype == torch.float32 else _Autocast(module, dtype)

    def _ends(self, module: Any, matrices: list[nn.Parameter]) -> set[nn.Parameter]:
        return {*matrices[:1], *matrices[-1:]}


class _Autocast(nn.Module):
    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network
        self.dtype = dtype

    def forward(self, x: Tensor, *rest: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.dtype, cache_enabled=False):  # its cache breaks CUDA graphs
            return self.network(x, *rest)


def network_of(config: Config, own: nn.Module | None = None) -> Network:
    if own is not None:
        return OwnNetwork(config, own)
    if config.model.kind == "own":
        raise FmengineError(
            "model.kind=own: this run is of a user's own network, and a run stores no code. Name it with "
            "--network MODULE:CALLABLE, or in Python with network=YourModule()."
        )
    return TransformerNetwork(config) if config.model.kind == "transformer" else Network(config)


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers themselves, a tied one under its first name only."""
    persistent = module.state_dict(keep_vars=True)
    return {name: one for name, one in (*module.named_parameters(), *module.named_buffers()) if name in persistent}
