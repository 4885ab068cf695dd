"""Image files in a tree of folders, on disk or in an archive: one order on every machine, and their classes.

Listing reads directories and never a file's own metadata. That is quick enough to do at every start, so there is
no cache to go stale.
"""

import contextlib
import io
import json
import logging
import os
import posixpath
import re
import stat
import tempfile
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import compress, groupby
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fmengine.data.dataset import ReadRequest, are_few, spread
from fmengine.data.decode import SUFFIXES, UNSUPPORTED_SUFFIXES, Unreadable
from fmengine.data.labels import (
    NO_LABELS,
    Labels,
    canonical,
    from_values,
    named,
    parse_split,
    printable,
    rival_splits,
)
from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

LISTED = SUFFIXES | UNSUPPORTED_SUFFIXES
LABELS_FILE = "dataset.json"
"""As in EDM's data sets: {"labels": [[file, label], ...]}, or null for none."""
MARKERS = ("run.json", "sweep.json", LABELS_FILE)
FILES_HASHED = 1024
BYTES_HASHED_EACH = 16384

_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_MADE_HERE = re.compile(rb'\s*\{\s*"made_by":\s*"fmengine"')
_NOT_CLASS_NAMES = ("images", "image", "imgs", "img", "data")


class Names:
    """Many paths in one buffer, which takes less than half the memory of as many strings."""

    def __init__(self, names: Iterable[str]) -> None:
        self._buffer, self._bounds = bytearray(), array("q", [0])
        for name in names:
            self._buffer += name.encode(errors="surrogateescape")
            self._bounds.append(len(self._buffer))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, position: int) -> str:
        return self._buffer[self._bounds[position] : self._bounds[position + 1]].decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def ending_in(self, suffixes: tuple[str, ...]) -> list[int]:
        """Their positions, whatever the case."""
        if not re.search(rf"\.(?i:{'|'.join(suffix[1:] for suffix in suffixes)})".encode(), self._buffer):
            return []
        return [position for position, name in enumerate(self) if name.lower().endswith(suffixes)]


