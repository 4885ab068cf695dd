"""How stored data becomes x1, and how a sample goes back: 8-bit pixels, latents, float fields or table rows.

"Stored" is as a batch holds it: images NHWC and tables [N, D], in the data's own units.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fmengine import rng
from fmengine.config import Config, Encoder, Units
from fmengine.vae import Vae


class Space(ABC):
    name: str
    """What its samples are called, in the plural."""
    file_suffix: str | None = None
    """That of the file that holds one sample, if any does."""
    units: Units | None = None
    encoder: Encoder | None = None

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.decoded_shape = shape
        """(C, H, W) or (D,) of a sample as the user gets it."""
        self.dimensions = math.prod(shape)

    @abstractmethod
    def encode(self, stored: Tensor, keys: Tensor | None = None) -> Tensor:
        """Float32 [N, *shape]. Whole numbers are spread over their bins by `keys`, or stand at the middle without."""

    @abstractmethod
    def decode(self, x: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def log_determinant(self) -> float:
        """log p(stored) − log p(x) for one sample, in nats."""

    @abstractmethod
    def draw(self, stored: Tensor, file: Path, captions: Sequence[str] = ()) -> None:
        """One picture of these samples. `captions` has each one's class."""

    def preview(self, x: Tensor) -> Tensor:
        """Small uint8 NHWC pictures of samples in the flow's units, where they are images."""
        return self.decode(x)

    def as_saved(self, stored: Tensor) -> np.ndarray:
        """In the dtype and axis order of the user's own array."""
        return stored.numpy()

    def save(self, stored: Tensor, file: Path) -> None:
        """One sample, where there is a `file_suffix`."""
        raise NotImplementedError

    def bits_per_dim(self, log_prob: Tensor) -> Tensor:
        """From log p(x) in nats."""
        return -(log_prob + self.log_determinant) / (self.dimensions * math.log(2))


class Pixels(Space):
    """x = (pixel + u − 128)/scale with u in [0, 1), so that a pixel's bin is 1/scale wide."""

    name, file_suffix = "images", ".png"

    def __init__(self, shape: tuple[int, ...], scale: float = 128) -> None:
        super().__init__(shape)
        self.scale = scale

    def encode(self, stored: Tensor, keys: Tensor | None = None) -> Tensor:
        offset = 0.5 if keys is None else rng.uniform(keys, stored.shape[1:])
        return ((stored.float() + offset) / self.scale - 128 / self.scale).permute(0, 3, 1, 2)

    def decode(self, x: Tensor) -> Tensor:
        levels = (x + 128 / self.scale) * self.scale
        return levels.floor().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()

    @property
    def log_determinant(self) -> float:
        return -self.dimensions * math.log(self.scale)

    def draw(self, stored: Tensor, file: Path, captions: Sequence[str] = ()) -> None:
        from fmengine.pictures import draw_grid

        draw_grid(stored, file, captions)

    def save(self, stored: Tensor, file: Path) -> None:
        from PIL import Image

        Image.fromarray(stored.squeeze(2).numpy()).save(file, format="PNG")


class TableRows(Space):
    """x = (value − mean)/std, column by column."""

    name = "rows"
    units: Units

    def __init__(self, shape: tuple[int, ...], units: Units) -> None:
        super().__init__(shape)
        self.units, self._dtype = units, np.dtype(units.dtype)
        self._is_whole = self._dtype.kind != "f"
        self._moments: dict[torch.device, Tensor] = {}

    def encode(self, stored: Tensor, keys: Tensor | None = None) -> Tensor:
        mean, std = self._moments_on(stored.device)
        centred = stored - mean  # in float64: the mean may dwarf the spread
        if self._is_whole and keys is not None:
            centred += rng.uniform(keys, stored.shape[1:]) - 0.5
        return (centred / std).float().movedim(-1, 1)

    def decode(self, x: Tensor) -> Tensor:
        mean, std = self._moments_on(x.device)
        values = torch.addcmul(mean, x.movedim(1, -1).double(), std).contiguous()
        if self._dtype.kind == "b":
            return values.round().clamp(0, 1)
        limits = np.iinfo(self._dtype) if self._is_whole else np.finfo(self._dtype)
        return (values.round() if self._is_whole else values).clamp(float(limits.min), float(limits.max))

    @property
    def log_determinant(self) -> float:
        return -self.dimensions * float(np.log(self.units.std).mean())

    def draw(self, stored: Tensor, file: Path, captions: Sequence[str] = ()) -> None:
        from fmengine.pictures import draw_pairs

        draw_pairs(stored, file, captions)

    def as_saved(self, stored: Tensor) -> np.ndarray:
        return stored.numpy().astype(self._dtype)

    def _moments_on(self, device: torch.device) -> Tensor:
        if device not in self._moments:  # copied once, since a copy from the host waits for the device
            self._moments[device] = torch.tensor([self.units.mean, self.units.std], dtype=torch.float64, device=device)
        return self._moments[device]


