"""What every source of samples offers, whatever its format, and two sources read side by side."""

import copy
import hashlib
import json
import logging
import posixpath
import re
import threading
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fmengine.config import Encoder
from fmengine.data.labels import NO_LABELS, Labels, SplitChoice, by_number, canonical
from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

PIXELS = np.dtype(np.uint8)
MOST_UNREADABLE_SHARE = 0.01
UNREADABLE_ALWAYS_ALLOWED = 10  # so that one bad file among fifty does not count as 2%

_NAMES_CHECKED = 10_000
_skipping = threading.Lock()


@dataclass(frozen=True)
class ReadRequest:
    """How a source is to be read: `open_dataset`'s arguments, checked."""

    sides: tuple[int, int] | None
    channels: int | None
    split: SplitChoice
    convert_profiles: bool
    as_version_1: bool
    axes: str | None
    deep: bool | None
    suggested: frozenset[str]

    def for_deep_data(self) -> Self:
        """A preset's size and channels are for pictures."""
        sides = None if "image_size" in self.suggested else self.sides
        return replace(self, sides=sides, channels=None if "channels" in self.suggested else self.channels)


class Rows(NamedTuple):
    x: Tensor
    """One row for each position asked for, on the reader's device."""
    readable: np.ndarray
    """False where the file could not be read; that row is undefined."""
    condition: Tensor | None = None


Reader = Callable[[np.ndarray], Rows]


