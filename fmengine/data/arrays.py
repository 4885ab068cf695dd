"""Images and tables held in arrays: in memory, or in .npy and .npz files, which are mapped and never unpickled."""

import contextlib
import math
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
import torch

from fmengine.data.dataset import PIXELS, Dataset, Reader, ReadRequest, Rows, spread, upload
from fmengine.data.labels import (
    NO_LABELS,
    Labels,
    SplitChoice,
    distinct,
    from_values,
    ignored,
    named,
    parse_split,
    printable,
)
from fmengine.errors import FmengineError
from fmengine.resize import can_convert, fit

IMAGES, LABELS = "images.npy", "labels.npy"
# In order of preference, once any split is taken out of the name. ADM's files have arr_0 and arr_1.
SAMPLE_KEYS = ("images", "arr_0", "x", "image", "imgs", "img", "data")
LABEL_KEYS = ("labels", "arr_1", "y", "label", "targets")

_LARGE_BYTES = 256 * 2**20
_SAMPLES_HASHED_IF_LARGE = 2048
_BYTES_GATHERED_AT_ONCE = 16 * 2**20
_MOST_UNPACKED_IN_MEMORY = 128 * 2**20


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    dtype: np.dtype
    view: Callable[[], np.ndarray]
    """The whole array, read-only. Dropping the view unmaps it, which keeps resident memory flat."""

    @classmethod
    def of(cls, array: np.ndarray) -> "StoredArray":
        return cls(array.shape, array.dtype, lambda: array)


class Shard(NamedTuple):
    """One file's samples and labels, as it stores them."""

    file: Path | None
    samples: StoredArray
    labels: StoredArray | None = None
    axes: str | None = None
    """If the format settles them."""
    class_names: tuple[str, ...] = ()


