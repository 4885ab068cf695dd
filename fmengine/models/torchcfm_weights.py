"""Weights from torchcfm's `UNetModel`, which is ADM's network."""

import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from fmengine.config import ModelConfig
from fmengine.errors import FmengineError
from fmengine.models.unet import UNet

_OUTSIDE_BLOCKS = {
    "time_embed.0": "time.0",
    "time_embed.2": "time.2",
    "label_emb": "labels",
    "input_blocks.0.0": "stem",
    "out.0": "norm",
    "out.2": "head",
}
_INSIDE_BLOCKS = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "modulation",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "shortcut",
    "norm": "norm",
    "qkv": "qkv",
    "proj_out": "projection",
    "op": "conv",
    "conv": "conv",
}
_STAGES = ("input_blocks", "middle_block", "output_blocks")
_BLOCK_LAYER = re.compile(rf"({'|'.join(_STAGES)})\.([\d.]+)\.({'|'.join(_INSIDE_BLOCKS)})")


def load_torchcfm(network: UNet, state: Mapping[str, Tensor], new_attention_order: bool = False) -> None:
    """Load the state dict of a `UNetModel` of the same architecture.

    A state dict does not record `use_new_attention_order`, the head size or the scale of t, which is 1 in torchcfm
    (`model.time_scale`): they must be given as they were in training.
    """
    weights = from_torchcfm(state, network.model, new_attention_order)
    ours = {name: list(value.shape) for name, value in network.state_dict().items()}
    theirs = {name: list(value.shape) for name, value in weights.items()}
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            raise FmengineError(
                f"The state dict does not fit: {name} is {theirs.get(name, 'absent')} there and"
                f" {ours.get(name, 'absent')} here. The model's sizes must match, and so must"
                " use_scale_shift_norm and resblock_updown. `fmengine import` reads them from the file."
            )
    network.load_state_dict(weights)


def from_torchcfm(
    state: Mapping[str, Tensor], model: ModelConfig, new_attention_order: bool = False
) -> dict[str, Tensor]:
    """The same tensors under our names and in our layouts. Names that we do not know pass through."""
    weights: dict[str, Tensor] = {}
    for name, value in _renamed(state, model).items():
        heads = model.heads_at(len(value) // 3) if ".qkv." in name and not new_attention_order else 0
        if heads and len(value) % (3 * heads) == 0:
            value = value.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        if value.dim() > 2:
            value = value.flatten(1) if value.shape[2] == 1 else value.permute(0, 2, 3, 1)
        if name == "labels.weight" and len(value) == model.num_classes:
            value = F.pad(value, (0, 0, 0, 1))  # the row for no label
        if ".modulation." in name:
            name = name.split(".", 2)[2]
            value = torch.cat([weights[name], value]) if name in weights else value
        weights[name] = value.contiguous()
    return weights


def _renamed(state: Mapping[str, Tensor], model: ModelConfig) -> dict[str, Tensor]:
    """With our names, and the blocks in the order in which they run, whatever order the file kept."""
    renamed = {}
    blocks: dict[tuple[int, ...], dict[str, Tensor]] = {}
    if model.resampling == "pool":  # blocks with no weights, which still take a number
        for first in range(model.blocks + 1, len(model.multipliers) * (model.blocks + 1), model.blocks + 1):
            blocks |= {(0, first, 0): {}, (2, first - 1, 2): {}}
    for name, value in state.items():
        layer, _, kind = name.rpartition(".")
        if match := _BLOCK_LAYER.fullmatch(layer):
            position = (_STAGES.index(match[1]), *map(int, match[2].split(".")))
            blocks.setdefault(position, {})[f"{_INSIDE_BLOCKS[match[3]]}.{kind}"] = value
        else:
            renamed[f"{_OUTSIDE_BLOCKS.get(layer, layer)}.{kind}"] = value
    for index, position in enumerate(sorted(blocks)):
        renamed |= {f"blocks.{index}.{name}": value for name, value in blocks[position].items()}
    return renamed
