"""Distillation: a student learns to jump along its teacher's solved trajectories. The trainer is the usual one."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fmengine import rng
from fmengine.config import DATA_PATHS, Config, changed, load_config, load_recipe
from fmengine.config.reading import KEYS, parse_override
from fmengine.data import Dataset
from fmengine.data.batches import SampleOrder, TrainingLoader
from fmengine.data.dataset import Reader, Rows, upload
from fmengine.data.matching import open_in_space
from fmengine.errors import FmengineError
from fmengine.flow import Draw, Draws, Jumps, build_objective, condition_of, space_of
from fmengine.flow.conditions import StoredBatch
from fmengine.models import network_of
from fmengine.ode import Integrator
from fmengine.precision import full_float32
from fmengine.ranks import Ranks
from fmengine.store import Bundle, RunFolder, StoredModel, TrainedField, read_model
from fmengine.store.guides import guided, open_guide
from fmengine.store.models import checked_field, no_velocity
from fmengine.training.resume import refuse_changes
from fmengine.training.settle import Settled, with_full_paths
from fmengine.vae import Vae

HARMLESS_LOSS = 0.1
"""On a nearly straight flow a student's loss begins near 0, so to rise this far is not to diverge."""
_POOL_BYTES = 2**30
_HELD_OUT_SET = 2**40  # no run gets so far
_OWN_KEYS = (*(f"data.{name}" for name in DATA_PATHS), "data.flip", "model.dropout", "model.activation_checkpointing")


def student_config(run: str | Path, out: str | Path, overrides: Sequence[str] = ()) -> Config:
    """The teacher's network and flow under our recipe, or the settings of the student that `out` already holds."""
    teacher, folder = _read_teacher(run), RunFolder(Path(out).expanduser())
    if folder.exists and (folder.rows() or folder.checkpoint_steps()):
        stored = load_config(folder.path / "config.json")
        if not stored.is_student:
            raise FmengineError(f"{out} holds a run that is not a student. Distil into a new folder.")
        values = stored.model_dump()
        if stored.data.encoder and teacher.config.data.encoder:  # an export's VAE moves with it
            values["data"]["encoder"] = teacher.config.data.encoder
    else:
        values = teacher.config.model_dump(include={"data", "model", "flow", "begun_in_format"}) | _recipe(teacher)
        values["data"] |= {"held_out_path": None, "held_out_condition_path": None}
        values["model"] |= {"dropout": 0.0}  # the targets have no noise and never run out
    values["distill"] = values.get("distill", {}) | {"teacher": str(run)}
    if dict(map(parse_override, overrides)).get("data.condition_path") and not teacher.config.data.condition:
        cure = "Give its originals with --data" if teacher.config.model.low_resolution_size else "Leave out --condition"
        raise FmengineError(f"{run} was not trained with data.condition_path. {cure}.")
    config = load_recipe(values | {"output_dir": str(out)}, overrides)
    if config.states("output_dir") or config.states("distill.teacher"):
        raise FmengineError("RUN and OUT name the teacher and the student. Leave out distill.teacher and output_dir.")
    return config


