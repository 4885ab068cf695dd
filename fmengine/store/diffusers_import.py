"""diffusers' `UNet2DModel` and its scheduler as one of our models. Reading them needs no diffusers."""

import json
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.flow.paths import LARGEST_LOG_NOISE
from fmengine.models.layers import sinusoid
from fmengine.store.diffusers_export import INSIDE_BLOCKS, OUTSIDE_BLOCKS, OWN_FILE, OWN_KEYS, block_names
from fmengine.store.foreign import Foreign, read_checkpoint, refuse, unet_shape

WEIGHTS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
SETTINGS = ("model_index.json", "config.json", "unet/config.json", "*scheduler_config.json", OWN_FILE)

# What a key means when a file written by an older diffusers lacks it.
_DEFAULTS: dict[str, Any] = {
    "sample_size": None,
    "in_channels": 3,
    "out_channels": 3,
    "time_embedding_dim": None,
    "freq_shift": 0,
    "flip_sin_to_cos": True,
    "layers_per_block": 2,
    "downsample_padding": 1,
    "downsample_type": "conv",
    "upsample_type": "conv",
    "attention_head_dim": 8,
    "norm_num_groups": 32,
    "attn_norm_num_groups": None,
    "norm_eps": 1e-5,
    "resnet_time_scale_shift": "default",
    "add_attention": True,
    "num_class_embeds": None,
}
# The first value is the default.
_EXPRESSIBLE: dict[str, tuple[Any, ...]] = {
    "_class_name": ("UNet2DModel",),
    "act_fn": ("silu", "swish"),
    "center_input_sample": (False,),
    "class_embed_type": (None,),
    "downsample_padding": (1, 0),
    "mid_block_scale_factor": (1,),
    "mid_block_type": ("UNetMidBlock2D",),
    "resnet_time_scale_shift": ("default", "scale_shift"),
    "time_embedding_type": ("positional",),
}
# Known by name, since others change the schedule behind the same keys, as CogVideoX's do.
_ON_BETAS = re.compile(
    r"(Flax)?(DD[PI]M(Parallel|Inverse)?|PNDM|RePaint|SASolver|(DEIS|UniPC)Multistep"
    r"|DPMSolver(Multistep(Inverse)?|Singlestep|SDE)|((Euler|KDPM2)(Ancestral)?|Heun|LMS)Discrete)Scheduler"
)
_ON_STRAIGHT_PATH = ("FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler")
_PREDICTIONS = {"epsilon": "noise", "v_prediction": "v", "sample": "data"}
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def read_diffusers(folder: Path, given: dict[str, Any]) -> Foreign:
    """`folder` is a pipeline's, or its U-Net's. `given` has the user's settings."""
    # Early repositories keep the U-Net at the top, and some in both places.
    files = [home / name for name in WEIGHTS for home in (folder / "unet", folder)]
    if (file := next(filter(Path.is_file, files), None)) is None:
        raise FmengineError(
            f"{folder} has no {' or '.join(WEIGHTS)}. Give a diffusers U-Net saved in one file with no variant, or "
            "else a checkpoint's own file. fmengine's runs and exports need no import."
        )
    home = file.parent
    root = folder.absolute().parent if home == folder and folder.absolute().name == "unet" else folder
    unet = _DEFAULTS | _read_json(home / "config.json")
    for key, values in _EXPRESSIBLE.items():
        if unet.get(key, values[0]) not in values:
            refuse(f"its {key} is {unet[key]!r}, and only {' or '.join(map(repr, values))} can be expressed")
    left_out = _other_parts(_read_json(root / "model_index.json", needed=False))
    files = [root / "scheduler" / "scheduler_config.json", root / "scheduler_config.json"]
    if not any(map(Path.is_file, files)):
        raise FmengineError(
            f"{folder} has no scheduler_config.json, so what its network predicts is unknown. Save the scheduler that "
            "it was trained with beside it: scheduler.save_pretrained(folder)."
        )
    scheduler = _read_json(next(filter(Path.is_file, files)))
    own = {key: value for key, value in _read_json(root / OWN_FILE, needed=False).items() if key in OWN_KEYS}
    try:
        flow, notes = _flow(scheduler)
        settings = _network(unet, given) | flow
    except (KeyError, TypeError, IndexError, ZeroDivisionError) as error:
        raise FmengineError(f"The settings in {folder} are not as diffusers writes them ({error!r}).") from None
    notes += [f"The pipeline's {name} is left out." for name in left_out]

    channels, is_flow = unet["in_channels"], "flow.betas" not in flow
    if own.get("model.low_resolution_size"):
        channels //= 2
    if unet["out_channels"] == 2 * channels and str(scheduler.get("variance_type")).startswith("learned"):
        notes.append("Its learned variance is left out: a flow has no use for it.")
    elif unet["out_channels"] != channels:
        refuse(f"it reads {channels} channels and gives {unet['out_channels']}, and no file says what the others mean")
    settings |= {"data.channels": channels, "data.kind": "images" if channels in (1, 3) else "fields"}
    if not own:
        settings |= {"data.pixel_scale": 127.5, "train.label_dropout": 0.0}
        notes.append(
            "Not recorded, and taken from diffusers' pipelines: pixels run from −1 to 1."
            if channels in (1, 3)
            else f"With {channels} channels, its samples are float fields in the network's own units."
        )
        if unet["num_class_embeds"]:
            notes.append("No label is recorded as meaning none, so every one is a class and guidance needs a --guide.")

    backwards = is_flow and not scheduler.get("invert_sigmas")
    convert = partial(_convert, read_checkpoint(file), sines_first=not unet["flip_sin_to_cos"], backwards=backwards)
    return Foreign(settings | own, convert, notes)