class Dataset(ABC):
    """Samples at positions 0 to len − 1. Read them with `training_batches` or `read_batches`."""

    path: Path | None = None
    """The file or folder that it was opened from."""
    threads = 1
    """How many batches are worth reading at once."""
    costly = False
    """Whether each sample has to be decoded or computed, rather than copied."""
    conditions: "Dataset | None" = None
    """Of a `paired` data set, the second."""
    left_out: tuple[str, ...] = ()
    """Of a prepared set, the files of its source that have no row."""
    encoder: Encoder | None = None
    """Of a set of latents, their VAE."""
    _original: "Dataset | None" = None

    def __init__(
        self,
        sample_shape: tuple[int, ...],
        labels: Labels = NO_LABELS,
        dtype: np.dtype = PIXELS,
        axes: str = "HWC",
        deep: bool = False,
    ) -> None:
        self.sample_shape = sample_shape
        """(C, H, W), or (D,) for a table."""
        self.dtype, self.axes = dtype, axes
        """As the source has them. The axes are HWC, CHW, HW or D."""
        self.deep = deep or dtype != PIXELS or len(sample_shape) == 1
        """Whether batches hold floats in the data's own units, rather than 8-bit pixels."""
        self.labels, self.class_names, self.why_unlabelled = labels
        self.skipped: MutableMapping[str, str] = {}
        """The unreadable files that this process has met, each with the reason."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def reader(self, device: torch.device) -> Reader:
        """A function from positions to samples, which several threads may call at once."""

    @abstractmethod
    def _content(self) -> Iterator[bytes]:
        """What the fingerprint covers, besides the shape and the labels."""

    @property
    def num_classes(self) -> int | None:
        return None if self.labels is None else len(self.class_names) or int(self.labels.max()) + 1

    @property
    def has_file_names(self) -> bool:
        """Whether `name` gives names that somebody chose, rather than numbers in a file."""
        return False

    def name(self, position: int) -> str | None:
        """The sample's file, relative to the folder or archive, with #number if it holds several images."""
        return None

    def source_files(self) -> Iterable[str]:
        """The paths of the files that hold the samples."""
        return ()

    def release(self, position: int) -> None:  # noqa: B027
        """The samples before `position` will not be read again, so what was unpacked for them can go."""

    def mirrored(self, x: Tensor) -> Tensor:
        """A batch of its images, left for right."""
        return x.flip(2)

    def typical(self, x: Tensor) -> Tensor:
        """Values with the mean and spread of those that training draws from a batch."""
        return x

    def relabelled(self, labels: np.ndarray | None, class_names: tuple[str, ...] = ()) -> Self:
        """The same samples and fingerprint under other labels."""
        if labels is not None and np.shape(labels) != (len(self),):
            raise FmengineError(f"{len(self):,} samples cannot take labels of shape {np.shape(labels)}. Give one each.")
        other = copy.copy(self)
        other.labels = None if labels is None else np.asarray(labels, np.int64)
        other.class_names, other._original = class_names, self
        return other

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the samples, their order, labels or size; stays when the data is moved or copied."""
        if self._original is not None:
            return self._original.fingerprint
        digest = hashlib.sha256(json.dumps([len(self), self.sample_shape]).encode())
        # A lone class tells no samples apart, and the labels of pairs are in the fingerprint of their first half.
        if self.labels is not None and len(self.class_names) != 1 and self.conditions is None:
            digest.update(self.labels.astype("<i8").tobytes())
        for piece in self._content():
            digest.update(piece)
        return digest.hexdigest()[:32]

    def for_batch(self, values: np.ndarray, positions: Iterable[int]) -> np.ndarray:
        """Pixels as they are, and all else as finite floats that are wide enough to hold it."""
        if not self.deep:
            return values
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            place = np.unravel_index(finite.argmin(), finite.shape)
            position = [*positions][place[0]]
            sample = repr(name) if (name := self.name(position)) else f"Sample {position}"
            sample += f" of {self.path}" if self.path else ""
            raise FmengineError(
                f"{sample} holds {'NaN' if np.isnan(values[place]) else 'inf'} in "
                f"{'column' if values.ndim == 2 else 'channel'} {place[-1]}. Fill in such values, or drop the sample."
            )
        return values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, copy=False)

    def skip(self, name: str, reason: str) -> None:
        """Name the file the first time it is met, and stop once too many are known to be bad."""
        with _skipping:
            if name not in self.skipped:
                self.skipped[name] = reason
                log.warning("Skipping %r: %s", name, reason)
            if not are_few(len(self.skipped), len(self)):
                raise too_many_unreadable(self.skipped, f"{len(self.skipped):,} of {len(self):,} files")


def are_few(count: float, total: int) -> bool:
    """Whether so many odd files can be left out of `total`, or the data set itself is broken."""
    return count < total and count <= max(UNREADABLE_ALWAYS_ALLOWED, MOST_UNREADABLE_SHARE * total)


def too_many_unreadable(skipped: Mapping[str, str], count: str) -> FmengineError:
    name, reason = next(iter(skipped.items()))
    return FmengineError(
        f"{count} cannot be read, more than {MOST_UNREADABLE_SHARE:.0%}; the first is {name!r}: {reason}. "
        "Repair or remove them, or copy the data set again."
    )


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` positions, evenly spaced over `range(count)`."""
    taken = min(count, most)
    return np.arange(taken) * count // max(taken, 1)


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it, which takes page-locked memory."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def put_rows(x: Tensor, rows: np.ndarray, values: Tensor) -> None:
    if x.is_cuda:
        x.index_copy_(0, upload(rows, x.device), values)
    else:
        x.numpy()[rows] = values.numpy()  # whole rows at a time, where torch would copy byte by byte


def paired(dataset: Dataset, conditions: Dataset) -> Dataset:
    """`dataset`, each sample with its condition: by file name, whatever the suffix, if both have names, else by row."""
    if conditions.encoder:
        raise FmengineError("A set of latents cannot be a condition. Give the pictures that it was made from.")
    by_name = dataset.has_file_names and conditions.has_file_names
    return _Pairs(dataset, conditions, (_match_names if by_name else _match_rows)(dataset, conditions))


