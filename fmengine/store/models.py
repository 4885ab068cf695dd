"""Trained models: from a run, a checkpoint or an export to a velocity field, and from a run to an export."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

import torch
from torch import Tensor, nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.flow import Jumps, VelocityField, build_objective, condition_of, space_of
from fmengine.models import DTYPES, Network, network_of, stored_tensors
from fmengine.models.frozen import held
from fmengine.precision import full_float32
from fmengine.store.bundle import MANIFEST, Bundle, Tensors
from fmengine.store.hub import locate
from fmengine.store.run_folder import RunFolder
from fmengine.vae import FOLDER

SOLVERS_FILE = "solvers.json"


@dataclass(frozen=True)
class StoredModel:
    config: Config
    weights: Tensors
    step: int
    folder: Path
    """The run folder, checkpoint or export that was asked for."""
    checksum: str = ""
    """Of the weights' file."""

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

    def __init__(self, network: nn.Module, model: StoredModel, precision: str = "fp32") -> None:
        super().__init__(network, build_objective(model.config.flow))
        self.config, self.step, self.folder, self.precision = model.config, model.step, model.folder, precision
        self.checksum = model.checksum
        self.space, self.condition = space_of(model.config), condition_of(model.config)

    @property
    def class_names(self) -> list[str]:
        """The trained classes in the order of their labels, which `condition.classes` has by name."""
        return sorted(self.condition.classes, key=self.condition.classes.__getitem__)

    def require_velocity(self, use: str) -> None:
        """`use` is what the user asked for, should it have to be refused."""

    @contextmanager
    def scope(self) -> Iterator[None]:
        with full_float32(), held(self.network):
            yield

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        if not x.is_cuda or torch.compiler.is_compiling():
            return super().forward(x, t, cond)
        with full_float32():
            return super().forward(x, t, cond)


class Student(TrainedField):
    """A distilled model. It jumps, and has no velocity for a solver to follow."""

    def __init__(self, network: nn.Module, model: StoredModel, precision: str = "fp32") -> None:
        super().__init__(network, model, precision)
        self._jumps: dict[torch.device, Jumps] = {}

    def jumps(self, device: torch.device) -> Jumps:
        if device not in self._jumps:
            self._jumps[device] = Jumps(self.objective, self.config.distill.most_nfe, device)
        return self._jumps[device]

    def sample(self, x0: Tensor, nfe: int = 1, cond: Tensor | None = None) -> Tensor:
        """Carry noise, `prior_std` × normal [N, ...], to data in `nfe` evaluations. Gradients reach x0."""
        if cond is None and self.condition.classes:
            raise FmengineError("A student learns only its teacher's classes. Give cond, one int64 label a sample.")
        x, jumps = x0, self.jumps(x0.device)
        with full_float32():
            for jump in jumps.route(nfe):
                x = jumps.land(self.network, x, torch.full((len(x),), jump, device=x.device), cond)
        return x

    def require_velocity(self, use: str) -> NoReturn:
        raise no_velocity(self.folder, use)

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        raise FmengineError(f"{no_velocity(self.folder, 'A solve')} To sample it, call field.sample(x0, nfe, cond).")


def no_velocity(student: Path, use: str) -> FmengineError:
    return FmengineError(
        f"{use} needs a velocity field, and {student} is a student, which jumps and has no velocity. Use its teacher."
    )


def with_vae_at(config: Config, folder: str | Path) -> Config:
    assert config.data.encoder
    encoder = config.data.encoder.model_copy(update={"name": str(folder)})
    return config.model_copy(update={"data": config.data.model_copy(update={"encoder": encoder})})


def read_model(path: str | Path, ema: bool = True) -> StoredModel:
    """The verified weights of an export, a checkpoint, a run's newest whole checkpoint or a Hugging Face id."""
    folder, part = locate(path), "ema" if ema else "weights"
    if (folder / MANIFEST).is_file():
        bundle = Bundle.open(folder, [part])
    elif not RunFolder(folder).exists:
        raise FmengineError(f"{path} is not a run folder, a checkpoint or an export. Give a run's output_dir.")
    elif newest := RunFolder(folder).checkpoint_to_use([part]):
        bundle = newest
    else:
        raise FmengineError(f"{path} has no checkpoint yet. Let the run reach train.checkpoint_every steps.")
    config = bundle.config
    if config.data.encoder and config.data.encoder.name == FOLDER:
        config = with_vae_at(config, bundle.path.absolute() / FOLDER)
    return StoredModel(config, bundle.read(part), bundle.step, folder, bundle.manifest.sha256[part])


def build_field(
    model: StoredModel,
    device: torch.device,
    precision: str = "fp32",
    network: nn.Module | None = None,
    kernels: str = "auto",
) -> TrainedField:
    """Frozen, and sharing no memory with `model` or `network`."""
    runner = _runner(model, precision, network, kernels)
    model.check_fits(runner.skeleton())
    kind = Student if model.config.is_student else TrainedField
    field = kind(runner.frozen(model.weights, device, DTYPES[precision]), model, precision)
    field.capturable, field.kernels = runner.capturable, runner.config.kernels
    return field.requires_grad_(False).eval()


def _runner(model: StoredModel, precision: str, network: nn.Module | None, kernels: str) -> Network:
    if precision not in DTYPES:
        raise FmengineError(f"precision must be one of {', '.join(DTYPES)}, not {precision!r}.")
    if kernels not in ("auto", "reference"):
        raise FmengineError(f"kernels must be auto or reference, not {kernels!r}.")
    return network_of(model.config, network).for_inference(precision, kernels)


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
    best = "cuda" if torch.cuda.is_available() else "cpu"
    return checked_field(
        read_model(path, ema), torch.device(best if device is None else device), precision, network, kernels
    )


def checked_field(
    model: StoredModel, device: torch.device, precision: str, network: nn.Module | None, kernels: str
) -> TrainedField:
    field = build_field(model, device, precision, network, kernels)
    with full_float32():
        _runner(model, precision, network, kernels).check(device, DTYPES[precision])
    return field
