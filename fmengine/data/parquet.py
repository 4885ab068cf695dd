"""Images in parquet files, as Hugging Face's data sets keep them."""

import contextlib
import json
import logging
import os
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fmengine.data.archives import NAME_KEYS, NUMBER_KEYS, relative
from fmengine.data.cache import hold, identity
from fmengine.data.dataset import spread
from fmengine.data.folder import BYTES_HASHED_EACH, FILES_HASHED, ImageFiles, Names, keep_labelled
from fmengine.data.labels import NO_LABELS, Labels, distinct, named, printable
from fmengine.errors import FmengineError
from fmengine.files import cache_folder, replacing

log = logging.getLogger(__name__)

PARQUET = ".parquet"

_IMAGE_KEYS = ("image", "img", "images", "jpg", "jpeg", "png", "webp")
_RETRIES = 3


class _RowGroup(NamedTuple):
    file: Path
    number: int
    rows: int
    column: str
    copy: Path


class ParquetFiles(ImageFiles):
    """Parquet gives up an image only together with the hundreds in its row group.

    So a group is copied into the cache when any rank first needs it: the bounds of its images, and then their bytes.
    The copies go with their last reader.
    """

    has_file_names = False

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self._files = [file.absolute() for file in files]
        self._groups: list[_RowGroup] = []
        self._locks = [threading.Lock() for _ in range(64)]
        self._copied: set[int] = set()
        name = identity(*files)
        try:
            hold(copies := cache_folder("parquet").absolute() / name, self)
        except OSError as error:
            raise _cannot_unpack(root, error) from None
        values: list[object] = []
        counts, class_names = [], {}
        for file in self._files:
            with _parquet(file) as parquet:
                column = _image_column(parquet.schema_arrow, file, warn=file is self._files[0])
                label_column, class_names[file] = _label_column(parquet.schema_arrow)
                counts.append(parquet.metadata.num_rows)
                values += (
                    parquet.read([label_column], use_threads=False)[0].to_pylist()
                    if label_column
                    else [None] * counts[-1]
                )
                for number in range(parquet.num_row_groups):
                    rows = parquet.metadata.row_group(number).num_rows
                    self._groups.append(_RowGroup(file, number, rows, column, copies / str(len(self._groups))))
            if class_names[file] != class_names[self._files[0]]:
                raise FmengineError(f"{files[0]} and {file} name their classes differently. Keep the two sets apart.")
        if not values:
            raise FmengineError(f"{root} holds no images: it has no rows. Give another split.")
        self._ends = np.cumsum([group.rows for group in self._groups])
        stems = [relative(file, root) for file in files]
        names = Names(f"{stem}#{row}" for stem, count in zip(stems, counts, strict=True) for row in range(count))
        kept, labels = _parquet_labels(root, names, values, class_names[self._files[0]])
        self._rows = np.flatnonzero(kept)
        super().__init__(root, names if kept.all() else Names(compress(names, kept)), labels)

    def paths(self) -> Iterable[str]:
        return map(str, self._files)

    def content(self, pool: Executor) -> Iterator[bytes]:
        """Pieces of the files as they are, since reaching a thousand images would copy a thousand row groups."""
        for path in self._files:
            size = path.stat().st_size
            yield struct.pack("<q", size)
            with path.open("rb") as file:
                for piece in spread(-(-size // BYTES_HASHED_EACH), max(FILES_HASHED // len(self._files), 4)).tolist():
                    yield os.pread(file.fileno(), BYTES_HASHED_EACH, piece * BYTES_HASHED_EACH)

    def read(self, entry: int) -> bytes:
        index = int(np.searchsorted(self._ends, self._rows[entry], side="right"))
        group = self._groups[index]
        row = int(self._rows[entry] - self._ends[index]) + group.rows
        retries = _RETRIES
        try:
            while (data := self._read_copy(group, row)) is None:
                with self._locks[index % len(self._locks)]:
                    try:
                        if self._read_copy(group, row) is None:
                            self._copy(group)
                            self._copied.add(index)
                    except FileNotFoundError:  # the cache was emptied under the draft
                        if (retries := retries - 1) < 0:
                            raise
        except OSError as error:
            raise _cannot_unpack(group.file, error) from None
        return data

    def release(self, entry: int) -> None:
        row = self._rows[entry] if entry < len(self._rows) else self._ends[-1]
        for index in [index for index in self._copied.copy() if self._ends[index] <= row]:
            self._copied.discard(index)
            self._groups[index].copy.unlink(missing_ok=True)

    @staticmethod
    def _read_copy(group: _RowGroup, row: int) -> bytes | None:
        """None if the copy is not there, or not whole: a cache may be emptied at any time."""
        with contextlib.suppress(FileNotFoundError, struct.error), open(group.copy, "rb", buffering=0) as file:
            start, end = struct.unpack("<2q", os.pread(file.fileno(), 16, 8 * row))
            if start > 0 and len(data := os.pread(file.fileno(), end - start, start)) == end - start:
                return data
        return None

    @staticmethod
    def _copy(group: _RowGroup) -> None:
        bounds = [8 * (group.rows + 1)]
        with replacing(group.copy) as draft, draft.open("wb") as copy:
            copy.seek(bounds[0])
            for images in _read_group(group):
                for image in images:
                    bounds.append(bounds[-1] + copy.write(image.as_buffer() if image.is_valid else b""))
            if len(bounds) != group.rows + 1:
                raise FmengineError(f"{group.file} has fewer rows than it claims. Download or save it again.")
            copy.seek(0)
            copy.write(np.array(bounds, "<i8").data)


def _cannot_unpack(file: Path, error: OSError) -> FmengineError:
    return FmengineError(
        f"Cannot unpack {file} into the cache: {error.strerror}. Set FMENGINE_CACHE to a writable folder with room."
    )


def _read_group(group: _RowGroup) -> Iterator[Any]:
    """A few images at a time, as some writers put a whole file in one row group."""
    with _parquet(group.file) as parquet:
        for batch in parquet.iter_batches(32, [group.number], [group.column], use_threads=False):
            images = batch.column(0)
            yield images.flatten()[images.type.get_field_index("bytes")] if images.type.num_fields else images


@contextlib.contextmanager
def _parquet(file: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with pyarrow.OSFile(os.fsencode(file)) as source:
            yield ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        pyarrow.default_memory_pool().release_unused()  # or each reading thread hoards the pages that it has freed
    except (pyarrow.ArrowException, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise FmengineError(f"Cannot read {file}: {reason}. Check the disk, or download or save it again.") from None


def _image_column(schema: Any, file: Path, warn: bool) -> str:
    from pyarrow import types

    def holds_bytes(kind: Any) -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0 and holds_bytes(kind.field("bytes").type)
        return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)

    if not (columns := [field.name for field in schema if holds_bytes(field.type)]):
        raise FmengineError(
            f"{file} has no column of image files among {schema.names[:20]}. If it is a table of numbers, save it "
            "as an [N, D] array in a .npy file."
        )
    chosen = next((name for name in _IMAGE_KEYS if name in columns), columns[0])
    if warn and len(columns) > 1:
        log.warning("Each row has the images %s. Reading only %s.", " and ".join(columns), chosen)
    return chosen


def _label_column(schema: Any) -> tuple[str | None, list[str]]:
    """And the class names, which the `datasets` library keeps in the file's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        classes = {key: value["names"] for key, value in features.items() if "names" in value and key in schema.names}
    except (KeyError, TypeError, ValueError, AttributeError):
        classes = {}
    preferred = [key for key in (*NUMBER_KEYS, *NAME_KEYS) if key in schema.names]
    column = next(iter([*(key for key in preferred if key in classes), *classes, *preferred]), None)
    return column, distinct(classes.get(column, ()))


def _parquet_labels(root: Path, names: Names, values: list[Any], class_names: list[str]) -> tuple[np.ndarray, Labels]:
    values = [None if value == -1 else value for value in values]  # as in a test split whose labels are withheld
    if all(value is None for value in values):
        return np.ones(len(names), bool), NO_LABELS
    kept, labels = keep_labelled(names, values, root)
    if labels.numbers is None or labels.names or not class_names:
        return kept, labels
    if labels.numbers.max() >= len(class_names):
        raise FmengineError(
            f"{printable(str(root))} has the label {labels.numbers.max()} but only {len(class_names)} class names. "
            "Save it again with a name for each."
        )
    return kept, named(labels.numbers, class_names)