class _Pairs(Dataset):
    conditions: Dataset

    def __init__(self, dataset: Dataset, conditions: Dataset, partners: np.ndarray) -> None:
        labels = Labels(dataset.labels, dataset.class_names, dataset.why_unlabelled)
        super().__init__(dataset.sample_shape, labels, dataset.dtype, dataset.axes, dataset.deep)
        self._samples, self.conditions, self._partners = dataset, conditions, partners
        self.threads, self.costly = max(dataset.threads, conditions.threads), dataset.costly or conditions.costly
        self.path, self.skipped = dataset.path, ChainMap(dataset.skipped, conditions.skipped)
        self.encoder = dataset.encoder

    def __len__(self) -> int:
        return len(self._samples)

    def name(self, position: int) -> str | None:
        return self._samples.name(position) or self.conditions.name(self._partners[position])

    def mirrored(self, x: Tensor) -> Tensor:
        return self._samples.mirrored(x)

    def typical(self, x: Tensor) -> Tensor:
        return self._samples.typical(x)

    def source_files(self) -> Iterator[str]:
        yield from self._samples.source_files()
        yield from self.conditions.source_files()

    def reader(self, device: torch.device) -> Reader:
        read_samples, read_conditions = self._samples.reader(device), self.conditions.reader(device)

        def read(positions: np.ndarray) -> Rows:
            samples, conditions = read_samples(positions), read_conditions(self._partners[positions])
            return Rows(samples.x, samples.readable & conditions.readable, conditions.x)

        return read

    def _content(self) -> Iterator[bytes]:
        yield f"{self._samples.fingerprint} {self.conditions.fingerprint}".encode()


def _match_rows(dataset: Dataset, conditions: Dataset) -> np.ndarray:
    if len(dataset) != len(conditions):
        raise FmengineError(
            f"There are {len(dataset):,} samples and {len(conditions):,} conditions, which are matched by row. "
            "Give one condition for each sample, in the same order."
        )
    first, second = ({_stem(posixpath.basename(name)) for name in side.left_out} for side in (dataset, conditions))
    if first and second and first != second:
        raise FmengineError(
            f"`prepare` left {min(first ^ second)!r} out of only one of the paired sets, so their rows do not match. "
            "Remove the unreadable pairs from both sources, and prepare them again."
        )
    if names := _out_of_numeric_order(dataset) or _out_of_numeric_order(conditions):
        cure = "If the rows are in the order of the files' numbers, pad those with zeros."
        log.warning("Conditions are matched by row, and %r comes before %r. %s", *names, cure)
    return np.arange(len(dataset))


def _out_of_numeric_order(dataset: Dataset) -> tuple[str, str] | None:
    """Such as 10.png and 2.png. Rows made by sorted() or by counting are both common, so neither can be refused."""
    count = min(len(dataset), _NAMES_CHECKED) if dataset.has_file_names else 0
    for first, second in pairwise(str(dataset.name(position)) for position in range(count)):
        if first < second and by_number(first) > by_number(second):
            return first, second
    return None


def _match_names(dataset: Dataset, conditions: Dataset) -> np.ndarray:
    """By path; failing that, as when only one side has class folders, by the file's own name."""
    names, theirs = ([canonical(str(side.name(i))) for i in range(len(side))] for side in (dataset, conditions))
    faults = []
    for key in (str, _stem, lambda name: _stem(posixpath.basename(name))):
        places: dict[str, int | None] = {}
        for place, name in enumerate(theirs):
            places[key(name)] = None if key(name) in places else place
        partners = [places.get(key(name)) for name in names]
        if None not in partners and (key in (str, _stem) or len(set(partners)) == len(partners)):
            return np.array(partners)
        if None in partners:
            name = names[partners.index(None)]
            faults.append((partners.count(None), key(name) not in places, name))
    count, is_absent, name = min(faults)
    raise FmengineError(
        f"{name!r} has {'no' if is_absent else 'more than one'} condition of the same name"
        f"{f', and nor have {count - 1:,} other samples' if count > 1 and is_absent else ''}. Give each sample one "
        f"condition, named like it but for the suffix; the first condition is {theirs[0]!r}."
    )


def _stem(name: str) -> str:
    """Without the suffix, but with the page's number."""
    return re.sub(r"\.\w+(#\d+)?$", r"\1", name)
