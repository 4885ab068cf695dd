"""A data set held in one or more uint8 arrays."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fmengine.data.dataset import Dataset, Reader, Samples, spread
from fmengine.data.npy import StoredArray
from fmengine.data.prefetch import upload
from fmengine.data.resize import fit
from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

_LARGE_BYTES = 256 * 2**20
_IMAGES_HASHED_IF_LARGE = 2048
_BYTES_GATHERED_AT_ONCE = 16 * 2**20


@dataclass(frozen=True)
class Shard:
    """One file's images, as uint8 NHWC, and its labels."""

    file: Path
    images: StoredArray
    labels: np.ndarray | None

    @classmethod
    def checked(cls, file: Path, images: StoredArray, labels: StoredArray | None) -> "Shard":
        images = _as_nhwc(images, file)
        return cls(file, images, None if labels is None else _as_labels(labels.view(), images.shape[0], file))


class ArrayDataset(Dataset):
    def __init__(
        self, shards: Sequence[Shard], image_size: int | None, channels: int | None, class_names: tuple[str, ...] = ()
    ) -> None:
        self._shards = shards
        self._stored_shape = height, width, own_channels = shards[0].images.shape[1:]
        for shard in shards:
            if shard.images.shape[1:] != self._stored_shape:
                raise FmengineError(f"{shards[0].file} and {shard.file} hold images of two sizes. Keep them apart.")
        self._ends = np.cumsum([shard.images.shape[0] for shard in shards])
        self._bytes_each = height * width * own_channels
        if len(self) * self._bytes_each > _LARGE_BYTES:
            self.threads = 4  # it may not be in memory yet, and a disk serves several page faults at once
        labels = [shard.labels for shard in shards if shard.labels is not None]
        super().__init__(
            (channels or own_channels, image_size or height, image_size or width),
            np.concatenate(labels) if len(labels) == len(shards) else None,
            class_names,
        )

    def __len__(self) -> int:
        return int(self._ends[-1])

    def reader(self, device: torch.device) -> Reader:
        def read(positions: np.ndarray) -> Samples:
            pieces = [fit(images, self.sample_shape) for images in self._gather_pieces(positions)]
            images = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            return Samples(upload(images, device), np.ones(len(positions), bool))

        return read

    def source_files(self) -> Iterable[str]:
        return [str(shard.file) for shard in self._shards]

    def _content(self) -> Iterator[bytes]:
        whole = len(self) * self._bytes_each <= _LARGE_BYTES
        for images in self._gather_pieces(spread(len(self), len(self) if whole else _IMAGES_HASHED_IF_LARGE)):
            yield images.tobytes()

    def _gather_pieces(self, positions: np.ndarray) -> Iterator[np.ndarray]:
        """A few at a time, since stored images may be far larger than the ones wanted."""
        count = max(1, _BYTES_GATHERED_AT_ONCE // self._bytes_each)
        for first in range(0, len(positions), count):
            yield self._gather(positions[first : first + count])

    def _gather(self, positions: np.ndarray) -> np.ndarray:
        if len(self._shards) == 1:
            return self._shards[0].images.view()[positions]
        images = np.empty((len(positions), *self._stored_shape), np.uint8)
        owners = np.searchsorted(self._ends, positions, side="right")
        for owner in np.unique(owners):
            rows, stored = owners == owner, self._shards[owner].images.view()
            images[rows] = stored[positions[rows] - self._ends[owner] + len(stored)]
        return images


def _as_nhwc(array: StoredArray, file: Path) -> StoredArray:
    if array.dtype != np.uint8:
        raise FmengineError(
            f"{file} holds {array.dtype} values, whose range is unknown. "
            "Scale the pixels to 0..255, round them and save them as uint8."
        )
    shape = array.shape
    if 0 in shape:
        raise FmengineError(f"{file} holds no images: its shape is {shape}.")
    # A 3-D array with an axis of 3 at either end may just as well be a single colour image.
    if len(shape) == 3 and shape[0] != 3 and shape[2] not in (1, 3, 4):
        return StoredArray((*shape, 1), array.dtype, lambda: array.view()[..., None])
    if len(shape) == 4 and (shape[1] in (1, 3)) != (shape[3] in (1, 3)):
        if shape[3] in (1, 3):
            return array
        return StoredArray((shape[0], *shape[2:], shape[1]), array.dtype, lambda: array.view().transpose(0, 2, 3, 1))
    raise FmengineError(
        f"{file} has shape {shape}, which does not say where the images and channels are. "
        "Save it as [N, H, W, C] or [N, C, H, W], with C = 1 or 3."
    )


def _as_labels(labels: np.ndarray, count: int, file: Path) -> np.ndarray | None:
    if labels.shape[:1] != (count,):
        raise FmengineError(f"{file} has {count:,} images but labels of shape {labels.shape}. Save one for each.")
    if labels.size != count or labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels % 1 == 0)).all():
        log.warning("Ignoring the labels of %s: they are not one whole number, 0 or more, for each image.", file)
        return None
    return labels.reshape(count).astype(np.int64)
