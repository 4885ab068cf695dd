"""The calls that join `training` to `evaluation`."""

import copy
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.evaluation.monitor import Monitor
from fmengine.training import TrainingDiverged, train
from fmengine.training.distill import student_config


def fit(
    config: Config,
    network: nn.Module | None = None,
    dataset: Any = None,
    loss: Callable[..., Tensor] | None = None,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
) -> None:
    """What `fmengine train` does, with any of these of your own.

    `network` is a module called as `network(x, t)` or `network(x, t, cond)`. `dataset` is a tensor, an array or a
    map-style data set, in place of `data.path`. `loss(network, x0, x1, t, cond)` gives one value a sample.
    Each of `callbacks` is called on rank 0 with every row of metrics.
    """
    monitor = Monitor(config, dataset)
    try:
        train(config, monitor, network=network, dataset=dataset, loss=loss, callbacks=callbacks)
    except TrainingDiverged:
        monitor.draw_curves()
        raise
    monitor.draw_curves()


def distill(
    run: str | Path,
    out: str | Path,
    *,
    data: Any = None,
    condition: str | Path | None = None,
    guide: str | Path | None = None,
    guidance: float | None = None,
    guidance_interval: tuple[float, float] | None = None,
    overrides: Sequence[str] | None = None,
    network: nn.Module | None = None,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
) -> Path:
    """What the command does, with its options; `overrides` are its `--set`s. Gives the student's run folder.

    `data` may also be what `fit` takes as its `dataset`. `network` is left as it is.
    """
    if not isinstance(condition, str | Path | None):
        raise FmengineError("condition must be a path, since a resumed run reads it again. Save it with numpy.save.")
    path, dataset = (data, None) if isinstance(data, str | Path) else (None, data)
    given = {"data.path": path, "data.condition_path": condition, "distill.guide": guide, "distill.guidance": guidance}
    given["distill.guidance_interval"] = guidance_interval and json.dumps(guidance_interval)
    settings = [*(f"{key}={value}" for key, value in given.items() if value is not None), *(overrides or [])]
    fit(student_config(run, out, settings), copy.deepcopy(network), dataset, callbacks=callbacks)
    return Path(out).expanduser()
