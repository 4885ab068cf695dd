"""The checkpoints of torchcfm's and of Meta's flow_matching examples. Both train ADM's U-Net, under ADM's names.

A state dict shows a network's shape, but not how its attention is split into heads or the size of its images. Those
are known for the examples' own architectures, at any width, and are asked for otherwise.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.models.torchcfm_weights import from_torchcfm
from fmengine.store.foreign import Foreign, read_checkpoint, refuse, unet_shape


class _Shape(NamedTuple):
    multipliers: tuple[float, ...]
    attends: tuple[bool, ...]
    blocks: int
    modulation: str
    resampling: str


class _Example(NamedTuple):
    name: str
    size: int | None
    heads: dict[str, int]
    attention_order: str


_EXAMPLES = {
    _Shape((1, 2, 2, 2), (False, True, False, False), 2, "add", "conv"): _Example(
        "torchcfm's CIFAR-10 example", 32, {"model.head_channels": 64}, "legacy"
    ),
    _Shape((2, 2, 2), (False, True, False), 4, "scale-shift", "pool"): _Example(
        "flow_matching's CIFAR-10 example", 32, {"model.heads": 1}, "new"
    ),
    _Shape((1, 2, 3, 4), (False, True, True, True), 3, "scale-shift", "residual"): _Example(
        "flow_matching's ImageNet example", None, {"model.head_channels": 64}, "new"
    ),
}
_UNKNOWN = _Example("", None, {}, "")
_SINE_PATH = {"flow.method": "fm-custom", "flow.mu": "sin(pi * t / 2)", "flow.sigma": "cos(pi * t / 2)"}


def read_adm(file: Path, given: dict[str, Any], attention_order: str | None) -> Foreign:
    """`given` has the user's settings."""
    checkpoint = read_checkpoint(file)
    state, which = _state_dict(checkpoint, file)
    try:
        shape, widths, time_widths = _shape(state)
    except (KeyError, IndexError, ValueError) as error:
        refuse(f"{file} is not a whole U-Net of ADM's kind ({error!r})")
    example, channels = _EXAMPLES.get(shape, _UNKNOWN), state["input_blocks.0.0.weight"].shape[1]
    if state["out.2.weight"].shape[0] != channels:
        refuse(f"it reads {channels} channels and gives {len(state['out.2.weight'])}, so it is no plain velocity field")

    heads = {key: given[key] for key in ("model.heads", "model.head_channels") if key in given} or example.heads
    size = given.get("data.image_size") or example.size
    order = attention_order or example.attention_order or ("new" if heads.get("model.heads") == 1 else None)
    questions = {
        "--size N": size,
        "--set model.head_channels=N (its num_head_channels) or else --set model.heads=N (its num_heads)": heads,
        "--attention-order new (if it has use_new_attention_order) or legacy": order,
    }
    if not size or not all(questions.values()):
        missing = "; ".join(question for question, answer in questions.items() if not answer)
        raise FmengineError(f"{file} does not record all that its network needs. Give, as in training: {missing}.")

    settings = unet_shape(widths, shape.attends, time_widths, size) | heads
    settings |= {f"model.{name}": getattr(shape, name) for name in ("blocks", "modulation", "resampling")}
    settings |= {"data.channels": channels, "data.kind": "images" if channels in (1, 3) else "fields"}
    settings |= {"data.pixel_scale": 127.5, "model.time_scale": 1.0, "flow.sigma_min": 0.0}
    is_sine = file.name.startswith("si_")  # as torchcfm's example names the checkpoints of --model si
    settings |= _SINE_PATH if is_sine and "flow.method" not in given else {}

    taken = {
        "data.image_size": f"images of {size} px",
        "heads": "one head" if example.heads.get("model.heads") else "64 channels a head",
        "order": f"the {order} order of q, k and v",
        "model.time_scale": "t as it is, from noise at 0 to data at 1",
        "flow.method": "by the file's name, a sine and cosine path" if is_sine else "the straight path",
        "data.pixel_scale": "pixels from −1 to 1" if channels in (1, 3) else "float fields in the network's units",
        "model.groups": "32 groups a norm",
    }
    told = {*given, *["heads"] * (heads is not example.heads), *["order"] * bool(attention_order)}
    notes = [
        f"Read {which} of {f'the U-Net of {example.name}' if example.name else 'an ADM U-Net'}.",
        f"Not recorded, and taken to be: {'; '.join(text for key, text in taken.items() if key not in told)}.",
    ]
    if "label_emb.weight" in state:
        rows, arguments = len(state["label_emb.weight"]), checkpoint.get("args")
        has_none = hasattr(arguments, "class_drop_prob") or example.name.startswith("flow_matching")
        dropout = getattr(arguments, "class_drop_prob", 0.2) if has_none else 0.0
        settings |= {"model.num_classes": rows - has_none, "train.label_dropout": min(dropout, 0.999)}
        notes.append(
            f"It has {rows - 1:,} classes, and its last label means none, as in flow_matching."
            if has_none
            else f"Its {rows:,} labels are all taken as classes, as in torchcfm. If the last means none, give "
            f"--set model.num_classes={rows - 1} --set train.label_dropout=0.1."
        )

    def convert(config: Config) -> dict[str, Tensor]:
        return from_torchcfm({name: value.float() for name, value in state.items()}, config.model, order == "new")

    return Foreign(settings, convert, notes)


