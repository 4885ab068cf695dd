"""The typed description of a run. Every value is checked when it is built, before any work."""

import difflib
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

Fraction = Annotated[float, Field(ge=0, lt=1)]
Method = Literal["fm-ot", "fm-diffusion", "score-matching", "scoreflow", "ddpm", "fm-ve", "fm-custom"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise PydanticCustomError("boolean", "this key is not a switch")
        return value


class DataConfig(Section):
    kind: Literal["images", "checkerboard"] = "images"
    """Images from `path`, or the paper's 2-D example."""
    path: str | None = None
    """An image folder, a .npy or .npz file, or the output of `fmengine prepare`."""
    held_out_path: str | None = None
    """Images never trained on, for the held-out loss."""
    image_size: PositiveInt = 32
    """Side in pixels, after the centre crop and resize."""
    channels: Annotated[int, Field(ge=1, le=3)] = 3
    """3 for RGB, 1 for greyscale."""
    flip: bool = True
    """Mirror half of the training images."""


class ModelConfig(Section):
    kind: Literal["unet", "mlp", "own"] = "unet"
    """ADM's U-Net, an MLP for 2-D points, or a module that you pass in from Python."""
    channels: PositiveInt = 128
    """Width of the U-Net's first level, or of the MLP."""
    multipliers: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 2, 2, 2)
    """Width of each level, in units of `channels`."""
    blocks: PositiveInt = 2
    """Residual blocks a level, or the MLP's hidden layers."""
    attention_sizes: tuple[PositiveInt, ...] = (16,)
    """Feature-map sides, in pixels, that get attention. The middle block always has it."""
    head_channels: Annotated[int, Field(ge=8, le=128)] = 64
    """Channels of one attention head."""
    groups: PositiveInt = 32
    """Groups of each GroupNorm."""
    time_scale: PositiveFloat = 1000.0
    """t is multiplied by this before its sinusoid."""
    num_classes: PositiveInt | None = None
    """Condition on labels from 0 to num_classes − 1."""
    low_resolution_size: PositiveInt | None = None
    """Condition on the image shrunk to this side: super-resolution."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""


class FlowConfig(Section):
    method: Method = "fm-ot"
    """The path, what the network predicts and the loss weight."""
    sigma_min: Fraction = 1e-4
    """Noise left at the data end of the OT path."""
    ve_sigma_range: tuple[PositiveFloat, PositiveFloat] = (0.01, 50.0)
    """Smallest and largest noise of the VE path."""
    mu: str | None = None
    """For `fm-custom`: the factor on x1, as a formula in t."""
    sigma: str | None = None
    """For `fm-custom`: the factor on the noise, as a formula in t."""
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
        if self.ve_sigma_range[0] >= self.ve_sigma_range[1]:
            raise ValueError("flow.ve_sigma_range must be [smallest, largest]")
        return self


class TrainConfig(Section):
    steps: PositiveInt = 100_000
    """Optimiser steps in the whole run."""
    batch_size: PositiveInt = 256
    """Images a step, over all devices."""
    micro_batch_size: PositiveInt | None = None
    """Most images a device holds at once; by default as many as fit."""
    learning_rate: PositiveFloat = 1e-4
    """The schedule's peak."""
    schedule: Literal["polynomial", "constant"] = "polynomial"
    """After the warm-up, fall linearly to 1e-8 at the last step, or stay at the peak."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear rise from 1e-8 to the peak."""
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
    max_gradient_norm: PositiveFloat | None = None
    """Clip the gradient to this norm; by default there is no clipping."""
    ema_decay: Fraction = 0.9999
    """Decay, once warmed up, of the weights' moving average, which is what gets sampled."""
    label_dropout: Fraction = 0.1
    """Share of samples trained without their label, when `model.num_classes` is set."""
    init_from: str | None = None
    """Fine-tune: start from the EMA weights of this run, checkpoint or export."""
    max_skipped_steps: PositiveInt = 10
    """Stop after this many steps in a row with a non-finite loss or gradient."""
    checkpoint_every: PositiveInt = 5000
    """Steps between checkpoints."""
    keep_checkpoints: Annotated[int, Field(ge=2)] = 3
    """How many of the newest checkpoints are kept."""
    milestones: tuple[PositiveInt, ...] = ()
    """Steps that get a checkpoint which is never removed."""
    log_every: PositiveInt = 100
    """Steps between lines of metrics.jsonl."""


