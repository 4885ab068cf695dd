"""From a config to its network."""

import torch
from torch import Tensor, nn

from fmengine.config import Config
from fmengine.flow import condition_of
from fmengine.models.layers import Kernels
from fmengine.models.mlp import MLP
from fmengine.models.transformer import Transformer
from fmengine.models.unet import UNet


def build_network(config: Config) -> nn.Module:
    """A float32 network on the default device, with initial weights drawn from torch's generator."""
    if config.model.kind == "mlp":
        return MLP(config.model, config.sample_shape[0], condition_of(config))
    if config.model.kind == "transformer":
        return Transformer(config.model, config.sample_shape, condition_of(config), config.kernels, config.compile)
    kernels = Kernels(backend=config.kernels, fp8=config.precision == "fp8")
    return UNet(config.model, config.sample_shape, condition_of(config), kernels)


def meta_network(config: Config, dtype: torch.dtype) -> nn.Module:
    """The network as a GPU would run it, with shapes and no values."""
    on_gpu = config.model_copy(update={"kernels": "triton"}) if config.kernels == "auto" else config
    with torch.device("meta"):
        return build_network(on_gpu).to(dtype)


def meta_inputs(config: Config, batch: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """x, t and cond for `meta_network`."""
    x = torch.empty(batch, *config.sample_shape, device="meta")
    return x, x.new_empty(batch), condition_of(config).example(batch, "meta")