def _state_dict(checkpoint: dict[str, Any], file: Path) -> tuple[dict[str, Tensor], str]:
    """The weights that the example itself would sample with, and what to call them."""
    parts = {name: _tensors(part) for name, part in checkpoint.items() if isinstance(part, dict)}
    averages = [name for name in parts if re.search(r"(?<![a-z])ema(?![a-z])", name.lower())]
    readable = [name for name in averages if "input_blocks.0.0.weight" in parts[name]]
    part = next((name for name in (*readable, "model", "net_model", "state_dict", *averages) if name in parts), None)
    state = parts[part] if part else _tensors(checkpoint)
    if any("pixel_embedding" in name for name in state):
        refuse("it is a discrete flow, which moves between tokens and has no velocity")
    averaged = "shadow_params.0" in state
    if averaged:  # flow_matching's average is a list, in the order of the network's own parameters
        live = {name.removeprefix("model."): value for name, value in state.items() if name.startswith("model.")}
        state = {
            name: state.get(f"shadow_params.{index}", value[:0]) for index, (name, value) in enumerate(live.items())
        }
        if any(state[name].shape != value.shape for name, value in live.items()):
            refuse("its moving average is not in the order of its weights; import the checkpoint as it was saved")
    if "conv_in.weight" in state:
        raise FmengineError(f"{file} holds diffusers' weights. Give the folder that has its config and scheduler.")
    if "input_blocks.0.0.weight" not in state:
        refuse(f"{file} holds no U-Net of torchcfm's or flow_matching's (to run another, see fmengine.solve)")
    if averaged or part in averages:
        return state, "the EMA weights"
    return state, f"the live weights (not {averages[0]!r}, which is no state dict)" if averages else "the weights"


def _tensors(held: dict[Any, Any]) -> dict[str, Tensor]:
    """Without the prefixes of DataParallel and torch.compile."""
    unwrapped = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): value for name, value in held.items()}
    return {name: value for name, value in unwrapped.items() if isinstance(value, Tensor)}


def _shape(state: dict[str, Tensor]) -> tuple[_Shape, list[int], tuple[int, int]]:
    """With each level's width, and those of the time's sinusoid and embedding."""

    def count(stage: str) -> int:
        return 1 + max(int(found[1]) for name in state if (found := re.match(rf"{stage}\.(\d+)\.", name)))

    if state["input_blocks.0.0.weight"].dim() != 4 or state["out.2.weight"].dim() != 4:
        raise ValueError("its convolutions are not 2-D")
    # Each level but the first begins with a resampler. ADM numbers it even if it has no weights, and on the way up
    # it follows a level's last block and any attention.
    stages = count("output_blocks")
    plain = [index for index in range(1, stages) if f"input_blocks.{index}.0.in_layers.0.weight" not in state]
    residual = [name for name in state if re.fullmatch(r"output_blocks\.\d+\.[12]\.in_layers\.0\.weight", name)]
    levels = 1 + len(plain) + len(residual)
    resampling = "residual" if not plain else "conv" if f"input_blocks.{plain[0]}.0.op.weight" in state else "pool"
    firsts = range(1, stages, stages // levels)
    widths = [len(state[f"input_blocks.{index}.0.out_layers.3.weight"]) for index in firsts]
    attends = tuple(f"input_blocks.{index}.1.qkv.weight" in state for index in firsts)
    modulation = "add" if len(state["input_blocks.1.0.emb_layers.1.weight"]) == widths[0] else "scale-shift"
    features, waves = state["time_embed.0.weight"].shape
    shape = _Shape(tuple(width / waves for width in widths), attends, stages // levels - 1, modulation, resampling)
    return shape, widths, (waves, features)
