"""Setting a run up, from nothing or from its newest checkpoint, and handing it to the loop."""

import gc
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from torch import nn

from fmengine.config import Config, ModelConfig
from fmengine.data import open_training_set, training_batches
from fmengine.errors import FmengineError
from fmengine.models import build_network, check_kernels
from fmengine.ranks import Ranks
from fmengine.store import Bundle, RunFolder, StoredModel, read_model
from fmengine.training.checkpointer import Checkpointer
from fmengine.training.cluster import connected
from fmengine.training.display import Display
from fmengine.training.engine import tuned_backends
from fmengine.training.held_out import HeldOutLoss, check_labels
from fmengine.training.loop import Loop, OnEvaluate
from fmengine.training.metrics import MetricsLog, Window
from fmengine.training.optimizers import optimizer_class
from fmengine.training.own_network import measure_workload, trainable_copy
from fmengine.training.resume import progress_to_resume, refuse_changes
from fmengine.training.sizing import Layout, choose_layout, count_workload, with_affordable_evaluation
from fmengine.training.stepper import Stepper
from fmengine.training.stopping import StopRequests


def train(config: Config, on_evaluate: OnEvaluate | None = None, network: nn.Module | None = None) -> None:
    """Train up to `train.steps`, alone or as one rank of a job, resuming whatever `output_dir` holds.

    Every rank calls `on_evaluate(ema_field, step)` each `eval.every` steps and at the end; its result is logged.
    A `network` of your own is called as `network(x, t)` or `network(x, t, cond)`, and ends up with the EMA weights.
    Raises TrainingStopped, after saving, on a signal or the launcher's death.
    """
    optimizer_class(config)  # a missing apex is refused before any work
    config = _resolved(config, network)
    with connected() as ranks, tuned_backends(config), ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []))
        try:
            _train(config, on_evaluate, network, ranks, stack)
        except torch.OutOfMemoryError:
            raise FmengineError(
                "The GPU ran out of memory. Set a smaller train.micro_batch_size, or "
                "model.activation_checkpointing=true; the run resumes with either."
            ) from None
    gc.collect()  # the engine is full of cycles, and would hold its gigabytes through whatever the caller does next


