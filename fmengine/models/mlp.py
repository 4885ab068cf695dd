"""The network for points and table rows."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fmengine.config import ModelConfig
from fmengine.flow import Condition
from fmengine.models.layers import sinusoid

TIME_FEATURES = 32


class MLP(nn.Module):
    """`model.blocks` hidden layers of `model.channels` units, on a point, its time and its condition."""

    bias_beside_labels = "stem.bias"

    def __init__(self, model: ModelConfig, dimensions: int, condition: Condition) -> None:
        super().__init__()
        self.model, self.condition, width = model, condition, model.channels
        self.stem = nn.Linear(dimensions + TIME_FEATURES, width)
        self.layers = nn.Sequential()
        for outputs in [width] * (model.blocks - 1) + [dimensions]:
            self.layers.extend([nn.SiLU(), nn.Linear(width, outputs)])
        self.labels = condition.embedding(width)

    @property
    def head(self) -> nn.Module:
        return self.layers[-1]

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        self.condition.check(x, cond)
        features = torch.cat([x, sinusoid(t * self.model.time_scale, TIME_FEATURES)], dim=1)
        h = self.stem(features.to(next(self.parameters()).dtype))
        if self.labels is not None:
            h = h + self.labels(self.condition.embedded(cond, t, h.dtype))
        recompute = self.model.activation_checkpointing and torch.is_grad_enabled()
        out = checkpoint(self._hidden, h, use_reentrant=False) if recompute else self._hidden(h)
        return out.to(torch.promote_types(out.dtype, torch.float32))

    def _hidden(self, h: Tensor) -> Tensor:
        for layer in self.layers:
            h = layer(h)
            if self.model.dropout and isinstance(layer, nn.SiLU):
                h = F.dropout(h, self.model.dropout, self.training)
        return h