def _read_json(file: Path, needed: bool = True) -> dict[str, Any]:
    if not file.is_file():
        if needed:
            raise FmengineError(f"{file} is missing. Save the U-Net with save_pretrained.")
        return {}
    try:
        values = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise FmengineError(f"{file} is damaged or cut short: it is not a JSON object.")
    return values


def _other_parts(index: dict[str, Any]) -> list[str]:
    """A pipeline lists each part as [library, class], and one that it does without as [null, null]."""
    parts = {name: str(part[-1]) for name, part in index.items() if isinstance(part, list) and any(part)}
    for name, kind in parts.items():
        if "vae" in name or re.search("Autoencoder|VQModel|VAE", kind):
            refuse(f"its pipeline decodes latents with its {name}, which an import would lose")
    return [name for name in parts if name not in ("unet", "scheduler")]


def _network(unet: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    widths, attends, resamplings = unet["block_out_channels"], [], set()
    for way, plain in (("down", "DownBlock2D"), ("up", "UpBlock2D")):
        types = unet[f"{way}_block_types"]
        known = {
            plain: "conv",
            f"Attn{plain}": unet[f"{way}sample_type"] or "conv",
            f"Resnet{way.title()}sampleBlock2D": "resnet",
        }
        if unknown := set(types) - known.keys():
            refuse(f"it has a {min(unknown)}, and only {', '.join(known)} can be expressed")
        attends.append([name.startswith("Attn") for name in types])
        resamplings |= {known[name] for name in types[:-1]}
    if attends[0] != attends[1][::-1]:
        refuse("it attends at other levels on the way up than on the way down")
    if len(resamplings) > 1:
        refuse("it resamples by convolutions in some places and by residual blocks in others")
    groups, modulates = unet["norm_num_groups"], unet["resnet_time_scale_shift"] == "scale_shift"
    if unet["attn_norm_num_groups"] not in (None, groups):
        refuse("its attn_norm_num_groups differs from its norm_num_groups")
    if not (size := given.get("data.image_size") or unet["sample_size"]):
        raise FmengineError("The U-Net does not record the size of its images. Give it with --size.")

    resampling = "conv" if unet["downsample_padding"] else "shifted-conv"
    middle = "unnormed" if modulates and not unet["attn_norm_num_groups"] else "normed"
    head = unet["attention_head_dim"]
    return unet_shape(widths, attends[0], (widths[0], unet["time_embedding_dim"] or 4 * widths[0]), size) | {
        "model.blocks": unet["layers_per_block"],
        "model.groups": groups,
        "model.norm_eps": unet["norm_eps"],
        "model.modulation": "scale-shift" if modulates else "add",
        "model.resampling": resampling if "conv" in resamplings else "residual",
        "model.middle_attention": middle if unet["add_attention"] else "none",
        "model.frequency_shift": unet["freq_shift"],
        "model.num_classes": unet["num_class_embeds"],
        **({"model.head_channels": head} if head else {"model.heads": 1}),
    }


def _flow(scheduler: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    name, steps = scheduler.get("_class_name", "scheduler"), scheduler.get("num_train_timesteps")
    prediction = scheduler.get("prediction_type", "epsilon" if scheduler.get("predict_epsilon", True) else "sample")
    if name not in _ON_STRAIGHT_PATH:
        if not _ON_BETAS.fullmatch(name):
            refuse(f"its {name} is not known to follow a DDPM's noise schedule or flow matching's straight path")
        if bool(scheduler.get("use_flow_sigmas")) != (prediction == "flow_prediction"):
            refuse(f"its prediction_type is {prediction}, and only flow_prediction goes with use_flow_sigmas")
    if name in _ON_STRAIGHT_PATH or prediction == "flow_prediction":
        settings = {"flow.method": "fm-ot", "flow.sigma_min": 0.0, "model.time_scale": steps or 1000}
        return settings, [f"Read a UNet2DModel that predicts the velocity of the straight path, with its {name}."]
    if prediction not in _PREDICTIONS or scheduler.get("timestep_type", "discrete") != "discrete":
        refuse(f"its network must be told the step and predict {' or '.join(_PREDICTIONS)}")
    betas = _betas(scheduler)
    notes = [f"Read a UNet2DModel that predicts {prediction} at {len(betas):,} steps, as their probability flow."]
    if skipped := int((np.cumprod(1 - betas) < math.exp(-LARGEST_LOG_NOISE)).sum()):
        notes.append(f"The flow leaves out the {skipped} noisiest steps, where under 0.7% of a sample is data.")
    if scheduler.get("clip_sample") or scheduler.get("thresholding"):
        notes.append("The scheduler clips its estimate of the data at each step. The flow, like DPM-Solver, does not.")
    settings = {"flow.method": "ddpm", "flow.betas": betas.tolist(), "flow.ddpm_prediction": _PREDICTIONS[prediction]}
    return settings | {"model.time_scale": 1.0}, notes


def _betas(scheduler: dict[str, Any]) -> np.ndarray:
    kind, steps = scheduler["beta_schedule"], scheduler["num_train_timesteps"]
    start, end = scheduler["beta_start"], scheduler["beta_end"]
    if scheduler.get("trained_betas") is not None:
        betas = np.array(scheduler["trained_betas"], dtype=float)
    elif kind == "linear":
        betas = np.linspace(start, end, steps)
    elif kind == "scaled_linear":
        betas = np.linspace(start**0.5, end**0.5, steps) ** 2
    elif kind == "sigmoid":
        betas = start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, steps)))
    elif kind == "squaredcos_cap_v2":
        signal = np.cos((np.linspace(0, 1, steps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - signal[1:] / signal[:-1], 0.999)
    else:
        refuse(f"its beta_schedule is {kind!r}; save the scheduler with its betas as trained_betas")
    if not scheduler.get("rescale_betas_zero_snr"):
        return betas
    alpha = np.cumprod(1 - betas) ** 0.5  # Lin et al., arXiv 2305.08891: stretched to end at zero
    alpha = alpha[0] * (alpha - alpha[-1]) / (alpha[0] - alpha[-1])
    return 1 - (alpha / np.append(1, alpha[:-1])) ** 2


def _convert(state: dict[str, Tensor], config: Config, sines_first: bool, backwards: bool) -> dict[str, Tensor]:
    """Names that we do not know pass through, to be refused with the others that do not fit."""
    model = config.model
    layers = {theirs: ours for ours, theirs in OUTSIDE_BLOCKS.items()}
    leaves = {theirs: ours for ours, theirs in INSIDE_BLOCKS.items()} | {"time_emb_proj": "modulation"}
    blocks = {name: index for index, name in enumerate(block_names(config))}
    # Our one matmul for q, k and v, and our one for all modulation, are theirs in order.
    parts: dict[str, dict[tuple[int, int], Tensor]] = {}
    for name, value in state.items():
        if not isinstance(value, Tensor):
            refuse(f"its weights' file holds {name!r}, which is no tensor")
        layer, _, kind = name.rpartition(".")
        block = next((each for each in blocks if layer.startswith(f"{each}.")), "")
        leaf = layer.removeprefix(f"{block}.")
        leaf = _OLD_NAMES.get(leaf, leaf)
        place = (blocks.get(block, 0), ["to_q", "to_k", "to_v", leaf].index(leaf))
        leaf = "qkv" if leaf in ("to_q", "to_k", "to_v") else leaves.get(leaf, leaf)
        ours = leaf if leaf == "modulation" else f"blocks.{blocks[block]}.{leaf}" if block else layers.get(layer, layer)
        if value.dim() == 4:
            value = value.flatten(1) if value.shape[2] == 1 else value.permute(0, 2, 3, 1)
        parts.setdefault(f"{ours}.{kind}", {})[place] = value.float()
    weights = {name: torch.cat([each[place] for place in sorted(each)]) for name, each in parts.items()}

    for name in weights.keys() & {"head.weight", "head.bias"}:
        weights[name] = weights[name][: config.data.channels] * (-1 if backwards else 1)
    if model.num_classes and len(weights.get("labels.weight", ())) == model.num_classes:
        weights["labels.weight"] = F.pad(weights["labels.weight"], (0, 0, 0, 1))  # the row for no label
    if (first := weights.get("time.0.weight")) is not None and first.shape[1] % 2 == 0:
        on_cos, on_sin = first.double().chunk(2, 1)[:: -1 if sines_first else 1]
        if backwards:  # cos(a − s) and sin(a − s) are linear in cos s and sin s
            end = torch.tensor([model.time_scale], dtype=torch.float64)
            cos, sin = sinusoid(end, first.shape[1], model.frequency_shift).chunk(2, 1)
            on_cos, on_sin = on_cos * cos + on_sin * sin, on_cos * sin - on_sin * cos
        weights["time.0.weight"] = torch.cat([on_cos, on_sin], 1).float()
    return weights
