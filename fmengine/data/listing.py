"""The image files under a folder, in one order on every machine.

Listing reads directories and never a file's own metadata. That is quick enough to do at every start, so there is
no cache to go stale.
"""

import logging
import os
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from fmengine.data.decode import SUFFIXES, UNSUPPORTED_SUFFIXES
from fmengine.data.splits import parse_split, rival_splits
from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

_LISTED = SUFFIXES | UNSUPPORTED_SUFFIXES
_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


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


def list_images(root: Path) -> Names:
    """Paths relative to `root`: each folder's own files, sorted, and then its subfolders'."""
    return Names(_walk(str(root), "", frozenset()))


def canonical(name: str) -> str:
    """macOS stores é as two characters and Linux as one; a copy from one to the other must sort the same."""
    return unicodedata.normalize("NFC", name)


def classes(names: Names) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Labels and class names, from the first level at which the folders part, if every file is in one of them."""
    depth = len(os.path.commonpath([os.path.dirname(names[0]), os.path.dirname(names[len(names) - 1])]))
    start = depth + 1 if depth else 0
    runs = [
        (folder, sum(1 for _ in members))
        for folder, members in groupby(names, lambda name: name[start : max(name.find("/", start), start)])
    ]
    if any(not folder for folder, _ in runs):
        return None, ()
    labels = np.repeat(np.arange(len(runs)), [count for _, count in runs])
    return labels, tuple(canonical(folder) for folder, _ in runs)


def _walk(folder: str, prefix: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
    status = os.stat(folder)
    identity = (status.st_dev, status.st_ino)
    if identity in ancestors:  # a link back up the tree
        return
    files, subfolders = _scan(folder)
    yield from (prefix + name for name in files)
    filled = []
    for name in subfolders:
        below = _walk(os.path.join(folder, name), f"{prefix}{name}/", ancestors | {identity})
        if first := next(below, None):
            filled.append(name)
            yield first
            yield from below
    _refuse_mixed_splits(folder, filled, has_files=bool(files))


def _refuse_mixed_splits(folder: str, subfolders: list[str], has_files: bool) -> None:
    if rivals := rival_splits(subfolders):
        raise FmengineError(
            f"{folder} holds the splits {' and '.join(rivals)}, which must not be mixed. "
            f"Give one of them, such as {os.path.join(folder, rivals[0])}."
        )
    # A folder called train may well be a class of vehicles, but not one called val or test.
    held_out = [name for name in subfolders if parse_split(name) in (("val", ""), ("test", ""))]
    if held_out and (has_files or len(subfolders) > 1):
        raise FmengineError(
            f"{os.path.join(folder, held_out[0])} looks like held-out data, and would be mixed with the images "
            "beside it. Move it out, or rename it if it is a class."
        )


def _scan(folder: str) -> tuple[list[str], list[str]]:
    files, subfolders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.startswith(".") or name in _LITTER:
                continue
            # Following a link costs a trip to the disk, so one that is named like an image is taken for one.
            if name[name.rfind(".") :].lower() in _LISTED and not entry.is_dir(follow_symlinks=False):
                files.append(name)
            elif entry.is_dir():
                subfolders.append(name)
            elif entry.is_symlink() and not os.path.exists(entry.path):
                log.warning("Skipping %r: the link leads nowhere", entry.path)
    return sorted(files, key=_sort_key), sorted(subfolders, key=_sort_key)


def _sort_key(name: str) -> str:
    return name if name.isascii() else f"{canonical(name)}\0{name}"
