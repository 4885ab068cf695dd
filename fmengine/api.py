"""The calls that join `training` to `evaluation`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from fmengine.config import Config
from fmengine.evaluation.monitor import Monitor
from fmengine.training import TrainingDiverged, train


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
