"""A trained U-Net as diffusers' `UNet2DModel` and flow-matching scheduler. Writing them needs no diffusers.

diffusers runs time the other way: its sigma is 1 − t, its network reads timesteps·sigma, and the output is
dx/dsigma. Both changes fold into the weights.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors.torch import save_file
from torch import Tensor

from fmengine.config import Config, ModelConfig
from fmengine.config.schema import IMPORT_OPTIONS
from fmengine.errors import FmengineError
from fmengine.models.build import meta_network
from fmengine.models.layers import sinusoid
from fmengine.store.models import StoredModel

DIFFUSERS_USAGE = '''
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UNet2DModel

unet = UNet2DModel.from_pretrained("path/to/this/folder", subfolder="unet")
scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained("path/to/this/folder", subfolder="scheduler")


@torch.no_grad()
def sample(n, steps=50, labels=None, low_resolution=None):
    """Images in [-1, 1]. Give labels or low-resolution images if the model has that condition."""
    side = unet.config.sample_size
    x = torch.randn(n, unet.config.out_channels, *([side, side] if isinstance(side, int) else side))
    extra = [] if low_resolution is None else [torch.nn.functional.interpolate(low_resolution, side, mode="bilinear")]
    scheduler.set_timesteps(sigmas=[1 - step / steps for step in range(steps)])  # equal steps, as in fmengine
    for t in scheduler.timesteps:
        x = scheduler.step(unet(torch.cat([x, *extra], 1), t, labels).sample, t, x).prev_sample
    return x
'''

_PIPELINE_USAGE = """from diffusers import DiffusionPipeline

pipeline = DiffusionPipeline.from_pretrained("path/to/this/folder")
images = pipeline(batch_size=4, num_inference_steps=50{labels}).images

# Or step by step:"""

OWN_FILE = "fmengine.json"
OWN_KEYS = (
    "data.classes",
    "data.pixel_scale",
    "flow.sigma_min",
    "model.low_resolution_size",
    "model.num_classes",
    "train.label_dropout",
)
"""What diffusers has no place for, and `fmengine import` reads back."""

# The scheduler's own grid ends at sigma = 1 / timesteps, and takes the rest of the way in one step.
_LEAST_TIMESTEPS, _USUAL_TIMESTEPS = 100, 1000
OUTSIDE_BLOCKS = {
    "time.0": "time_embedding.linear_1",
    "time.2": "time_embedding.linear_2",
    "labels": "class_embedding",
    "stem": "conv_in",
    "norm": "conv_norm_out",
    "head": "conv_out",
}
INSIDE_BLOCKS = {"shortcut": "conv_shortcut", "norm": "group_norm", "projection": "to_out.0"}


