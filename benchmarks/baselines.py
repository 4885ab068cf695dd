"""Built to one of our configs: torchcfm's U-Net, which is ADM's, as it ships and at its fastest; and diffusers' DiT."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmengine.config import Config
from fmengine.models import DTYPES
from fmengine.models.cost import Step
from fmengine.precision import full_float32
from harness import DEVICE


@dataclass(frozen=True)
class Setting:
    """All that decides what a baseline compiles to, so that what is compiled ahead is what the timed run asks for."""

    config: Config
    step: Step
    precision: str
    backend: str = "inductor"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def unet(self, tuned: bool) -> nn.Module:
        network = (tuned_unet if tuned else stock_unet)(self.config)
        if self.step == "train":
            return network
        # Cast once, rather than by autocast at every call. Its norms need their float32.
        for layer in network.modules():
            if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
                layer.to(self.dtype)
        return network.requires_grad_(False).eval()

    def autocast(self) -> AbstractContextManager[Any]:
        """To hold during a forward pass."""
        return nullcontext() if self.precision == "fp32" else torch.autocast(DEVICE.type, self.dtype)

    def arithmetic(self) -> AbstractContextManager[Any]:
        """To hold during both passes: fp32 means no TF32, as it does for us."""
        return full_float32() if self.precision == "fp32" else nullcontext()


def stock_unet(config: Config) -> nn.Module:
    """Float32 on the default device, called as `network(t, x)`. Run it under autocast on a GPU."""
    from torchcfm.models.unet.unet import UNetModel

    model = config.model
    channels, side, _ = config.sample_shape
    return UNetModel(
        image_size=side,
        in_channels=channels,
        model_channels=model.channels,
        out_channels=channels,
        num_res_blocks=model.blocks,
        attention_resolutions=tuple(side // size for size in model.attention_sizes),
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


def blocks_of(network: Any) -> dict[str, nn.Module]:
    """The residual blocks, the attention blocks and the last norm with its convolution, by name."""
    from torchcfm.models.unet.unet import ResBlock

    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, ResBlock | _FastAttention) or module is network.out
    }


def compile_blocks(*blocks: nn.Module, backend: Any = "inductor") -> None:
    """In place. Blocks of one shape share their code, and other processes can compile it ahead, a block each."""
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 256  # each shape of block counts as a recompilation
    compiled = torch.compile(_forward, dynamic=False, fullgraph=True, backend=backend)
    for block in blocks:
        block.forward = partial(compiled, block)


def _forward(block: nn.Module, *inputs: Tensor) -> Tensor:
    return type(block).forward(block, *inputs)


class Dit(nn.Module):
    """diffusers' DiT with a transformer config's depth, width, heads and patches, called as `network(t, x)`.

    It has no class tokens, so it does fewer FLOPs than ours.
    """

    def __init__(self, config: Config) -> None:
        from diffusers import DiTTransformer2DModel

        super().__init__()
        model, (channels, side, _) = config.model, config.sample_shape
        self.network: Any = DiTTransformer2DModel(
            num_attention_heads=model.channels // model.head_channels,
            attention_head_dim=model.head_channels,
            in_channels=channels,
            num_layers=model.blocks,
            sample_size=side,
            patch_size=model.patch_size,
            num_embeds_ada_norm=model.num_classes or 1,
        )

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.network.transformer_blocks)

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return self.network(x, 1000 * t, torch.zeros_like(t, dtype=torch.int64)).sample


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
