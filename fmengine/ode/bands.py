"""An image as bands of colour and frequency, which a fitted solver weighs apart.

Were the data Gaussian, each of its principal components would follow a curve of its own, set by its variance: coarse
brightness turns early, and fine colour late. For images those components are nearly cosines times colour axes.
"""

import math

import pydantic
import torch
from torch import Tensor

from fmengine.errors import FmengineError

_MOST_COLOURS = 4  # further axes share the last one's bands


class Bands(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    colours: list[list[float]] = pydantic.Field(min_length=1)
    """Orthonormal axes of the channels, the widest first."""
    edges: list[float]
    """The frequencies at which rings meet, in half cycles a pixel."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> "Bands":
        if any(len(axis) != len(self.colours) for axis in self.colours) or self.edges != sorted(self.edges):
            raise ValueError("colours must be square, and edges must rise")
        return self

    @property
    def count(self) -> int:
        return min(len(self.colours), _MOST_COLOURS) * (len(self.edges) + 1)


class Basis:
    """Samples [N, ...] to coefficients [N, colours, places] and back. Without bands, a sample is its coefficients."""

    def __init__(self, bands: Bands | None, like: Tensor) -> None:
        self.bands, self._shape = bands, like.shape[1:]
        self.band = like.new_zeros(1, self._shape.numel(), dtype=torch.int64)
        """[colours, places]: each coefficient's."""
        self.count = bands.count if bands else 1
        if bands is None:
            return
        if len(self._shape) != 3 or self._shape[0] != len(bands.colours):
            raise FmengineError(f"This solver was fitted to [N, {len(bands.colours)}, H, W], not {list(like.shape)}.")
        channels, height, width = self._shape
        ring = torch.bucketize(_frequencies(height, width), torch.tensor(bands.edges, dtype=torch.float64))
        colour = torch.arange(channels).clamp(max=_MOST_COLOURS - 1)
        self.band = (colour[:, None] * (len(bands.edges) + 1) + ring).to(like.device)
        # In float64, which neither TF32 nor autocast rounds. Beside a network's work it is still next to nothing.
        matrices = torch.tensor(bands.colours, dtype=torch.float64), _cosines(height), _cosines(width)
        self.colours, self._down, self._across = (matrix.to(like.device) for matrix in matrices)

    def split(self, x: Tensor) -> Tensor:
        if self.bands is None:
            return x.reshape(len(x), 1, -1)
        return (self.colours @ (self._down @ x.double() @ self._across.T).flatten(2)).to(x.dtype)

    def join(self, coefficients: Tensor) -> Tensor:
        if self.bands is None:
            return coefficients.reshape(-1, *self._shape)
        waves = (self.colours.T @ coefficients.double()).view(-1, *self._shape)
        return (self._down.T @ waves @ self._across).to(coefficients.dtype)

    def weigh(self, terms: Tensor, weights: Tensor) -> Tensor:
        """The samples that coefficients [terms, N, colours, places] add up to, with weights [terms, bands]."""
        return self.join((terms * weights[:, None, self.band]).sum(0))


def _frequencies(height: int, width: int) -> Tensor:
    """Of each place, in half cycles a pixel."""
    down, across = (torch.arange(side, dtype=torch.float64) / side for side in (height, width))
    return torch.hypot(down[:, None], across).flatten()


def _cosines(size: int) -> Tensor:
    """The orthonormal DCT-II, a wave a row."""
    steps = torch.arange(size, dtype=torch.float64)
    waves = torch.cos(math.pi / size * steps[:, None] * (steps + 0.5))
    return waves / waves.norm(dim=1, keepdim=True)