class Fields(TableRows):
    """Float or deep images: the same, channel by channel."""

    name, file_suffix = "fields", ".tif"

    def draw(self, stored: Tensor, file: Path, captions: Sequence[str] = ()) -> None:
        from fmengine.pictures import draw_channels

        draw_channels(stored, file, captions)

    def preview(self, x: Tensor) -> Tensor:
        return Pixels(self.shape).decode(x[:, :1] / 3)

    def as_saved(self, stored: Tensor) -> np.ndarray:
        in_order = {"CHW": stored.movedim(-1, 1), "HW": stored.squeeze(-1)}.get(self.units.axes, stored)
        return super().as_saved(in_order.contiguous())

    def save(self, stored: Tensor, file: Path) -> None:
        import tifffile

        values = super().as_saved(stored.squeeze(2))
        colour = "rgb" if self.shape[0] == 3 else "minisblack"
        tifffile.imwrite(file, values, photometric=colour, planarconfig="contig" if values.ndim == 3 else None)


class Latents(Pixels):
    """Pictures by way of a VAE: x is a draw from its posterior, scaled channel by channel as a field is.

    Stored, they are pictures or the rows of a prepared set, whose channels begin with the means and the deviations.
    """

    name = "latents"
    encoder: Encoder

    def __init__(self, shape: tuple[int, ...], units: Units, encoder: Encoder) -> None:
        super().__init__(shape)
        self.encoder, self.decoded_shape = encoder, encoder.picture_shape(*shape[1:])
        self._scaled = TableRows(shape, units)

    @cached_property
    def vae(self) -> Vae:
        """Training on a prepared set does without it."""
        return Vae.of(self.encoder)

    def encode(self, stored: Tensor, keys: Tensor | None = None) -> Tensor:
        """Without `keys`, the posterior's mean."""
        moments = self.vae.moments(stored) if stored.dtype == torch.uint8 else stored
        mean, std = moments.split(self.shape[0], -1)[:2]
        return self._scaled.encode(mean if keys is None else mean.addcmul(std, rng.normal(keys, mean.shape[1:])))

    def decode(self, x: Tensor) -> Tensor:
        return self.vae.pictures(self._scaled.decode(x))

    @property
    def log_determinant(self) -> float:
        """To the VAE's own units. It says nothing of pixels, of which a VAE gives no density."""
        return self._scaled.log_determinant

    def preview(self, x: Tensor) -> Tensor:
        return self.decode(x.cuda() if torch.cuda.is_available() else x).to(x.device)


def space_for(shape: tuple[int, ...], units: Units | None) -> Space:
    if units is None:
        return Pixels(shape)
    return TableRows(shape, units) if len(shape) == 1 else Fields(shape, units)


def space_of(config: Config) -> Space:
    """Until its data has been measured, and for the checkerboard, values count as they are."""
    shape, units = config.sample_shape, config.data.units
    if units is None and config.data.kind == "images":
        return Pixels(shape, config.data.pixel_scale)
    if units is None:
        units = Units(dtype="float32", axes="CHW" if shape[1:] else "D", mean=(0,) * shape[0], std=(1,) * shape[0])
    return Latents(shape, units, config.data.encoder) if units and config.data.encoder else space_for(shape, units)
