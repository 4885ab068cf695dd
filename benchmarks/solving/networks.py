"""Our U-Net and the peer's as fields, at the same precision and with random weights."""

import torch
from torch import Tensor, nn

import peers
from fmengine.config import Config
from fmengine.models import build_network
from harness import DEVICE

DTYPE = torch.float16 if DEVICE.type == "cuda" else torch.float32


class Damped(nn.Module):
    """Random weights make a rough field. Behind −x it costs the same, and dopri5 needs only a few steps on it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.network(x, t).float() * 1e-5 - x


class _Peer(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        # Cast once, rather than by autocast at every call. Its norms need their float32.
        for layer in network.modules():
            if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
                layer.to(DTYPE)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
            return self.network(t, x)


class _Compiled(nn.Module):
    """With CUDA graphs of torch.compile's own, whose output the next call overwrites."""

    def __init__(self, field: nn.Module) -> None:
        super().__init__()
        self.field = torch.compile(field, mode="reduce-overhead", dynamic=False)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self.field(x.contiguous(), t.contiguous()).clone()


def build(kind: str, config: Config) -> nn.Module:
    """`kind` is "ours", or "eager" or "compiled" for the peer."""
    torch.manual_seed(0)
    with DEVICE:
        if kind == "ours":
            network = build_network(config).to(DTYPE)
        else:
            network = _Peer(peers.stock_unet(config) if kind == "eager" else peers.tuned_unet(config))
    network.requires_grad_(False).eval()
    for weight in network.parameters():
        if weight.ndim > 1 and not weight.any():
            weight.normal_(std=0.01)  # a GPU multiplies zeros on less power, and so faster
    return _Compiled(Damped(network)) if kind == "compiled" else Damped(network)
