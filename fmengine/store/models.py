"""Trained models: from a run, a checkpoint or an export to a velocity field, and from a run to an export."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.flow import VelocityField, build_objective
from fmengine.models import build_network, check_kernels
from fmengine.store.bundle import MANIFEST, Bundle, Tensors, write_bundle
from fmengine.store.hub import locate
from fmengine.store.run_folder import RunFolder

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}


def stored_tensors(network: nn.Module) -> Tensors:
    """The parameters and persistent buffers themselves, a tied one under its first name only."""
    persistent = network.state_dict(keep_vars=True)
    return {
        name: tensor for name, tensor in (*network.named_parameters(), *network.named_buffers()) if name in persistent
    }


@dataclass(frozen=True)
class StoredModel:
    config: Config
    weights: Tensors
    step: int
    folder: Path
    """The run folder, checkpoint or export that was asked for."""

    def check_fits(self, network: nn.Module) -> None:
        needed = {name: list(tensor.shape) for name, tensor in stored_tensors(network).items()}
        stored = {name: list(tensor.shape) for name, tensor in self.weights.items()}
        for name in needed | stored:
            if needed.get(name) != stored.get(name):
                raise FmengineError(
                    f"The weights in {self.folder} do not fit the network: {name} is {stored.get(name, 'absent')} in "
                    f"them and {needed.get(name, 'absent')} in it. Use the model that they were trained with."
                )

    def copy_into(self, network: nn.Module) -> None:
        self.check_fits(network)
        for name, tensor in stored_tensors(network).items():
            tensor.detach().copy_(self.weights[name])


class TrainedField(VelocityField):
    """A velocity field that knows how it was trained, for how many steps, and where it is kept."""

    def __init__(self, network: nn.Module, model: StoredModel) -> None:
        super().__init__(network, build_objective(model.config.flow))
        self.config = model.config
        self.step = model.step
        self.folder = model.folder


class _Autocast(nn.Module):
    """A user's network cannot be expected to cast its inputs, or to survive 16-bit norms and buffers."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network
        self.dtype = dtype

    def forward(self, x: Tensor, *rest: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.dtype, cache_enabled=False):  # its cache breaks CUDA graphs
            return self.network(x, *rest)


def read_model(path: str | Path, ema: bool = True) -> StoredModel:
    """The verified weights of an export, a checkpoint, a run's newest whole checkpoint or a Hugging Face id."""
    folder, part = locate(path), "ema" if ema else "weights"
    if (folder / MANIFEST).is_file():
        bundle = Bundle.open(folder, [part])
    elif not RunFolder(folder).exists:
        raise FmengineError(f"{path} is not a run folder, a checkpoint or an export. Give a run's output_dir.")
    elif newest := RunFolder(folder).newest_checkpoint([part]):
        bundle = newest
    else:
        raise FmengineError(f"{path} has no checkpoint yet. Let the run reach train.checkpoint_every steps.")
    return StoredModel(bundle.config, bundle.read(part), bundle.step, folder)


def build_field(
    model: StoredModel, device: torch.device, precision: str = "fp32", network: nn.Module | None = None
) -> TrainedField:
    """Frozen, and sharing no memory with `model` or `network`."""
    if precision not in DTYPES:
        raise FmengineError(f"precision must be one of {', '.join(DTYPES)}, not {precision!r}.")
    if network is None:
        network = _our_network(model, device, precision)
    else:
        network = copy.deepcopy(network).to(device)
        model.copy_into(network)
        if precision != "fp32":
            network = _Autocast(network, DTYPES[precision])
    return TrainedField(network, model).requires_grad_(False).eval()


def _our_network(model: StoredModel, device: torch.device, precision: str) -> nn.Module:
    if model.config.model.kind == "own":
        raise FmengineError(
            f"{model.folder} holds the weights of a user's own network, and stores no code. "
            "Open it in Python with fmengine.load(path, network=YourModule())."
        )
    with torch.device("meta"):
        network = build_network(_as_run(model.config, precision))
    model.check_fits(network)
    weights = {name: tensor.to(device, DTYPES[precision], copy=True) for name, tensor in model.weights.items()}
    network.load_state_dict(weights, assign=True)
    return network


def _as_run(config: Config, precision: str) -> Config:
    """How the network was run in training binds nobody who loads it: Triton may not run here, and FP8 is opt-in."""
    kernels = "reference" if config.kernels == "reference" else "auto"
    return config.model_copy(update={"kernels": kernels, "precision": "fp8" if precision == "fp8" else "auto"})


def load(
    path: str | Path,
    device: str | torch.device | None = None,
    precision: str = "fp32",
    ema: bool = True,
    network: nn.Module | None = None,
    kernels: Literal["auto", "reference"] = "auto",
) -> TrainedField:
    """The frozen `field(x, t)` of a run, a checkpoint or an export; on the GPU if there is one.

    For a run of your own network, pass a module like it; the weights go into a copy. Triton kernels are first checked
    against their references, which `kernels="reference"` runs instead.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if kernels not in ("auto", "reference"):
        raise FmengineError(f"kernels must be auto or reference, not {kernels!r}.")
    model = read_model(path, ema)
    if kernels == "reference":
        model = replace(model, config=model.config.model_copy(update={"kernels": kernels}))
    field = build_field(model, torch.device(device), precision, network)
    if network is None:
        check_kernels(_as_run(model.config, precision), device, DTYPES[precision])
    return field


def write_export(run: str | Path, out: str | Path, extra_files: Mapping[str, str] | None = None) -> None:
    """The EMA weights and the config, for sharing. `extra_files` maps names, such as a model card's, to text."""
    out = Path(out).resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise FmengineError(f"{out} exists. Export to a new or empty folder.")
    model = read_model(run)
    write_bundle(out, without_local_details(model.config), model.step, [("ema", model.weights)], texts=extra_files)


def without_local_details(config: Config) -> Config:
    """Paths name users and machines, and DeepSpeed's monitors can hold API keys."""
    return config.model_copy(
        update={
            "output_dir": Config().output_dir,
            "data": config.data.model_copy(update={"path": None, "held_out_path": None}),
            "train": config.train.model_copy(update={"init_from": None}),
            "eval": config.eval.model_copy(update={"score_features": Config().eval.score_features}),
            "deepspeed": {},
        }
    )
