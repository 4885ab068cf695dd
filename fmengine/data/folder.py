"""A data set of image files."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fmengine.data import dali
from fmengine.data.dataset import Dataset, Reader, Samples, spread
from fmengine.data.decode import Unreadable, decode, is_grey, open_image, read_file
from fmengine.data.jpeg import Jpeg, plain_jpeg
from fmengine.data.listing import Names, canonical, classes
from fmengine.data.prefetch import put_rows, upload
from fmengine.data.resize import fit
from fmengine.data.skips import record_skip
from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

_FILES_HASHED = 1024
_BYTES_HASHED_EACH = 16384
_REFUSALS_BEFORE_BLAMING_DALI = 16


class FolderDataset(Dataset):
    def __init__(self, root: Path, names: Names, image_size: int | None, channels: int | None) -> None:
        self._root, self._names = str(root.absolute()), names
        self._readers: dict[torch.device, Reader] = {}
        self.threads = min(2 * len(os.sched_getaffinity(0)), 16)  # each spends part of its time waiting
        super().__init__((channels or 3, image_size or 0, image_size or 0), *classes(names))
        if image_size is None:
            own_channels, side = self._shared_shape()
            self.sample_shape = (channels or own_channels, side, side)

    def __len__(self) -> int:
        return len(self._names)

    def name(self, position: int) -> str:
        return self._names[position]

    def path(self, position: int) -> str:
        return f"{self._root}/{self._names[position]}"

    def source_files(self) -> Iterable[str]:
        return map(self.path, range(len(self)))

    def reader(self, device: torch.device) -> Reader:
        if device not in self._readers:  # a DALI pipeline is costly to build
            self._readers[device] = _FolderReader(self, device).read
        return self._readers[device]

    def skip(self, position: int, reason: Unreadable) -> None:
        if not os.path.isdir(self._root):
            raise FmengineError(f"{self._root} has gone. Mount it or put it back, then run again.")
        record_skip(self.skipped, self._names[position], str(reason), len(self))

    def _content(self) -> Iterator[bytes]:
        """Every name, and a piece of some of the files: opening a million would take minutes on a shared disk."""
        for name in self._names:
            yield canonical(name).encode(errors="surrogateescape") + b"\0"
        with ThreadPoolExecutor(self.threads) as pool:
            yield from pool.map(self._piece, spread(len(self), _FILES_HASHED))

    def _piece(self, position: int) -> bytes:
        try:
            return read_file(self.path(position), _BYTES_HASHED_EACH)
        except Unreadable:
            return b""

    def _shared_shape(self) -> tuple[int, int]:
        """The channels and side of a folder of equal squares."""
        size, all_grey = None, True
        for position in range(len(self)):
            try:
                image = open_image(read_file(self.path(position)))
            except Unreadable as reason:
                self.skip(position, reason)
                continue
            size, all_grey = size or image.size, all_grey and is_grey(image)
            if image.size != (size[0], size[0]):
                raise FmengineError(
                    f"The images in {self._root} are not all one square size ({self.name(position)!r} is "
                    f"{image.width}×{image.height}). Choose a size with `fmengine prepare --size N`."
                )
        assert size is not None  # skip() raises when no file is left
        return 1 if all_grey else 3, size[0]


class _FolderReader:
    def __init__(self, dataset: FolderDataset, device: torch.device) -> None:
        self._dataset, self._device = dataset, device
        self._jpegs = dali.JpegDecoder(dataset.sample_shape, device, dataset.threads) if dali.is_installed() else None
        self._refused_by_dali: set[int] = set()
        self._decoded_by_dali = 0
        if self._jpegs is None and device.type == "cuda":
            log.warning("DALI is not installed, so Pillow decodes the images on the CPU.")

    def read(self, positions: np.ndarray) -> Samples:
        channels, height, width = self._dataset.sample_shape
        x = torch.empty((len(positions), height, width, channels), dtype=torch.uint8, device=self._device)
        readable = np.zeros(len(positions), bool)
        for rows, images in self._decode(dict(enumerate(positions.tolist()))):
            put_rows(x, np.array(rows), images)
            readable[rows] = True
        return Samples(x, readable)

    def _decode(self, positions: dict[int, int]) -> Iterator[tuple[list[int], Tensor]]:
        """Some rows and their images at a time. `positions` maps each row to its place in the data set."""
        decoded: dict[int, np.ndarray] = {}
        waiting: dict[int, Jpeg] = {}
        pixels = 0
        for row, position in positions.items():
            item = self._load(position)
            if isinstance(item, np.ndarray):
                decoded[row] = item
            elif item is not None and self._jpegs is not None:
                waiting[row], pixels = item, pixels + item.width * item.height
                if len(waiting) == self._jpegs.most_images or pixels >= self._jpegs.most_pixels:
                    yield from self._decode_jpegs(waiting, positions)
                    waiting, pixels = {}, 0
        if waiting:
            yield from self._decode_jpegs(waiting, positions)
        if decoded:
            yield list(decoded), upload(np.concatenate(list(decoded.values())), self._device)

    def _load(self, position: int) -> Jpeg | np.ndarray | None:
        """A JPEG for DALI, or a finished image [1, H, W, C], or None if the file is unreadable."""
        try:
            data = read_file(self._dataset.path(position))
            if self._jpegs is not None and position not in self._refused_by_dali and (jpeg := plain_jpeg(data)):
                return jpeg
            return fit(decode(open_image(data))[None], self._dataset.sample_shape)
        except Unreadable as reason:
            self._dataset.skip(position, reason)
            return None

    def _decode_jpegs(self, jpegs: dict[int, Jpeg], positions: dict[int, int]) -> Iterator[tuple[list[int], Tensor]]:
        assert self._jpegs is not None
        try:
            yield list(jpegs), self._jpegs.decode(list(jpegs.values()))
            self._decoded_by_dali += len(jpegs)
        except dali.DecodeFailed as failure:
            if len(jpegs) > 1:  # find the culprit, so that the others come out as in any other batch
                for row, jpeg in jpegs.items():
                    yield from self._decode_jpegs({row: jpeg}, positions)
                return
            (row,) = jpegs
            self._refused_by_dali.add(positions[row])
            if len(self._refused_by_dali) > self._decoded_by_dali + _REFUSALS_BEFORE_BLAMING_DALI:
                raise dali.broken(failure) from None
            yield from self._decode({row: positions[row]})
