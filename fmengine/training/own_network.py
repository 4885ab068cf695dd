"""What a user's module needs that ours do not: it may have buffers, frozen weights and dropout, and has no count."""

import copy
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fmengine import rng
from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.ranks import Ranks
from fmengine.store import stored_tensors
from fmengine.training.sizing import Workload

_PROBE_SAMPLES = 2  # the fewest that a batch norm accepts


def trainable_copy(network: nn.Module) -> nn.Module:
    """DeepSpeed takes over the module that it gets, and crashes on channels-last parameters."""
    network = copy.deepcopy(network).float().train()
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)  # 1×1 strides too
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise FmengineError("The network has nothing to train. Call network.requires_grad_(True).")
    return network


def measure_workload(config: Config, network: nn.Module, device: torch.device) -> Workload:
    """From one float32 forward pass, which also checks how the network is called."""
    network = trainable_copy(network).to(device)
    x = torch.zeros(_PROBE_SAMPLES, *config.sample_shape, device=device)
    inputs = [x, x.new_full((_PROBE_SAMPLES,), 0.5)]
    if side := config.model.low_resolution_size:
        inputs.append(x[..., :side, :side])
    elif config.model.num_classes:
        inputs.append(x.new_zeros(_PROBE_SAMPLES, dtype=torch.int64))
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), FlopCounterMode(display=False) as flops:
        output = network(*inputs)
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise FmengineError(f"network(x, t) must return a tensor shaped like x, {list(x.shape)}, not {found}.")
    for parameter in network.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return Workload(
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        train_flops_per_image=3 * flops.get_total_flops() / _PROBE_SAMPLES,
        saved_bytes_per_image=max(x.nbytes, sum(saved.values())) / _PROBE_SAMPLES,
    )


class OwnNetworkState:
    """The state that the optimiser does not hold."""

    def __init__(self, network: nn.Module, ranks: Ranks) -> None:
        self._network = network
        self._rank = torch.tensor([ranks.rank])
        # Ranks may have drawn different random features, and DeepSpeed broadcasts no buffer.
        _take_rank_0s([*network.to(ranks.device).parameters(), *network.buffers()])
        stored = stored_tensors(network)
        # Copied now, since stage 3 will cut them up.
        self._frozen = {name: _on_host(p) for name, p in network.named_parameters() if not p.requires_grad}
        self._buffer_names = [name for name, _ in network.named_buffers() if name in stored]
        self._before: dict[str, Tensor] = {}

    def begin_step(self, seed: int, step: int) -> None:
        """Dropout draws from torch's generator, so a resume is exact only if that follows from the step."""
        torch.manual_seed(int(rng.keys(seed, "own network", step, self._rank)))
        self._before = {name: self._network.get_buffer(name).clone() for name in self._buffer_names}

    def undo_step(self) -> None:
        """A skipped step's NaN must not stay in a batch norm's statistics."""
        for name, before in self._before.items():
            self._network.get_buffer(name).copy_(before)

    def untrained(self) -> dict[str, Tensor]:
        """Rank 0's, on every rank."""
        _take_rank_0s(self._network.buffers())
        return self._frozen | {name: _on_host(self._network.get_buffer(name)) for name in self._buffer_names}


def _take_rank_0s(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        dist.broadcast(tensor.detach(), src=0)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