class ArrayDataset(Dataset):
    def __init__(self, shards: Sequence[Shard], request: ReadRequest) -> None:
        first = shards[0]
        self._files = [str(shard.file) for shard in shards if shard.file]
        source = first.file or "The array"
        for shard in shards:
            if 0 in shard.samples.shape:
                raise FmengineError(f"{shard.file or source} holds no samples: its shape is {shard.samples.shape}.")
            if shard.samples.shape[1:] != first.samples.shape[1:]:
                raise FmengineError(f"{first.file} and {shard.file} hold images of two sizes. Keep them apart.")
        axes = first.axes or axis_order(first.samples.shape, request, source)
        self._arrays = [_view_channels_last(shard.samples, axes) for shard in shards]
        self._stored_shape, dtype = self._arrays[0].shape[1:], first.samples.dtype.newbyteorder("=")
        self._ends = np.cumsum([array.shape[0] for array in self._arrays])
        self._bytes_each = math.prod(self._stored_shape) * dtype.itemsize
        if len(self) * self._bytes_each > _LARGE_BYTES:
            self.threads = 4  # it may not be in memory yet, and a disk serves several page faults at once
        shape = shape_asked(self._stored_shape, dtype, request, source)
        axes = "HWC" if axes == "HW" and shape[0] > 1 else axes
        super().__init__(shape, _labels(shards, request), dtype, axes, bool(request.deep))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def reader(self, device: torch.device) -> Reader:
        def fit_to(values: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(values) if values.ndim == 2 else fit(values, self.sample_shape)

        def read(positions: np.ndarray) -> Rows:
            pieces = [fit_to(values) for values in self._gather_pieces(positions)]
            values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            return Rows(upload(self.for_batch(values, positions), device), np.ones(len(positions), bool))

        return read

    def source_files(self) -> Iterable[str]:
        return self._files

    def _content(self) -> Iterator[bytes]:
        if self.dtype != PIXELS:
            yield self.dtype.name.encode()
        whole = len(self) * self._bytes_each <= _LARGE_BYTES
        for values in self._gather_pieces(spread(len(self), len(self) if whole else _SAMPLES_HASHED_IF_LARGE)):
            yield values.tobytes()

    def _gather_pieces(self, positions: np.ndarray) -> Iterator[np.ndarray]:
        """A few at a time, since stored images may be far larger than the ones wanted."""
        count = max(1, _BYTES_GATHERED_AT_ONCE // self._bytes_each)
        for first in range(0, len(positions), count):
            yield self._gather(positions[first : first + count])

    def _gather(self, positions: np.ndarray) -> np.ndarray:
        if len(self._arrays) == 1:
            return self._arrays[0].view()[positions].astype(self.dtype, copy=False)
        values = np.empty((len(positions), *self._stored_shape), self.dtype)
        owners = np.searchsorted(self._ends, positions, side="right")
        for owner in np.unique(owners):
            rows, stored = owners == owner, self._arrays[owner].view()
            values[rows] = stored[positions[rows] - self._ends[owner] + len(stored)]
        return values


def axis_order(shape: tuple[int, ...], request: ReadRequest, source: object) -> str:
    """What the axes after the first are: HWC, CHW, HW or D."""
    shape = (*shape, 1) if len(shape) == 1 else shape
    if len(shape) not in (2, 3, 4):
        raise FmengineError(
            f"{source} has shape {shape}. Save a table as [N, D], and images as [N, H, W, C] or [N, C, H, W]."
        )
    if "axes" in request.suggested:
        with contextlib.suppress(FmengineError):
            return _order_that_fits(shape, request) or _evident_order(shape, source)
    if (asked := request.axes) is None:
        return _evident_order(shape, source)
    if len(asked) != len(shape) - 1:
        raise FmengineError(f"{source} has shape {shape}, which is not [N, {', '.join(asked)}]. Change data.axes.")
    return asked


def _order_that_fits(shape: tuple[int, ...], request: ReadRequest) -> str | None:
    """The one that gives the channels asked for, or else the sides."""
    if len(shape) != 4:
        return "HW" if shape[1:] == request.sides and request.channels in (None, 1) else None
    first = (shape[1] == request.channels, shape[2:] == request.sides)
    last = (shape[3] == request.channels, shape[1:3] == request.sides)
    return None if first == last else "CHW" if first > last else "HWC"


def _evident_order(shape: tuple[int, ...], source: object) -> str:
    if len(shape) == 2:
        return "D"
    if len(shape) == 3:
        if shape[0] != 3 and shape[2] not in (1, 3, 4):
            return "HW"
        raise FmengineError(
            f"{source} has shape {shape}, which may be one colour image or several grey ones. If it is [N, H, W], "
            "set data.axes=HW; if not, save it as [N, H, W, C] or [N, C, H, W]."
        )
    _, first, middle, last = shape
    if (first in (1, 3)) != (last in (1, 3)):
        return "HWC" if last in (1, 3) else "CHW"
    for axes, end, other_end in (("CHW", first, last), ("HWC", last, first)):
        if end < middle and (2 * end <= other_end or middle == other_end):
            return axes
    raise FmengineError(
        f"{source} has shape {shape}, which does not say where the channels are. "
        "Set data.axes=HWC if it is [N, H, W, C], or data.axes=CHW if it is [N, C, H, W]."
    )


def channels_last(values: np.ndarray, axes: str) -> np.ndarray:
    """Of N samples. Those that are one number each make a table of one column."""
    if axes == "HW" or values.ndim == 1:
        return values[..., None]
    return np.moveaxis(values, -3, -1) if axes == "CHW" else values


def shape_asked(stored: tuple[int, ...], dtype: np.dtype, request: ReadRequest, source: object) -> tuple[int, ...]:
    """The `sample_shape` that samples stored as (H, W, C) or (D,) get, if they can be read as asked."""
    *sides, channels = stored
    if dtype.kind not in "biuf":
        raise FmengineError(f"{source} holds {dtype} values. Save real numbers, such as float32 or uint8.")
    if not sides and request.deep is False:
        raise FmengineError(
            f"{source} is a table of {channels:,} columns, where images are needed. "
            "Save images as [N, H, W, C] or [N, C, H, W]."
        )
    if dtype != PIXELS and request.deep is False:
        raise FmengineError(
            f"{source} holds {dtype} values, where 8-bit pixels are needed. Scale them to 0..255 and save them as "
            "uint8, or train on them as they are with `fmengine train --data`."
        )
    if dtype != PIXELS or not sides or request.deep or channels not in (1, 3):
        request = request.for_deep_data()
    wanted = request.channels or channels
    if wanted != channels and not (sides and can_convert(channels, wanted, dtype)):
        raise FmengineError(
            f"{source} has {channels:,} {'channels' if sides else 'columns'}, but {wanted:,} were asked for. "
            "Give data that has as many, or change data.channels."
        )
    return (wanted, *(request.sides or sides)) if sides else (wanted,)


def _view_channels_last(array: StoredArray, axes: str) -> StoredArray:
    return replace(array, shape=channels_last(array.view(), axes).shape, view=lambda: channels_last(array.view(), axes))


def _labels(shards: Sequence[Shard], request: ReadRequest) -> Labels:
    parts, class_names = [], shards[0].class_names
    for file, samples, labels, *_ in shards:
        if labels is None:
            return NO_LABELS
        if labels.shape[:1] != samples.shape[:1]:
            raise FmengineError(
                f"{file or 'The data'} has {samples.shape[0]:,} samples but labels of shape {labels.shape}. "
                "Give one for each."
            )
        parts.append(labels.view())
    if request.as_version_1 and parts[0].dtype.kind in "SU":
        return ignored(shards[0].file)
    found = from_values(np.concatenate(parts), shards[0].file or "the data")
    if found.numbers is None or found.names or not class_names:
        return found
    if found.numbers.max() >= len(class_names):
        raise FmengineError(f"{shards[0].file} has more labels than class names. Save it with a name for each.")
    if request.as_version_1:
        return Labels(found.numbers, tuple(map(printable, class_names)))
    return named(found.numbers, class_names)


def read_npy(file: Path, choice: SplitChoice) -> Shard:
    choice.among([None], file)
    labels = file.with_name(LABELS)
    return Shard(file, _open_npy(file), _open_npy(labels) if file.name == IMAGES and labels.exists() else None)


def read_npz(file: Path, request: ReadRequest) -> Shard:
    keys = npz_keys(file)
    samples = _by_split(keys, (*SAMPLE_KEYS, "")) or ({None: keys[0]} if len(keys) == 1 else {})
    if not samples:
        raise FmengineError(f"{file} holds {keys}, and none is called `images` or `arr_0`. Save it under one of those.")
    split = request.split.among(samples, file)
    label_key = _by_split([key for key in keys if key != samples[split]], LABEL_KEYS).get(split)
    shard = Shard(file, open_npz(file, samples[split]), open_npz(file, label_key) if label_key else None)
    if "class_names" in keys and not request.as_version_1:
        with contextlib.suppress(FmengineError):  # pickled names are no reason to refuse the images
            names = open_npz(file, "class_names").view().ravel().tolist()
            texts = [name.decode(errors="surrogateescape") if isinstance(name, bytes) else name for name in names]
            return shard._replace(class_names=tuple(distinct(texts)))
    return shard


def _by_split(keys: list[str], names: tuple[str, ...]) -> dict[str | None, str]:
    parsed = {key: parse_split(key) for key in keys}
    return {split: key for name in reversed(names) for key, (split, rest) in parsed.items() if rest == name}


def _open_npy(path: Path) -> StoredArray:
    return _map(path.open("rb"), str(path))


def npz_keys(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def open_npz(path: Path, key: str) -> StoredArray:
    name = f"{path} ({key})"
    with path.open("rb") as file, zipfile.ZipFile(file) as archive, archive.open(f"{key}.npy") as stream:
        member = archive.getinfo(f"{key}.npy")
        if member.file_size <= _MOST_UNPACKED_IN_MEMORY:
            _read_header(stream, name)
            stream.seek(0)
            return StoredArray.of(np.lib.format.read_array(stream, allow_pickle=False))
        if member.compress_type != zipfile.ZIP_STORED:
            return _map(unpack(stream, name), name)
        whole = path.open("rb")
        whole.seek(file.tell())  # opening the member has left the file at its first byte
    return _map(whole, name)


def _read_header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype]:
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise FmengineError(f"{name} holds Python objects, and loading them could run code. Save a numeric array.")
    return shape, "F" if fortran else "C", dtype


def _map(file: IO[bytes], name: str) -> StoredArray:
    """Takes over `file`, which stands at the start of an array.

    `np.load` maps only a whole named file: given an .npz it ignores `mmap_mode` and reads the array into memory.
    """

    def view() -> np.ndarray:
        if os.fstat(file.fileno()).st_size < offset + math.prod(shape) * dtype.itemsize:
            raise FmengineError(f"{name} is cut short: it cannot hold an array of shape {shape}. Copy it again.")
        return np.asarray(np.memmap(file, dtype, "r", offset, shape, order))

    weakref.finalize(view, file.close)
    shape, order, dtype = _read_header(file, name)
    offset = file.tell()
    view()
    return StoredArray(shape, dtype, view)


def unpack(stream: IO[bytes], name: str, file: IO[bytes] | None = None) -> IO[bytes]:
    """Onto the end of a nameless file, which the system frees however the process ends. It is left at the new part."""
    file = file or tempfile.TemporaryFile()  # noqa: SIM115
    start = file.seek(0, os.SEEK_END)
    try:
        shutil.copyfileobj(stream, file, 2**20)
        file.seek(start)
    except OSError as error:
        if error.errno is None:  # the stream's own complaint
            raise
        raise FmengineError(
            f"Cannot unpack {name} into {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a disk with room."
        ) from None
    return file
