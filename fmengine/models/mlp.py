"""The network of the paper's 2-D example."""

import torch
from torch import Tensor, nn

from fmengine.errors import FmengineError
from fmengine.models.layers import sinusoid

TIME_FEATURES = 32
# A field on the plane is smooth in t: ADM's 1,000 radians would only give a solver ripples to resolve.
TIME_SCALE = 10.0


class MLP(nn.Module):
    """`depth` hidden layers of `width` units, on a point and the sinusoid of its time."""

    def __init__(self, dimensions: int, width: int, depth: int) -> None:
        super().__init__()
        self.stem = nn.Linear(dimensions + TIME_FEATURES, width)
        self.layers = nn.Sequential()
        for outputs in [width] * (depth - 1) + [dimensions]:
            self.layers.extend([nn.SiLU(), nn.Linear(width, outputs)])

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        if cond is not None:
            raise FmengineError("The MLP is unconditional; call it without cond.")
        features = torch.cat([x, sinusoid(t * TIME_SCALE, TIME_FEATURES)], dim=1)
        out = self.layers(self.stem(features.to(next(self.parameters()).dtype)))
        return out.to(torch.promote_types(out.dtype, torch.float32))