def _recipe(teacher: StoredModel) -> dict[str, Any]:
    source, on_gpu = teacher.config, torch.cuda.is_available()
    parameters = sum(weight.numel() for weight in teacher.weights.values())
    steps = min(max(source.train.steps // 10, 2000), 20_000) if on_gpu else 2000
    batch_size = 256 if not source.sample_shape[1:] or (on_gpu and source.train.batch_size >= 256) else 32
    train: dict[str, Any] = {"steps": steps, "batch_size": batch_size, "warmup_steps": steps // 50, "decay_share": 0.8}
    # The -fast presets' rates also fall about as the root of the network's size.
    train |= {"optimizer": "muon", "adam_beta2": 0.95, "learning_rate": round(min(0.005, 5 / parameters**0.5), 6)}
    train |= {"label_dropout": 0.0, "checkpoint_every": (every := min(steps // 2, 2500)), "log_every": 20}
    evaluation = {"every": every, "held_out_images": 2 * batch_size, "sample_nfe": 1}
    evaluation |= {"grid_images": min(source.eval.grid_images, 64 if source.sample_shape[1:] else 4096)}
    kernels = "reference" if source.kernels == "reference" else "auto"
    return {"kernels": kernels, "compile": source.compile and None, "train": train, "eval": evaluation}


def _read_teacher(run: str | Path) -> StoredModel:
    teacher = read_model(run)
    if teacher.config.is_student:
        raise no_velocity(teacher.folder, "Distilling")
    return teacher


def settle_student(
    config: Config, checkpoint: Bundle | None, logged: Config | None, own: nn.Module | None, dataset: Any
) -> Settled:
    """What `settle` is to other runs."""
    if config.distill.teacher is None:
        raise FmengineError("This is the config of an exported student. Run `fmengine distill TEACHER OUT`.")
    config, earlier = with_full_paths(config), checkpoint.config if checkpoint else logged
    teacher = _read_teacher(str(config.distill.teacher))
    if earlier and earlier.is_student and earlier.distill.teacher_checksum != teacher.checksum:
        raise FmengineError(
            f"{config.output_dir} was begun with other weights than {teacher.folder} has now. Give the checkpoint or "
            "export that it began with, or distil into a new folder."
        )
    _refuse_unsuitable(config, teacher, own)
    if config.data.encoder and (config.eval.grid_images or config.eval.score_images):
        Vae.of(config.data.encoder).check()  # now, and not at the first evaluation
    device = Ranks.connected().device
    precision = "fp32" if device.type == "cpu" or config.precision == "fp32" else "fp16"
    field = checked_field(teacher, device, precision, own, "reference" if config.kernels == "reference" else "auto")
    guide = open_guide(config.distill.guide, field, config.distill.guidance != 1, own)
    measured: dict[str, Any] = {"teacher_checksum": teacher.checksum, "guide_checksum": guide and guide.checksum}
    measured |= {"teacher": teacher.folder.absolute(), "guide": guide and guide.folder.absolute()}
    config = changed(config, {f"distill.{name}": value for name, value in measured.items()})
    if earlier:
        refuse_changes(earlier, config)

    conditions = _open_conditions(config, dataset)
    numbers = _Numbers(conditions.fingerprint if conditions else "")
    progress = checkpoint.manifest.progress if checkpoint else None
    if progress and progress.data_fingerprint != numbers.fingerprint:
        raise FmengineError(f"{config.output_dir} was begun on other conditions. Give those, or use a new folder.")
    start = read_model(config.train.init_from) if config.train.init_from and not checkpoint else teacher
    start.check_fits(network_of(config, own).skeleton())

    lessons = Lessons(config, field, guide, conditions)
    loss = partial(lessons.jumps.loss, contrast=config.distill.contrast)
    text = f"Distilling {teacher.folder} into a student of 1 to {config.distill.most_nfe} evaluations"
    text += f", with guidance {config.distill.guidance:g} folded in" * (config.distill.guidance != 1)
    text += f", on the conditions of {len(conditions):,} samples" if conditions else ". It needs no data"
    text += f" in {config.data.condition_path}." if config.data.condition else "."
    return Settled(config, numbers, numbers, text, None if checkpoint else start.weights, lessons, loss)


def _refuse_unsuitable(config: Config, teacher: StoredModel, own: nn.Module | None) -> None:
    if own is not None and teacher.config.model.kind != "own":
        raise FmengineError(f"{teacher.folder} is one of fmengine's networks, as its student is. Leave out --network.")
    for key in KEYS:
        is_inherited = key.startswith(("data.", "model.", "flow.")) and key not in _OWN_KEYS
        if is_inherited and config.value(key) != teacher.config.value(key):
            raise FmengineError(
                f"{key} is {config.value(key)!r}, and the teacher's is {teacher.config.value(key)!r}. Leave it out: a "
                "student has its teacher's data, network and flow."
            )
    if config.train.label_dropout:
        raise FmengineError("A student is never guided, so leave out train.label_dropout. --guidance folds it in.")
    if config.eval.sample_nfe > config.distill.most_nfe:
        raise FmengineError(f"eval.sample_nfe can be at most distill.most_nfe, which is {config.distill.most_nfe}.")
    if config.eval.nfe_images:
        raise FmengineError("A student has no adaptive solver to count the steps of. Leave out eval.nfe_images.")


def _open_conditions(config: Config, dataset: Any) -> Dataset | None:
    """Noise and classes can be drawn. Vectors and images have to be read."""
    condition, data = condition_of(config), config.data
    if condition.source is None:
        return None
    if data.condition:
        source, space, cure = data.condition_path, condition.source, "Give many with --condition"
    else:
        source, space, cure = data.path if dataset is None else dataset, space_of(config), "Give originals with --data"
    if source is None or (isinstance(source, str) and not Path(source.partition(":")[0]).exists()):
        lost = "" if source is None else f", and {source} is not there"
        raise FmengineError(f"This model takes {condition.description}{lost}. {cure}, like those that it will meet.")
    return open_in_space(config, source, space, held_out=False)


class _Numbers(Dataset):
    """A student's data. All that it takes from a batch is the step and each sample's place."""

    def __init__(self, identity: str) -> None:
        super().__init__((1,), dtype=np.dtype(np.float32), axes="D")
        self._identity = identity

    def __len__(self) -> int:
        return 65_536

    def reader(self, device: torch.device) -> Reader:
        return lambda places: Rows(upload(torch.zeros(len(places), 1), device), np.ones(len(places), bool))

    def _content(self) -> Iterator[bytes]:
        yield self._identity.encode()


class Lessons(Draws):
    """Draws whose x0 and x1 are the ends of a jump along one of the teacher's trajectories, and whose t is its number.

    A trajectory costs more than an update, so each serves `distill.reuse` of them. Steps take turns over a pool of
    sets, each a batch of trajectories, and when all have served the next pool begins. Which one a sample gets follows
    from the step and its place alone: a rank solves only its own, and a resumed run solves them again.
    """

    def __init__(
        self, config: Config, teacher: TrainedField, guide: TrainedField | None, conditions: Dataset | None
    ) -> None:
        super().__init__(config)
        settings, batch_size = config.distill, config.train.batch_size
        self._device = device = Ranks.connected().device
        self.jumps = Jumps(build_objective(config.flow), settings.most_nfe, device)
        velocity = guided(teacher, settings.guidance, settings.guidance_interval, guide)
        # A graph would keep the teacher's activations for good, and batches this large gain little from one.
        self._solve = Integrator(velocity, "multistep", steps=settings.teacher_steps, trajectory=True, graphs=False)
        self._prior_std, self._labels = teacher.prior_std, torch.tensor(self._condition.turns(None), device=device)
        order = conditions and SampleOrder(len(conditions), batch_size, config.seed)
        self._loader = conditions and order and TrainingLoader(conditions, order, config.data.flip, device)

        set_bytes = 4 * batch_size * len(self.jumps.knots) * self._space.dimensions
        self._sets = min(max(_POOL_BYTES // set_bytes, 1), settings.pool)
        self._pool: dict[tuple[int, int], tuple[int, Tensor, Tensor | None]] = {}
        self._to_knots: Tensor | None = None
        levels = settings.most_nfe.bit_length()
        # The whole jump is the hardest, and gets twice a level's share. Given less still, the short jumps would do
        # worse together than it does.
        shares = [2.0, *(1 / 2**level for level in range(1, levels) for _ in range(2**level))]
        self._bounds = torch.tensor(shares, device=device).cumsum(0)[:-1] / sum(shares)

    def training(self, batches: Iterable[StoredBatch]) -> Iterator[Draw]:
        reuse = self._config.distill.reuse
        for micro_step, batch in enumerate(batches):
            turn, slot = divmod(batch.step, self._sets)
            number = turn // reuse * self._sets + slot
            if self._pool.get((slot, micro_step), (None,))[0] != number:
                self._pool[slot, micro_step] = number, *self._trajectories(self._config.seed, number, batch.indices)
            _, states, cond = self._pool[slot, micro_step]
            # Stratified both ways: a batch, and a trajectory's turns, have each jump in about its share.
            share = (
                (batch.indices + turn) % reuse + rng.uniform(self._keys("jump", batch.step, batch.indices))
            ) / reuse
            jump = torch.bucketize(share, self._bounds)
            start, end = states[self.jumps.spans[:, jump], torch.arange(len(jump), device=self._device)]
            yield Draw(start, end, jump, cond)

    def held_out(self, batch: StoredBatch) -> Draw:
        """The whole way in one jump, from noise that no step trains on."""
        states, cond = self._trajectories(0, _HELD_OUT_SET, batch.indices)
        return Draw(states[0], states[-1], torch.zeros_like(batch.indices), cond)

    def _trajectories(self, seed: int, number: int, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        """The states at the knots, [knots, N, ...], and their condition."""
        x0 = rng.normal(rng.keys(seed, "lesson", number, indices), self._space.shape) * self._prior_std
        cond = None
        if self._loader:
            batch = self._loader.load(number, indices.cpu().numpy())
            cond = self._condition.encode(batch.x) if self._config.data.condition else self._condition.read(batch)
        elif len(self._labels):
            cond = self._labels[rng.keys(seed, "lesson's class", number, indices) % len(self._labels)]
        solution = self._solve(x0, cond)
        assert solution.trajectory is not None and solution.times is not None
        if self._to_knots is None:  # the solver keeps the grid that suits it, and a spline goes through its states
            from scipy.interpolate import CubicSpline

            times = solution.times.cpu().numpy()
            self._to_knots = torch.tensor(CubicSpline(times, np.eye(len(times)))(self.jumps.knots.numpy())).to(x0)
        with full_float32():
            return torch.tensordot(self._to_knots, solution.trajectory, 1), cond
