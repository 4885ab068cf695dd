"""torchcfm's U-Net, which is ADM's, built to one of our configs: as it ships, and at its fastest."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmengine.config import Config


def stock_unet(config: Config) -> nn.Module:
    """Float32 on the default device, called as `network(t, x)`. Run it under autocast on a GPU."""
    from torchcfm.models.unet.unet import UNetModel

    model, data = config.model, config.data
    return UNetModel(
        image_size=data.image_size,
        in_channels=data.channels,
        model_channels=model.channels,
        out_channels=data.channels,
        num_res_blocks=model.blocks,
        attention_resolutions=tuple(data.image_size // size for size in model.attention_sizes),
        channel_mult=model.multipliers,
        num_head_channels=model.head_channels,
        use_scale_shift_norm=True,
        resblock_updown=True,
        use_new_attention_order=True,
    )


def tuned_unet(config: Config) -> nn.Module:
    """The same function in channels-last memory, with SDPA. The caller compiles it."""
    from torchcfm.models.unet.unet import AttentionBlock

    network = stock_unet(config)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, AttentionBlock):
                setattr(parent, name, _FastAttention(child))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class _FastAttention(nn.Module):
    """torchcfm's attention block on its own weights, read as tokens in place so that no layout is copied."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        block: Any = self.block
        batch, channels, height, width = x.shape
        tokens = block.norm(x).permute(0, 2, 3, 1).reshape(batch, height * width, channels)
        qkv = F.linear(tokens, block.qkv.weight[..., 0], block.qkv.bias)
        q, k, v = qkv.view(batch, height * width, 3, block.num_heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, height, width, channels)
        return x + F.linear(mixed, block.proj_out.weight[..., 0], block.proj_out.bias).permute(0, 3, 1, 2)
