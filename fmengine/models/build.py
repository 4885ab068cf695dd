"""From a config to its network."""

from torch import nn

from fmengine.config import Config
from fmengine.models.layers import Kernels
from fmengine.models.mlp import MLP
from fmengine.models.unet import UNet


def build_network(config: Config) -> nn.Module:
    """A float32 network on the default device, with initial weights drawn from torch's generator."""
    if config.model.kind == "mlp":
        return MLP(config.sample_shape[0], config.model.channels, config.model.blocks)
    kernels = Kernels(backend=config.kernels, fp8=config.precision == "fp8")
    return UNet(config.model, config.data.channels, config.data.image_size, kernels)
