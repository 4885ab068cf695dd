"""A DeepSpeed engine whose every risky default has been set on purpose."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.training.optimizers import optimizer_class, optimizer_options, parameter_groups
from fmengine.training.sizing import Layout

Engine = Any  # deepspeed.DeepSpeedEngine, which is imported only when one starts

_BUCKET_ELEMENTS = 25_000_000  # 100 MB in float32: large enough to fill a link, small enough to overlap


def start_engine(config: Config, network: nn.Module, layout: Layout) -> Engine:
    import deepspeed

    # Its first start on a CPU would spend 40 s compiling a shared-memory collective that only inference uses.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    # Stage 3 calls collectives by names that torch has deprecated, and would be told so at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints memory reports whatever its log level
            engine, *_ = deepspeed.initialize(
                model=network,
                model_parameters=parameter_groups(config, network),
                optimizer=lambda groups: optimizer_class(config)(groups, **optimizer_options(config)),
                config=merged(_settings(config, layout), config.deepspeed),
            )
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise FmengineError(f"Bad config: DeepSpeed refuses its setting {key}: {problem['msg']}") from None
    return engine


def stop_engine(engine: Engine) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        engine.destroy()


@contextlib.contextmanager
def tuned_backends(config: Config) -> Iterator[None]:
    """Let cuDNN time its algorithms, or hold every op to a repeatable one."""
    before = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    torch.backends.cudnn.benchmark = not config.deterministic
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before[0]
        if config.deterministic:
            torch.use_deterministic_algorithms(before[1])


def merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    result = ours | theirs
    for key in ours.keys() & theirs.keys():
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            result[key] = merged(ours[key], theirs[key])
    return result


def _settings(config: Config, layout: Layout) -> dict[str, Any]:
    in_bf16, own = layout.dtype == torch.bfloat16, config.model.kind == "own"
    return {
        "log_level": "error",
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.accumulation,
        "gradient_clipping": config.train.max_gradient_norm or 0.0,  # DeepSpeed's default is 1
        "bf16": {"enabled": in_bf16 and not own, "check_grad_overflow": True, "immediate_grad_update": True},
        # bf16 mode casts every parameter and no input, which only our networks are written for.
        "torch_autocast": {"enabled": in_bf16 and own, "dtype": "bfloat16", "lower_precision_safe_modules": []},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},  # it waits for the device at every micro-batch
        "zero_allow_untested_optimizer": True,  # our Muon
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": layout.stage,
            "reduce_bucket_size": _BUCKET_ELEMENTS,
            # Stage 1 reduces once, after the last backward pass; staging its gradients would only copy them.
            "overlap_comm": layout.stage > 1,
            "contiguous_gradients": layout.stage > 1,
        },
    }
