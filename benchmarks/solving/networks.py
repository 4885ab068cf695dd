"""Our U-Net and torchcfm's as fields, with random weights, in the precision that our commands choose for a task."""

from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

import baselines
from baselines import Setting
from fmengine.config import Config
from fmengine.evaluation.runtime import choose_precision
from fmengine.flow.fields import DerivedField
from fmengine.models import build_network
from fmengine.models.cost import Step
from fmengine.store import StoredModel, build_field
from harness import DEVICE
from solving.libraries import TOLERANCES

Kind = Literal["ours", "eager", "compiled", "compiled whole"]


def setting_for(config: Config, task: Step, backend: str = "inductor") -> Setting:
    return Setting(config, task, choose_precision("auto", TOLERANCES[task], DEVICE), backend)


def build(kind: Kind, setting: Setting) -> nn.Module:
    torch.manual_seed(0)
    with DEVICE:
        network = build_network(setting.config) if kind == "ours" else setting.unet(tuned=kind != "eager")
    for weight in network.requires_grad_(False).parameters():
        if weight.ndim > 1 and not weight.any():
            weight.normal_(std=0.01)  # a GPU multiplies zeros on less power, and so faster
    if kind == "ours":
        stored = StoredModel(setting.config, network.state_dict(), 0, Path())
        return _Ours(build_field(stored, DEVICE, setting.precision)).eval()
    field = _Baseline(network, setting, torch.contiguous_format if kind == "eager" else torch.channels_last)
    if kind == "compiled":
        baselines.compile_blocks(*baselines.blocks_of(network).values(), backend=setting.backend)
    return _CompiledWhole(field) if kind == "compiled whole" else field


def _damped(velocity: Tensor, x: Tensor) -> Tensor:
    """Random weights make a rough field. Behind −x it costs the same, and dopri5 needs only a few steps on it."""
    return velocity.float() * 1e-5 - x


class _Ours(DerivedField):
    def forward(self, x: Tensor, t: Tensor, *cond: Tensor) -> Tensor:
        return _damped(self.field(x, t, *cond), x)


class _Baseline(nn.Module):
    def __init__(self, network: nn.Module, setting: Setting, layout: torch.memory_format) -> None:
        super().__init__()
        self.network, self.setting, self.layout = network, setting, layout

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        with self.setting.autocast():
            return _damped(self.network(t, x.contiguous(memory_format=self.layout)), x).contiguous()


class _CompiledWhole(nn.Module):
    """With CUDA graphs of torch.compile's own, whose output the next call overwrites."""

    def __init__(self, field: nn.Module) -> None:
        super().__init__()
        torch.compiler.reset()  # or torch.compile would stop at its limit of shapes, and run eagerly
        self.field = torch.compile(field, mode="reduce-overhead", dynamic=False)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self.field(x.contiguous(), t.contiguous()).clone()
