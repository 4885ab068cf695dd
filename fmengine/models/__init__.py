"""The networks, each called as `network(x, t, cond=None)`."""

from fmengine.models.build import build_network
from fmengine.models.mlp import MLP
from fmengine.models.unet import UNet

__all__ = ["MLP", "UNet", "build_network"]
