"""The typed description of a run. Every value is checked when it is built, before any work."""

import difflib
import json
import os
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

FORMAT_VERSION = 2
DATA_PATHS = ("path", "held_out_path", "condition_path", "held_out_condition_path")
IMPORT_OPTIONS = ("modulation", "resampling", "middle_attention", "heads", "norm_eps", "time_widths", "frequency_shift")
"""The keys of `model` that make our U-Net another library's."""
# Limits far above real use: past them a value is a slip, and would end in a failed allocation.
MOST_SIDE = 16_384
MOST_NFE = 100_000
MOST_SAMPLES = 100_000_000
MOST_BATCH = 1_000_000

Fraction = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=1, le=MOST_SIDE)]
Width = Annotated[int, Field(ge=1, le=65_536)]
Steps = Annotated[int, Field(ge=1, le=10**10)]
BatchSize = Annotated[int, Field(ge=1, le=MOST_BATCH)]
SampleCount = Annotated[int, Field(ge=0, le=MOST_SAMPLES)]
Method = Literal["fm-ot", "fm-diffusion", "score-matching", "scoreflow", "ddpm", "fm-ve", "fm-custom"]


def _as_path(value: Any) -> str | None:
    """Not pydantic's str, which refuses a file name that is not UTF-8."""
    if not isinstance(value, str | os.PathLike | None):
        raise PydanticCustomError("path", "this key takes a path")
    return None if value is None else os.path.expanduser(value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise PydanticCustomError("boolean", "this key is not a switch")
        return value


class Units(Section):
    """How float or deep data was stored, and what brings each channel or column to zero mean and unit spread."""

    dtype: Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))$")]
    axes: Literal["HWC", "CHW", "HW", "D"]
    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]


class Encoder(Section):
    """The VAE that made a set of latents."""

    name: str
    """Its Hugging Face id or folder. In an export, the folder `vae` is the export's own."""
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None = None
    """The commit, if it came from the Hub."""
    checksum: str
    """Of its weights and settings."""
    factor: Side
    """A picture's side over its latent's."""
    picture_channels: Literal[1, 3]

    _paths = field_validator("name", mode="plain")(lambda value: _as_path(value or 0))

    def picture_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """For a latent of these sides."""
        return self.picture_channels, height * self.factor, width * self.factor


class ConditionData(Section):
    shape: tuple[Width] | tuple[Width, Side, Side]
    units: Units | None = None
    """None for 8-bit pixels."""


class DataConfig(Section):
    kind: Literal["images", "fields", "latents", "table", "checkerboard"] = "images"
    """8-bit images, deeper ones, a VAE's latents, [N, D] rows, or the paper's 2-D example. By default, the data's."""
    path: str | None = None
    """The training data."""
    held_out_path: str | None = None
    """Data never trained on, for the held-out loss."""
    condition_path: str | None = None
    """A vector or an image for each sample of `path`, matched by file name or by row."""
    held_out_condition_path: str | None = None
    """The same for `held_out_path`."""
    image_size: Side | tuple[Side, Side] = 32
    """N or HxW in pixels, after the centre crop and resize."""
    channels: Width = 3
    """3 for RGB, 1 for greyscale; a field's channels, or a table's columns."""
    axes: Literal["HWC", "CHW", "HW"] | None = None
    """The order of a sample's axes in an array, where its shape leaves that unclear."""
    colour_profiles: Literal["convert", "ignore"] = "convert"
    """Convert images with a colour profile to sRGB, or take their numbers as they are."""
    pixel_scale: Annotated[float, Field(ge=1, le=256)] = 128.0
    """8-bit pixels are centred and divided by this. Other libraries' models have 127.5."""
    flip: bool = True
    """Mirror half of the training images. Fields are mirrored only if this is set by name."""
    classes: dict[str, NonNegativeInt] = {}
    """Measured: the label of each class that was trained, by name."""
    units: Units | None = None
    """Measured: a field's or table's dtype, axis order, means and spreads."""
    condition: ConditionData | None = None
    """Measured: the shape and units of `condition_path`'s samples."""
    encoder: Encoder | None = None
    """Measured: the VAE of a set of latents. `image_size` and `channels` are then the latents'."""

    _paths = field_validator(*DATA_PATHS, mode="plain")(_as_path)

    @field_validator("image_size", mode="before")
    @classmethod
    def _one_spelling(cls, size: Any) -> Any:
        sides = size.lower().replace("×", "x").split("x") if isinstance(size, str) else size
        if isinstance(sides, list | tuple) and len(sides) == 2:
            return sides[0] if sides[0] == sides[1] else sides
        return size

    @property
    def sides(self) -> tuple[int, int]:
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size


