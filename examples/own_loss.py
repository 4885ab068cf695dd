"""Train with a loss and a callback of your own: `python examples/own_loss.py [KEY=VALUE ...]`."""

import sys

import torch
from torch import Tensor, nn

import fmengine
from fmengine.data import Checkerboard


def weighted_loss(network: nn.Module, x0: Tensor, x1: Tensor, t: Tensor, cond: Tensor | None) -> Tensor:
    """Rectified flow, with more weight near the data, where the board's edges form."""
    x = torch.lerp(x0, x1, t[:, None])
    return 2 * t * (network(x, t) - (x1 - x0)).square().mean(1)


rows: list[dict] = []
settings = ["output_dir=runs/own-loss", "flow.sigma_min=0", "model.channels=64", "train.steps=1000"]
settings += ["train.learning_rate=0.02", *sys.argv[1:]]
fmengine.fit(fmengine.load_config("checkerboard-fast", settings), loss=weighted_loss, callbacks=[rows.append])

samples = torch.from_numpy(fmengine.sample("runs/own-loss", nfe=20).x)
on_board = Checkerboard.log_density(samples).isfinite().float().mean()
print(f"{len(rows)} rows were logged, and {on_board:.0%} of the samples are on the board.")