def write_diffusers(model: StoredModel, out: Path) -> None:
    """Write a pipeline into `out`, or raise FmengineError if diffusers cannot express the model."""
    config = model.config
    if config.model.kind != "unet":
        _refuse(f"its network is of kind {config.model.kind}, and UNet2DModel is a U-Net")
    if config.flow.method != "fm-ot":
        _refuse(f"it was trained by {config.flow.method}, and the flow-matching scheduler follows only fm-ot's path")
    if config.flow.prediction != "velocity":
        _refuse("its network predicts the data, and the flow-matching scheduler takes a velocity")
    if options := [key for key in IMPORT_OPTIONS if getattr(config.model, key) != getattr(ModelConfig(), key)]:
        raise FmengineError(f"A U-Net with model.{options[0]} set is not written for diffusers. Leave out --format.")
    if config.data.kind != "images" or config.data.condition:
        _refuse("it takes or gives data other than 8-bit images and classes, whose scaling diffusers would not keep")
    if any(side % 2 ** (len(config.model.multipliers) - 1) for side in config.data.sides):
        _refuse("its images are padded to halve often enough, which UNet2DModel does not do")
    model.check_fits(meta_network(config, torch.float32))
    weights = convert_weights(config, model.weights)
    pipeline = _pipeline(config)
    scheduler: dict[str, Any] = {"_class_name": "FlowMatchEulerDiscreteScheduler"}
    if pipeline == "ConsistencyModelPipeline":  # which calls methods that the Euler scheduler lacks
        scheduler = {"_class_name": "DPMSolverMultistepScheduler"}
        scheduler |= {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
    files: dict[str, dict[str, Any]] = {
        "unet/config.json": unet_settings(config),
        "scheduler/scheduler_config.json": scheduler | {"num_train_timesteps": _timesteps(config)},
        OWN_FILE: {key: config.value(key) for key in OWN_KEYS},
    }
    if pipeline:
        parts = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", scheduler["_class_name"]]}
        files["model_index.json"] = {"_class_name": pipeline, **parts}
    for file, settings in files.items():
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        (out / file).write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
    save_file(weights, out / "unet" / "diffusion_pytorch_model.safetensors", metadata={"format": "pt"})


def diffusers_usage(config: Config) -> str:
    labels = ", class_labels=0" * bool(config.model.num_classes)
    return _PIPELINE_USAGE.format(labels=labels) * bool(_pipeline(config)) + DIFFUSERS_USAGE


def _pipeline(config: Config) -> str | None:
    """One of diffusers' own whose loop suits, whatever it is named after. None takes a small image to enlarge."""
    if config.model.num_classes:
        return "ConsistencyModelPipeline" if isinstance(config.data.image_size, int) else None
    return None if config.model.low_resolution_size else "DDPMPipeline"


def _refuse(reason: str) -> NoReturn:
    raise FmengineError(f"diffusers cannot express this model: {reason}. Export it without --format diffusers.")


def unet_settings(config: Config) -> dict[str, Any]:
    model, channels, attends = config.model, config.data.channels, _attends(config)
    return {
        "_class_name": "UNet2DModel",
        "sample_size": config.data.image_size,
        "in_channels": 2 * channels if model.low_resolution_size else channels,
        "out_channels": channels,
        "block_out_channels": [model.channels * factor for factor in model.multipliers],
        "layers_per_block": model.blocks,
        "down_block_types": ["AttnDownBlock2D" if each else "ResnetDownsampleBlock2D" for each in attends],
        "up_block_types": ["AttnUpBlock2D" if each else "ResnetUpsampleBlock2D" for each in reversed(attends)],
        "downsample_type": "resnet",
        "upsample_type": "resnet",
        "resnet_time_scale_shift": "scale_shift",
        "time_embedding_dim": 4 * model.channels,
        "attention_head_dim": model.head_channels,
        "norm_num_groups": model.groups,
        "attn_norm_num_groups": model.groups,
        "num_class_embeds": model.num_classes and model.num_classes + 1,
    }


def convert_weights(config: Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Our state dict as `UNet2DModel`'s."""
    blocks = list(block_names(config))
    # The one modulation matmul holds, in order, a scale and a shift for each residual block's outputs.
    rows = {
        block: 2 * len(weights[f"blocks.{index}.conv2.bias"])
        for index, block in enumerate(blocks)
        if "attentions" not in block
    }
    converted: dict[str, Tensor] = {}
    for name, value in weights.items():
        layer, kind = name.rsplit(".", 1)
        if value.dim() == 4:
            value = value.permute(0, 3, 1, 2)
        if layer == "modulation":
            parts = zip(rows, value.split(list(rows.values())), strict=True)
            converted |= {f"{block}.time_emb_proj.{kind}": part for block, part in parts}
        elif layer in OUTSIDE_BLOCKS:
            converted[f"{OUTSIDE_BLOCKS[layer]}.{kind}"] = -value if layer == "head" else value
        else:
            _, index, leaf = layer.split(".")
            if leaf == "shortcut" and kind == "weight":
                value = value[:, :, None, None]
            leaves = ["to_q", "to_k", "to_v"] if leaf == "qkv" else [INSIDE_BLOCKS.get(leaf, leaf)]
            parts = zip(leaves, value.chunk(len(leaves)), strict=True)
            converted |= {f"{blocks[int(index)]}.{each}.{kind}": part for each, part in parts}
    first = weights["time.0.weight"]
    converted["time_embedding.linear_1.weight"] = (first.double() @ _sinusoid_map(config).to(first.device)).to(first)
    return {name: value.clone(memory_format=torch.contiguous_format) for name, value in converted.items()}


def _timesteps(config: Config) -> int:
    scale = config.model.time_scale
    return int(scale) if scale % 1 == 0 and scale >= _LEAST_TIMESTEPS else _USUAL_TIMESTEPS


def _sinusoid_map(config: Config) -> Tensor:
    """The matrix that takes diffusers' sinusoid of timesteps·sigma to ours of time_scale·(1 − sigma).

    It is exact where diffusers has our frequencies, since cos(a − s) and sin(a − s) are linear in cos s and sin s.
    Slow waves that it lacks are sums of its own slow ones, to within rounding.
    """
    model, timesteps = config.model, _timesteps(config)
    sigma = torch.linspace(0, 1, 4096, dtype=torch.float64, device="cpu") ** 1.5  # uneven, so that no waves alias
    theirs = sinusoid(timesteps * sigma, model.channels * model.multipliers[0])
    ours = sinusoid(model.time_scale * (1 - sigma), model.channels)
    # Small singular values are dropped: they would buy accuracy with weights so large that float32 loses it again.
    matrix = torch.linalg.lstsq(theirs, ours, rcond=1e-7, driver="gelsd").solution
    if (theirs.float() @ matrix.float() - ours).abs().max() > 1e-4:
        _refuse(f"its sinusoid at model.time_scale={model.time_scale:g} has waves that UNet2DModel's lacks")
    return matrix.T


def _attends(config: Config) -> list[bool]:
    return [side in config.model.attention_sizes for side in config.model.level_sides(config.data.sides)]


def block_names(config: Config) -> Iterator[str]:
    """diffusers' names for our blocks, in our order."""

    def side(way: str, attends: list[bool], blocks: int) -> Iterator[str]:
        for level, attend in enumerate(attends):
            for index in range(blocks):
                yield f"{way}_blocks.{level}.resnets.{index}"
                if attend:
                    yield f"{way}_blocks.{level}.attentions.{index}"
            if level < len(attends) - 1:
                yield f"{way}_blocks.{level}.{way}samplers.0"

    yield from side("down", _attends(config), config.model.blocks)
    attention = ["mid_block.attentions.0"] * (config.model.middle_attention != "none")
    yield from ("mid_block.resnets.0", *attention, "mid_block.resnets.1")
    yield from side("up", _attends(config)[::-1], config.model.blocks + 1)
