"""The shapes to time: all that the presets use, read off their networks, and a few that none uses."""

from typing import Any, NamedTuple

import torch
from torch import nn

from fmengine.config import load_config
from fmengine.models import build_network
from fmengine.models.layers import Conv, Norm
from fmengine.models.unet import AttentionBlock

PRESETS = ("in128", "in256-transformer", "in64", "in32", "cifar10", "sr64_256")


class Shape(NamedTuple):
    op: str
    side: int  # of the square feature map
    channels: int
    detail: int  # groups of a norm, head size of attention, output channels of a convolution
    class_tokens: int = 0  # that a transformer attends to besides

    @property
    def tokens(self) -> int:
        return self.side**2 + self.class_tokens

    def __str__(self) -> str:
        detail = {"group_norm": "groups", "attention": "a head", "fp8_conv": "out"}[self.op]
        extra = f"+{self.class_tokens}" if self.class_tokens else ""
        return f"{self.side}x{self.side}{extra}x{self.channels}, {self.detail} {detail}"


TOY = [Shape("group_norm", 4, 32, 8), Shape("attention", 4, 32, 32), Shape("fp8_conv", 4, 32, 32)]
OFF_PRESET = [
    Shape("group_norm", 28, 320, 32),
    Shape("group_norm", 96, 160, 16),
    Shape("attention", 14, 640, 80),
    Shape("attention", 64, 512, 128),
    Shape("fp8_conv", 28, 320, 640),
]


def shapes_of(preset: str) -> set[Shape]:
    config = load_config(preset, ["kernels=triton"])
    if (model := config.model).kind == "transformer":
        side = config.data.sides[0] // model.patch_size
        return {Shape("attention", side, model.channels, model.head_channels, n) for n in (0, model.class_tokens)}
    shapes = set()

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if isinstance(module, Norm):
            shapes.add(Shape("group_norm", inputs[0].x.shape[2], len(module.weight), module.groups))
        elif isinstance(module, AttentionBlock):
            _, channels, side, _ = inputs[0].x.shape
            shapes.add(Shape("attention", side, channels, channels // module.heads))
        elif type(module) is Conv:
            shapes.add(Shape("fp8_conv", inputs[0].out.shape[2], module.weight.shape[3], len(module.weight)))

    with torch.device("meta"), torch.no_grad():
        network = build_network(config)
        for module in network.modules():
            module.register_forward_pre_hook(note)
        x = torch.empty(1, *config.sample_shape)
        network(x, torch.empty(1), x if config.model.low_resolution_size else None)
    return shapes


def all_shapes() -> dict[Shape, list[str]]:
    """Each shape and the presets that use it, in order of importance, for a run that is cut short."""
    users: dict[Shape, list[str]] = {}
    for preset in PRESETS:
        for shape in sorted(shapes_of(preset), key=lambda shape: (shape.op != "attention", -shape.side, shape)):
            users.setdefault(shape, []).append(preset)
    return users | {shape: [] for shape in OFF_PRESET}