class ImageFiles(ABC):
    """Encoded images that any thread can fetch by their number."""

    has_file_names = True

    def __init__(self, root: Path, names: Names, labels: Labels) -> None:
        self.root, self.names, self.labels = root.absolute(), names, labels
        self._copying = threading.Lock()
        self._copies: tempfile.TemporaryDirectory[str] | None = None

    @abstractmethod
    def read(self, entry: int) -> bytes: ...

    @abstractmethod
    def paths(self) -> Iterable[str]:
        """Of the files on disk that hold the images."""

    @contextlib.contextmanager
    def open(self, entry: int, often: bool = False) -> Iterator[IO[bytes]]:
        """To read a part of one. If it is opened `often`, once for each page, it is unpacked only the first time."""
        if not often:
            yield io.BytesIO(self.read(entry))
            return
        with self._copying:
            self._copies = self._copies or tempfile.TemporaryDirectory(prefix="fmengine-")
            if not (copy := Path(self._copies.name, str(entry))).exists():
                copy.write_bytes(self.read(entry))
        with copy.open("rb") as file:
            yield file

    def release(self, entry: int) -> None:  # noqa: B027
        """As `Dataset.release`."""

    def content(self, pool: Executor) -> Iterator[bytes]:
        """Every name, and a piece of some of the files: opening a million would take minutes on a shared disk."""
        for name in self.names:
            yield canonical(name).encode(errors="surrogateescape") + b"\0"
        for pieces in pool.map(self.pieces, spread(len(self.names), FILES_HASHED).tolist()):
            yield from pieces

    def pieces(self, entry: int, count: int = 1, often: bool = False) -> list[bytes]:
        """Evenly spaced in the file, so that a single one is from its middle."""
        pieces = []
        if os.path.splitext(self.names[entry])[1].lower() not in UNSUPPORTED_SUFFIXES:
            with contextlib.suppress(Unreadable), self.open(entry, often) as file:
                room = max(file.seek(0, os.SEEK_END) - BYTES_HASHED_EACH, 0)
                for number in range(1, count + 1):
                    file.seek(room * number // (count + 1))
                    pieces.append(file.read(BYTES_HASHED_EACH))
        return pieces


class FolderFiles(ImageFiles):
    def paths(self) -> Iterable[str]:
        return (f"{self.root}/{name}" for name in self.names)

    def read(self, entry: int) -> bytes:
        with _opened(f"{self.root}/{self.names[entry]}", buffering=0) as file:
            return file.read()

    @contextlib.contextmanager
    def open(self, entry: int, often: bool = False) -> Iterator[IO[bytes]]:
        with _opened(f"{self.root}/{self.names[entry]}", buffering=-1) as file:
            yield file


@contextlib.contextmanager
def _opened(path: str, buffering: int) -> Iterator[IO[bytes]]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise Unreadable("not a regular file")
        with open(path, "rb", buffering=buffering) as file:
            yield file
    except OSError as error:
        if isinstance(error, PermissionError | FileNotFoundError) or os.path.islink(path) and not os.path.exists(path):
            raise Unreadable(str(error.strerror).lower()) from None
        raise disk_failure(path, error) from None


def disk_failure(path: object, error: OSError) -> FmengineError:
    """A failing disk or network is no property of the file: skipping it would make the run unrepeatable."""
    return FmengineError(f"Cannot read {path}: {error.strerror}. Check the disk, then run again.")


class Level(NamedTuple):
    """What one folder holds, by name."""

    files: list[str]
    subfolders: list[str]
    markers: list[str]


class Tree(NamedTuple):
    """Folders are named by their path from the root with a final slash, and the root by the empty string."""

    root: Path
    scan: Callable[[str], Level]
    read_marker: Callable[[str], bytes | None]


def tree_on_disk(root: Path, suffixes: Collection[str] = LISTED) -> Tree:
    identities: dict[str, tuple[int, int]] = {}

    def scan(prefix: str) -> Level:
        folder, level = os.path.join(root, prefix), Level([], [], [])
        status = os.stat(folder)
        identities[prefix] = (status.st_dev, status.st_ino)
        if any(identities[above] == identities[prefix] for above in _folders_down_to(prefix)[:-1]):
            return level  # a link back up the tree
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_litter(name := entry.name):
                    continue
                # Following a link costs a trip to the disk, so one that is named like an image is taken for one.
                if name[name.rfind(".") :].lower() in suffixes and not entry.is_dir(follow_symlinks=False):
                    level.files.append(name)
                elif entry.is_dir():
                    level.subfolders.append(name)
                elif name in MARKERS:
                    level.markers.append(name)
                elif suffixes is LISTED and entry.is_symlink() and not os.path.exists(entry.path):
                    log.warning("Skipping %r: the link leads nowhere", entry.path)
        return level

    return Tree(root, scan, lambda name: (root / name).read_bytes() if (root / name).is_file() else None)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def _folders_down_to(prefix: str) -> list[str]:
    return ["", *(prefix[: slash.end()] for slash in re.finditer("/", prefix))]


def walk(tree: Tree, request: ReadRequest, prefix: str = "", refuse_splits: bool = True) -> Iterator[str]:
    """Paths from the root: each folder's own files, sorted, and then its subfolders'."""
    files, subfolders, markers = tree.scan(prefix)
    if markers and not request.as_version_1 and _is_output(tree, prefix, markers):
        return
    yield from (prefix + name for name in sorted(files, key=_sort_key))
    filled = []
    for name in sorted(subfolders, key=_sort_key):
        below = walk(tree, request, f"{prefix}{name}/", refuse_splits)
        if first := next(below, None):
            filled.append(name)
            yield first
            yield from below
    if refuse_splits:
        _refuse_mixed_splits(tree.root / prefix, filled, has_files=bool(files))


def _is_output(tree: Tree, prefix: str, markers: list[str]) -> bool:
    """A run, a sweep or a folder of samples inside the data, whose plots and pictures must not be trained on."""
    if prefix:
        return markers != [LABELS_FILE] or bool(_MADE_HERE.match(tree.read_marker(prefix + LABELS_FILE) or b""))
    if b'"format_version"' in (tree.read_marker("run.json") or b""):
        raise FmengineError(f"{tree.root} is a run, and its pictures are not data. Give the folder of your images.")
    return False


def _sort_key(name: str) -> str:
    return name if name.isascii() else f"{canonical(name)}\0{name}"


def _refuse_mixed_splits(folder: Path, subfolders: list[str], has_files: bool) -> None:
    if splits := rival_splits(subfolders):
        raise FmengineError(
            f"{folder} holds the splits {' and '.join(splits)}, which must not be mixed. "
            f"Give one of them, such as {folder / splits[0]}."
        )
    # A folder called train may well be a class of vehicles, but not one called val or test.
    held_out = [name for name in subfolders if parse_split(name) in (("val", ""), ("test", ""))]
    if held_out and (has_files or len(subfolders) > 1):
        raise FmengineError(
            f"{folder / held_out[0]} looks like held-out data, and would be mixed with the images "
            "beside it. Move it out, or rename it if it is a class."
        )


def labelled(tree: Tree, names: Names, request: ReadRequest) -> tuple[Names, Labels]:
    """From a dataset.json if there is one, and else from the first level at which the folders part."""
    common = posixpath.commonpath([posixpath.dirname(names[0]), posixpath.dirname(names[len(names) - 1])])
    prefix = f"{common}/" if common else ""
    for above in () if request.as_version_1 else _folders_down_to(prefix):
        if (text := tree.read_marker(above + LABELS_FILE)) is not None and (found := _listed(tree, above, text, names)):
            return found
    start = len(prefix)
    runs = [
        (folder, sum(1 for _ in members))
        for folder, members in groupby(names, lambda name: name[start : max(name.find("/", start), start)])
    ]
    folders, counts = zip(*runs, strict=True)
    if len(runs) == 1:
        return names, NO_LABELS if request.as_version_1 else _lone_class(tree.root, common, len(names))
    if not folders[0]:
        others = f" (and {counts[0] - 1:,} more)" if counts[0] > 1 else ""
        return names, Labels(why_none=f"{printable(names[0])!r}{others} lies outside the class folders")
    numbers = np.repeat(np.arange(len(runs)), counts)
    return names, Labels(numbers, tuple(map(printable, folders))) if request.as_version_1 else named(numbers, folders)


def _lone_class(root: Path, folder: str, count: int) -> Labels:
    """The one folder that holds every image is their class, unless it only wraps an archive or names a split."""
    parts = folder.split("/")
    parts = parts[1:] if root.is_file() and parts[0] == root.name.partition(".")[0] else parts
    names = [part for part in parts if part and part.lower() not in _NOT_CLASS_NAMES and not _is_split(part)]
    return named(np.zeros(count, np.int64), names[-1:]) if names else NO_LABELS


def _is_split(name: str) -> bool:
    """Such as val or train2017, but not bullet_train."""
    split, rest = parse_split(name)
    return split is not None and (rest in _NOT_CLASS_NAMES or not any(map(str.isalpha, rest)))


def _listed(tree: Tree, prefix: str, text: bytes, names: Names) -> tuple[Names, Labels] | None:
    """None if the file is another program's."""
    file = tree.root / prefix / LABELS_FILE
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FmengineError(f"{file}, which should hold the labels, is not JSON: {error}. Mend or remove it.") from None
    pairs = content.get("labels", False) if isinstance(content, dict) else False
    if pairs is None or pairs == []:
        return names, NO_LABELS
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return None
    by_name = {canonical(prefix + str(name).replace("\\", "/").removeprefix("./")): label for name, label in pairs}
    kept, labels = keep_labelled(names, [by_name.get(canonical(name)) for name in names], file)
    return names if kept.all() else Names(compress(names, kept)), labels


def keep_labelled(names: Names, values: Sequence[object], source: object) -> tuple[np.ndarray, Labels]:
    """Which images to keep, and their labels. A few that have none are bad files; more make the set unlabelled."""
    has_label = np.array([value is not None for value in values])
    missing = np.flatnonzero(~has_label).tolist()
    if 2 * len(missing) > len(names) or not are_few(len(missing), len(names)):
        why = f"{len(missing):,} images, such as {names[missing[0]]!r}, have no label in {source}"
        return np.ones(len(names), bool), Labels(why_none=printable(why))
    for entry in missing:
        log.warning("Skipping %r: it has no label in %s", names[entry], source)
    return has_label, from_values(list(compress(values, has_label)), source)