class ModelConfig(Section):
    kind: Literal["unet", "transformer", "mlp", "own"] = "unet"
    """ADM's U-Net, a transformer on patches or columns, an MLP for points and tables, or a module of your own."""
    channels: Width = 128
    """Width of the U-Net's first level, of the transformer or of the MLP."""
    multipliers: Annotated[tuple[Annotated[int, Field(ge=1, le=256)], ...], Field(min_length=1, max_length=14)] = (
        1,
        2,
        2,
        2,
    )
    """Width of each level, in units of `channels`."""
    blocks: Annotated[int, Field(ge=1, le=1000)] = 2
    """Residual blocks a level, the transformer's blocks, or the MLP's hidden layers."""
    attention_sizes: tuple[Side, ...] = (16,)
    """Feature maps that get attention, by their shorter side in pixels. The middle block always has it."""
    head_channels: Annotated[int, Field(ge=1, le=65_536)] = 64
    """Channels of one attention head. Above 128, attention is PyTorch's."""
    groups: Width = 32
    """Groups of each GroupNorm."""
    modulation: Literal["scale-shift", "add"] = "scale-shift"
    """For imports: time scales and shifts a block's second norm, as in ADM, or is added before it, as in DDPM."""
    resampling: Literal["residual", "conv", "shifted-conv", "pool"] = "residual"
    """For imports: levels are joined by residual blocks, convolutions, ones padded as in DDPM, or without weights."""
    middle_attention: Literal["normed", "unnormed", "none"] = "normed"
    """For imports: the middle block's attention may lack its norm, or be absent."""
    heads: Width | None = None
    """For imports: the U-Net has this many heads at every level, whatever `head_channels` says."""
    norm_eps: PositiveFloat = 1e-5
    """For imports: what each GroupNorm adds to the variance."""
    time_widths: tuple[Annotated[Width, Field(multiple_of=2)], Width] | None = None
    """For imports: the widths of t's sinusoid and of its embedding, if not 1 and 4 times `channels`."""
    frequency_shift: Annotated[float, Field(ge=0, le=1)] = 0.0
    """For imports: diffusers' `freq_shift`, which spaces the sinusoid's frequencies."""
    patch_size: Annotated[int, Field(ge=1, le=256)] = 4
    """The side of the square of pixels that makes one of the transformer's tokens."""
    bottleneck: Width | None = None
    """Squeeze each patch to this many numbers on its way into the transformer."""
    class_tokens: Annotated[int, Field(ge=0, le=1024)] = 0
    """Tokens that carry the time and the class or vector, and join after a third of the transformer's blocks."""
    patch_gains: bool = False
    """Learn gains in t for each frequency of a patch: into the transformer, out of it, and past it."""
    rotary_base: Annotated[float, Field(ge=1)] = 10_000.0
    """Rotary positions turn by between 1 and 1/this radians a token."""
    initial_gate: float = 0.0
    """The factor that each block's output starts with."""
    time_scale: PositiveFloat = 10.0
    """t is multiplied by this before its sinusoid. Large values make sampling dearer."""
    dropout: Fraction = 0.0
    """Share of hidden activations dropped in training."""
    num_classes: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """Condition on the data's classes, of which there may be this many."""
    low_resolution_size: Side | None = None
    """Condition on the image shrunk to this shorter side: super-resolution."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""

    def takes(self, sample_shape: tuple[int, ...]) -> bool:
        return self.kind != ("mlp" if sample_shape[1:] else "unet")

    def heads_at(self, width: int) -> int:
        return self.heads or width // self.head_channels

    def level_sides(self, sides: tuple[int, int]) -> list[int]:
        """The shorter side at each of the U-Net's levels. An image is padded until it halves often enough."""
        last = len(self.multipliers) - 1
        return [-(-min(sides) // 2**last) * 2 ** (last - level) for level in range(last + 1)]


class FlowConfig(Section):
    method: Method = "fm-ot"
    """The path, what the network predicts and the loss weight."""
    prediction: Literal["velocity", "data"] = "velocity"
    """What the network gives where the method regresses on the velocity. Large patches need `data`."""
    sigma_min: Fraction = 1e-4
    """Noise left at the data end of the OT path."""
    ve_sigma_range: tuple[PositiveFloat, PositiveFloat] = (0.01, 50.0)
    """Smallest and largest noise of the VE path."""
    mu: Annotated[str, Field(max_length=1000)] | None = None
    """For `fm-custom`: the factor on x1, as a formula in t."""
    sigma: Annotated[str, Field(max_length=1000)] | None = None
    """For `fm-custom`: the factor on the noise, as a formula in t."""
    betas: tuple[Annotated[float, Field(ge=1e-12, le=1)], ...] = ()
    """For an imported `ddpm`: the variance that each of its steps adds. Its network is then told the step, not t."""
    ddpm_prediction: Literal["noise", "v", "data"] = "noise"
    """What the network of `ddpm` gives."""
    coupling: Literal["independent", "ot"] = "independent"
    """`ot` pairs each batch's noise with its data by optimal transport, which straightens the flow."""
    time_distribution: Literal["uniform", "logit-normal"] = "uniform"
    """How t is drawn in training."""
    stratified_time: bool = False
    """Spread each global batch's t evenly over its distribution, which lowers the gradient's variance."""
    logit_mean: float = 0.0
    """Mean of logit(t) when logit-normal; below 0 favours noise."""
    logit_std: PositiveFloat = 1.0
    """Standard deviation of logit(t) when logit-normal."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any((formula is not None) != (self.method == "fm-custom") for formula in (self.mu, self.sigma)):
            raise ValueError("flow.mu, flow.sigma and flow.method=fm-custom go together; set all three or none")
        if self.prediction == "data" and self.method not in ("fm-ot", "fm-diffusion", "fm-custom"):
            raise ValueError(f"flow.method={self.method} has a prediction of its own; set flow.prediction=velocity")
        if self.method != "ddpm" and (self.betas or self.ddpm_prediction != "noise"):
            raise ValueError("flow.betas and flow.ddpm_prediction need flow.method=ddpm")
        if self.betas and (len(self.betas) < 2 or self.betas[0] > 0.5):
            raise ValueError("flow.betas must have two steps or more, and begin near the data")
        if self.ve_sigma_range[0] >= self.ve_sigma_range[1]:
            raise ValueError("flow.ve_sigma_range must be [smallest, largest]")
        return self


class TrainConfig(Section):
    steps: Steps = 100_000
    """Optimiser steps in the whole run."""
    batch_size: BatchSize = 256
    """Images a step, over all devices."""
    micro_batch_size: BatchSize | None = None
    """Most images a device holds at once; by default as many as fit."""
    learning_rate: PositiveFloat = 1e-4
    """The schedule's peak."""
    schedule: Literal["polynomial", "constant"] = "polynomial"
    """After the warm-up, fall linearly to 1e-8 at the last step, or stay at the peak."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear rise from 1e-8 to the peak. A preset's shrinks with a run that would end inside it."""
    decay_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The polynomial schedule holds the peak until this last share of the steps."""
    optimizer: Literal["adam", "apex-adam", "muon"] = "adam"
    """torch's fused Adam, NVIDIA apex's, or Muon for the hidden matrices with Adam for the rest."""
    muon_learning_rate: PositiveFloat | None = None
    """The peak for Muon's matrices; by default `learning_rate`."""
    muon_momentum: Fraction = 0.9
    """Muon's Nesterov momentum."""
    adam_beta2: Fraction = 0.999
    """Decay of Adam's second moment."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Decoupled decay of the weight matrices, as in AdamW."""
    max_gradient_norm: PositiveFloat | None = None
    """Clip the gradient to this norm; by default there is no clipping."""
    ema_decay: Fraction = 0.9999
    """Decay, once warmed up, of the weights' moving average, which is what gets sampled."""
    label_dropout: Fraction = 0.1
    """Share of samples trained without their class, vector or paired image, so that the model can be guided."""
    init_from: str | None = None
    """Fine-tune: start from the EMA weights of this run, checkpoint or export."""
    max_skipped_steps: Steps = 10
    """Stop after this many steps in a row with a non-finite loss or gradient."""
    checkpoint_every: Steps = 5000
    """Steps between checkpoints."""
    keep_checkpoints: Annotated[int, Field(ge=2)] = 3
    """How many of the newest checkpoints are kept."""
    milestones: tuple[Steps, ...] = ()
    """Steps that get a checkpoint which is never removed."""
    log_every: Steps = 100
    """Steps between lines of metrics.jsonl."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""

    _paths = field_validator("init_from", mode="plain")(_as_path)


class EvalConfig(Section):
    every: Steps = 5000
    """Steps between evaluations; there is also one at the end."""
    held_out_images: SampleCount = 1024
    """Images in the held-out loss; 0 turns it off. Unless set, a CPU takes no more than 2 TFLOP's worth."""
    grid_images: Annotated[int, Field(ge=0, le=100_000)] = 64
    """Images in the sample grid, likewise."""
    sample_nfe: Annotated[int, Field(ge=1, le=MOST_NFE)] = 20
    """Evaluations a sample, for grids and scores."""
    nfe_images: SampleCount = 0
    """Log dopri5's mean NFE over this many samples (the paper's Fig. 10); 0 turns it off."""
    score_images: SampleCount = 0
    """Log the Fréchet distance of this many samples to the training set (Fig. 5); 0 turns it off."""
    score_features: str = "inception"
    """The feature network of that distance, as for `fmengine score --features`."""


class DistillConfig(Section):
    teacher: str | None = None
    """The model that a student learns from. `fmengine distill` sets it."""
    most_nfe: Literal[1, 2, 4, 8] = 4
    """The student samples in any number of evaluations up to this."""
    guidance: float = 1.0
    """The weight of the guidance that is folded in; 1 is none."""
    guidance_interval: tuple[float, float] = (0.0, 1.0)
    """The times between which it applies."""
    guide: str | None = None
    """A worse model to guide the teacher by, in place of its condition."""
    teacher_steps: Annotated[int, Field(ge=1, le=1000)] = 16
    """Steps of `multistep` in each of the teacher's trajectories."""
    contrast: Annotated[float, Field(ge=0)] = 3.0
    """The weight of local contrast in an image's loss. 0 gives a slightly smaller error, and softer edges."""
    reuse: Annotated[int, Field(ge=1, le=1000)] = 8
    """Updates that each trajectory serves."""
    pool: Annotated[int, Field(ge=1, le=100_000)] = 50
    """Batches of trajectories that take turns, or as many as fit in 1 GB."""
    teacher_checksum: str | None = None
    """Measured: that of the teacher's weights."""
    guide_checksum: str | None = None
    """Measured: that of the guide's."""

    _paths = field_validator("teacher", "guide", mode="plain")(_as_path)


@dataclass(frozen=True)
class Suggestions:
    """The values that a preset or recipe gave, by dotted key. They are no part of what a config describes."""

    values: dict[str, Any] = field(default_factory=dict, compare=False)


class Config(Section):
    output_dir: str = "runs/default"
    """The run folder."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    """Decides the initial weights, the data order and all noise."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """`auto` is bf16 on a GPU and fp32 on a CPU."""
    kernels: Literal["auto", "triton", "reference"] = "auto"
    """`auto` is Triton on a GPU and the PyTorch reference on a CPU."""
    compile: bool | None = None
    """Run the transformer's blocks under torch.compile. By default a GPU does, unless `kernels` is `reference`."""
    deterministic: bool = False
    """Bit-for-bit repeatable on a GPU too, at some cost in speed."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    flow: FlowConfig = FlowConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    distill: DistillConfig = DistillConfig()
    deepspeed: dict[str, Any] = {}
    """Merged over our DeepSpeed settings."""
    begun_in_format: Literal[1, 2] = 2
    """Measured: a run begun by version 1 keeps that version's class numbers, pixels and order of t."""
    _suggested: Suggestions = PrivateAttr(default_factory=Suggestions)

    @field_validator("output_dir", mode="plain")
    @classmethod
    def _folder(cls, value: Any) -> str | None:
        return _as_path(value or 0)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        if self.data.kind == "checkerboard":
            return (2,)
        return (self.data.channels,) if self.data.kind == "table" else (self.data.channels, *self.data.sides)

    @property
    def is_student(self) -> bool:
        """Whether its network jumps along a teacher's flow, and so is no velocity field."""
        return bool(self.distill.teacher or self.distill.teacher_checksum)

    def value(self, key: str) -> Any:
        section, _, name = key.rpartition(".")
        return getattr(getattr(self, section) if section else self, name)

    def states(self, key: str) -> bool:
        """Whether the user chose this value, rather than a default, a preset or a recipe."""
        section, _, name = key.rpartition(".")
        is_set = name in (getattr(self, section) if section else self).model_fields_set
        return is_set and self._suggested.values.get(key, ...) != self.value(key)

    def to_json(self) -> str:
        """Escaped to ASCII, which also carries paths that are not UTF-8."""
        return json.dumps(self.model_dump(), indent=2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_deepspeed(self.deepspeed)
        if not self.model.takes(self.sample_shape):
            raise ValueError(
                "model.kind=mlp goes with data.kind=table or checkerboard, and model.kind=unet with images"
            )
        if self.data.kind == "images" and self.data.channels not in (1, 3):
            raise ValueError("data.channels must be 1 or 3 for 8-bit images; data.kind=fields takes any number")
        if self.model.kind == "unet":
            _check_unet(self.model, self.data.sides)
        if self.model.kind == "transformer":
            _check_transformer(self)
        _check_condition(self.model, self.data)
        return self


# DeepSpeed settings that would contradict one of ours, or change what a run learns behind its back.
_DEEPSPEED_CURES = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.micro_batch_size",
    "managed_gradient_accumulation": "train.micro_batch_size",
    "gradient_clipping": "train.max_gradient_norm",
    "optimizer": "train.optimizer",
    "scheduler": "train.schedule",
    "bf16": "precision",
    "fp16": "precision",
    "torch_autocast": "precision",
    "amp": "precision",
}


def _check_deepspeed(settings: dict[str, Any]) -> None:
    for key in settings:
        if key in _DEEPSPEED_CURES:
            raise ValueError(f"deepspeed.{key} is set by fmengine; use {_DEEPSPEED_CURES[key]}")
        # DeepSpeed ignores a top-level key that it does not know.
        near = difflib.get_close_matches(key, [*_DEEPSPEED_CURES, "zero_optimization"], n=1, cutoff=0.8)
        if near and near != [key]:
            raise ValueError(f"unknown key deepspeed.{key} (did you mean deepspeed.{near[0]}?)")
    zero = settings.get("zero_optimization", {})
    if not isinstance(zero, dict) or zero.get("stage", 1) not in (1, 2, 3):
        raise ValueError("deepspeed.zero_optimization.stage must be 1, 2 or 3")
    if not zero.get("compute_grad_norm", True):
        raise ValueError("deepspeed.zero_optimization.compute_grad_norm must stay on: the norm is what finds a NaN")
    for key in ("offload_optimizer", "offload_param"):
        if isinstance(zero.get(key), dict) and zero[key].get("device") == "nvme":
            raise ValueError(f"deepspeed.zero_optimization.{key}.device must be cpu: checkpoints read from memory")


def _check_unet(model: ModelConfig, sides: tuple[int, int]) -> None:
    if 2 ** (len(model.multipliers) - 1) > min(sides):
        raise ValueError(f"data.image_size is too small to halve for {len(model.multipliers)} model.multipliers")
    if model.channels % model.groups or model.channels % 2:
        raise ValueError(f"model.channels must be even and a multiple of model.groups ({model.groups})")
    levels = model.level_sides(sides)
    widths = {side: model.channels * factor for side, factor in zip(levels, model.multipliers, strict=True)}
    for size in (*model.attention_sizes, *[min(widths)] * (model.middle_attention != "none")):
        if size not in widths:
            raise ValueError(f"model.attention_sizes has {size}, but at this data.image_size the levels are {levels}")
        if widths[size] % (model.heads or model.head_channels):
            key = "heads" if model.heads else "head_channels"
            raise ValueError(f"model.{key} must divide {widths[size]}, the width at {size} px")


def _check_transformer(config: Config) -> None:
    if not 8 <= config.model.head_channels <= 128:
        raise ValueError("a transformer's model.head_channels must be from 8 to 128")
    if config.model.head_channels % 4 or config.model.channels % config.model.head_channels:
        raise ValueError(
            f"model.head_channels must be a multiple of 4 that divides model.channels ({config.model.channels})"
        )
    if config.precision == "fp8":
        raise ValueError("precision=fp8 is for the U-Net's convolutions, and a transformer has none; choose bf16")


def _check_condition(model: ModelConfig, data: DataConfig) -> None:
    keys = {
        "model.num_classes": model.num_classes,
        "model.low_resolution_size": model.low_resolution_size,
        "data.condition_path": data.condition_path,
    }
    given = [key for key, value in keys.items() if value]
    if len(given) > 1:
        raise ValueError(f"set {given[0]} or {given[1]}, not both")
    if given and data.kind == "checkerboard":
        raise ValueError(f"{given[0]} needs data of your own; the checkerboard has no condition")
    if model.low_resolution_size and (data.kind == "table" or model.low_resolution_size >= min(data.sides)):
        raise ValueError("model.low_resolution_size needs images, and must be smaller than data.image_size")
    if model.low_resolution_size and data.kind == "latents":
        raise ValueError("model.low_resolution_size needs pixels; give latents small images as data.condition_path")
    if data.held_out_condition_path and not (data.held_out_path and data.condition_path):
        raise ValueError("data.held_out_condition_path needs data.held_out_path and data.condition_path")