def initial_network(config: Config) -> nn.Module:
    """Drawn on the CPU, so that every device starts from the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return build_network(config)


def _train(
    config: Config, on_evaluate: OnEvaluate | None, own: nn.Module | None, ranks: Ranks, stack: ExitStack
) -> None:
    stop = StopRequests(ranks)
    display = stack.enter_context(closing(Display(config.train.steps, visible=ranks.is_first)))
    dataset = ranks.on_every_rank(lambda: open_training_set(config.data))
    check_labels(config, dataset, "data.path")
    workload = count_workload(config, ranks.device) if own is None else measure_workload(config, own, ranks.device)
    config = with_affordable_evaluation(config, workload, ranks.device)
    held_out_loss = ranks.on_every_rank(lambda: HeldOutLoss(config, dataset))
    layout = choose_layout(config, workload, ranks)

    folder = RunFolder(Path(config.output_dir))
    ranks.on_first_rank(lambda: stack.enter_context(folder.claimed()))
    checkpoint = ranks.on_first_rank(folder.newest_checkpoint)
    progress = progress_to_resume(config, checkpoint, dataset.fingerprint) if checkpoint else None
    if not checkpoint and (logged := ranks.on_first_rank(folder.config_of_metrics)):
        refuse_changes(logged, config)  # the same run may log its first steps again, but another may not erase them
    start = checkpoint.step if checkpoint else 0
    if start > config.train.steps:
        raise FmengineError(f"{folder.path} is already at step {start}. Raise train.steps to go on.")

    if own is None:
        ranks.on_every_rank(lambda: check_kernels(config, ranks.device, layout.dtype))
    stepper = stack.enter_context(closing(_start_stepper(config, own, layout, ranks, checkpoint)))
    ranks.on_first_rank(lambda: folder.begin(config, start))
    batches = training_batches(
        dataset,
        seed=config.seed,
        batch_size=config.train.batch_size,
        micro_batch=layout.micro_batch,
        rank=ranks.rank,
        world_size=ranks.world_size,
        start_step=start,
        flip=config.data.flip,
        device=ranks.device,
    )
    stack.enter_context(batches)
    stack.enter_context(stop.catching_signals())
    display.say(_describe(config, workload.parameters, layout, ranks, start))
    Loop(
        config=config,
        ranks=ranks,
        stepper=stepper,
        batches=batches,
        data_fingerprint=dataset.fingerprint,
        flops_per_image=workload.train_flops_per_image,
        checkpointer=stack.enter_context(closing(Checkpointer(config, folder, ranks, workload.parameters))),
        stop=stop,
        window=Window(ranks, progress.unlogged if progress else {}),
        log=MetricsLog(folder),
        display=display,
        held_out_loss=held_out_loss,
        on_evaluate=on_evaluate,
        own_network=own,
    ).run(start)
    if own is not None:
        StoredModel(config, stepper.ema_weights(), config.train.steps, folder.path).copy_into(own)


def _start_stepper(
    config: Config, own: nn.Module | None, layout: Layout, ranks: Ranks, checkpoint: Bundle | None
) -> Stepper:
    network = initial_network(config) if own is None else trainable_copy(own)
    source, stored = config.train.init_from, None
    if checkpoint:
        ranks.on_every_rank(lambda: _check_visible(checkpoint, ranks))
        stored = StoredModel(checkpoint.config, checkpoint.read("weights"), checkpoint.step, checkpoint.path)
    elif source:
        stored = ranks.on_every_rank(lambda: read_model(source))
    if stored:
        # Our networks hold only trained parameters, of which each rank reads its own slice.
        (stored.check_fits if own is None else stored.copy_into)(network)
    stepper = Stepper(config, network, layout, ranks)
    if checkpoint and checkpoint.manifest.progress:
        stepper.restore(checkpoint, checkpoint.manifest.progress.updates)
    elif stored:
        stepper.start_from(stored.weights)
    return stepper


def _check_visible(checkpoint: Bundle, ranks: Ranks) -> None:
    if not checkpoint.path.is_dir():
        raise FmengineError(f"Rank {ranks.rank} cannot see {checkpoint.path}. Put output_dir on a shared file system.")


def _resolved(config: Config, own: nn.Module | None) -> Config:
    """As it is stored: with paths that work from any folder, and no U-Net settings beside a user's network."""
    if own is None and config.model.kind == "own":
        raise FmengineError("model.kind=own needs a module: call fmengine.training.train(config, network=module).")
    if own is not None and config.precision == "fp8":
        raise FmengineError("precision=fp8 needs our U-Net. Set precision=bf16.")
    condition = config.model.model_dump(include={"num_classes", "low_resolution_size"})
    paths = {name: _absolute(getattr(config.data, name)) for name in ("path", "held_out_path")}
    return config.model_copy(
        update={
            "output_dir": _absolute(config.output_dir),
            "data": config.data.model_copy(update=paths),
            "model": config.model if own is None else ModelConfig(kind="own", **condition),
        }
    )


def _absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().absolute())


def _describe(config: Config, parameters: int, layout: Layout, ranks: Ranks, start: int) -> str:
    if start == config.train.steps:
        return f"{config.output_dir} has finished its {start} steps. Raise train.steps to go on."
    precision = "fp8" if config.precision == "fp8" else "fp32" if layout.dtype == torch.float32 else "bf16"
    return (
        f"{f'Resuming at step {start} in' if start else 'Training into'} {config.output_dir}\n"
        f"{parameters:,} parameters, {precision}, ZeRO {layout.stage}, {ranks.world_size} × {ranks.device.type}, "
        f"batch {config.train.batch_size} as {layout.accumulation} × {layout.micro_batch} a device"
    )