class EvalConfig(Section):
    every: PositiveInt = 5000
    """Steps between evaluations; there is also one at the end."""
    held_out_images: NonNegativeInt = 1024
    """Images in the held-out loss; 0 turns it off. Unless set, a CPU takes no more than 2 TFLOP's worth."""
    grid_images: NonNegativeInt = 64
    """Images in the sample grid, likewise."""
    sample_nfe: PositiveInt = 20
    """Evaluations a sample, for grids and scores."""
    nfe_images: NonNegativeInt = 0
    """Log dopri5's mean NFE over this many samples (the paper's Fig. 10); 0 turns it off."""
    score_images: NonNegativeInt = 0
    """Log the Fréchet distance of this many samples to the training set (Fig. 5); 0 turns it off."""
    score_features: str = "inception"
    """The feature network of that distance, as for `fmengine score --features`."""


class Config(Section):
    output_dir: str = "runs/default"
    """The run folder."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the data order and all noise."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """`auto` is bf16 on a GPU and fp32 on a CPU."""
    kernels: Literal["auto", "triton", "reference"] = "auto"
    """`auto` is Triton on a GPU and the PyTorch reference on a CPU."""
    deterministic: bool = False
    """Bit-for-bit repeatable on a GPU too, at some cost in speed."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    flow: FlowConfig = FlowConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    deepspeed: dict[str, Any] = {}
    """Merged over our DeepSpeed settings."""

    @property
    def sample_shape(self) -> tuple[int, ...]:
        if self.data.kind == "checkerboard":
            return (2,)
        return (self.data.channels, self.data.image_size, self.data.image_size)

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_deepspeed(self.deepspeed)
        if self.model.kind != "own" and (self.model.kind == "mlp") != (self.data.kind == "checkerboard"):
            raise ValueError("model.kind=mlp and data.kind=checkerboard go together")
        if self.data.channels == 2:
            raise ValueError("data.channels must be 1 or 3")
        if self.model.kind == "unet":
            _check_unet(self.model, self.data.image_size)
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


def _check_unet(model: ModelConfig, image_size: int) -> None:
    levels = len(model.multipliers)
    if image_size % 2 ** (levels - 1):
        raise ValueError(f"data.image_size must be a multiple of {2 ** (levels - 1)} for {levels} model.multipliers")
    if model.channels % model.groups or model.channels % 2:
        raise ValueError(f"model.channels must be even and a multiple of model.groups ({model.groups})")
    widths = {image_size >> level: model.channels * factor for level, factor in enumerate(model.multipliers)}
    for size in (*model.attention_sizes, min(widths)):
        if size not in widths:
            raise ValueError(
                f"model.attention_sizes has {size}, but at this data.image_size the levels are {[*widths]}"
            )
        if widths[size] % model.head_channels:
            raise ValueError(f"model.head_channels must divide {widths[size]}, the width at {size} px")


def _check_condition(model: ModelConfig, data: DataConfig) -> None:
    if data.kind == "checkerboard" and (model.num_classes or model.low_resolution_size):
        raise ValueError("model.num_classes and model.low_resolution_size need data.kind=images")
    if model.low_resolution_size and model.low_resolution_size >= data.image_size:
        raise ValueError("model.low_resolution_size must be smaller than data.image_size")
    if model.low_resolution_size and model.num_classes:
        raise ValueError("set model.num_classes or model.low_resolution_size, not both")
