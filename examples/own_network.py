"""Train, sample and score a network of your own: `python examples/own_network.py`."""

import torch
from torch import Tensor, nn

import fmengine
from fmengine.data import Checkerboard


class Network(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        hidden = [layer for _ in range(3) for layer in (nn.SiLU(), nn.Linear(width, width))]
        self.layers = nn.Sequential(nn.Linear(2 + 8, width), *hidden, nn.SiLU(), nn.Linear(width, 2))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        # On a GPU a layer rounds its input to bf16, which would merge nearby times. Their waves stay apart.
        angles = t[:, None] * 2 ** torch.arange(4, device=t.device)
        return self.layers(torch.cat([x, angles.sin(), angles.cos()], dim=1))


# For images, start from "tiny-fast" and set data.path and data.image_size; x is then [N, C, H, W].
settings = ["output_dir=runs/own", "train.steps=1000", "train.learning_rate=0.01", "eval.grid_images=0"]
fmengine.fit(fmengine.load_config("checkerboard-fast", settings), network=Network())

field = fmengine.load("runs/own", device="cpu", network=Network())
samples = fmengine.solve(field, torch.randn(1000, 2), solver="multistep", nfe=20).x
log_prob = fmengine.log_likelihood(field, samples[:100], trace="exact").log_prob

print(f"on the board: {Checkerboard.log_density(samples).isfinite().float().mean():.2f}")
print(f"mean log p: {log_prob.mean():.2f} (the board's own is -2.08)")
