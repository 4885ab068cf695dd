"""What all archives share, whose members are read as the folder that they would unpack to, and zip files."""

import contextlib
import io
import lzma
import os
import posixpath
import struct
import weakref
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from fmengine.data.dataset import ReadRequest
from fmengine.data.decode import Unreadable
from fmengine.data.folder import (
    LISTED,
    MARKERS,
    ImageFiles,
    Level,
    Names,
    Tree,
    disk_failure,
    is_litter,
    labelled,
    walk,
)
from fmengine.data.labels import Labels, parse_split, rival_splits
from fmengine.errors import FmengineError

NUMBER_KEYS = ("label", "labels", "fine_label", "cls", "class", "class_id", "class_idx", "label_id", "target")
NAME_KEYS = ("class_name", "label_name", "classname", *NUMBER_KEYS, "category")
"""Where a sample's record, a .json file or a row, may keep its class."""


def relative(file: Path, root: Path) -> str:
    return file.name if file == root else str(file.relative_to(root))


def member_name(name: str) -> str | None:
    """As the file would be called once unpacked, or None for litter."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return None if not parts or any(map(is_litter, parts)) else "/".join(parts)


def names_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in LISTED


def as_folders(
    root: Path, members: Sequence[str], read_marker: Callable[[str], bytes | None], request: ReadRequest
) -> tuple[Names, Labels]:
    """The order and classes that the members would have if they were unpacked. Of several splits, one is taken."""
    levels: dict[str, Level] = defaultdict(lambda: Level([], [], []))
    for member in members:
        cut = member.rfind("/") + 1
        prefix, name = member[:cut], member[cut:]
        if not names_image(name):
            continue
        is_new = prefix not in levels
        levels[prefix].files.append(name)
        while is_new and prefix:
            cut = prefix.rfind("/", 0, -1) + 1
            prefix, name = prefix[:cut], prefix[cut:-1]
            is_new = prefix not in levels
            levels[prefix].subfolders.append(name)
    for member in members:
        if (name := posixpath.basename(member)) in MARKERS:
            levels[member.removesuffix(name)].markers.append(name)
    start = ""
    while not levels[start].files and len(levels[start].subfolders) == 1:
        start += levels[start].subfolders[0] + "/"
    splits = {parse_split(name)[0]: name + "/" for name in rival_splits(sorted(levels[start].subfolders))}
    chosen = request.split.among(splits or [None], root)
    tree = Tree(root, levels.__getitem__, read_marker)
    if not (names := Names(walk(tree, request, start + splits[chosen] if splits else ""))):
        raise FmengineError(f"{root} holds no images. Unpack it, and give the data set that is in it.")
    return labelled(tree, names, request)


class ZipFiles(ImageFiles):
    """zipfile lists the members and unpacks them, but their bytes are fetched here, with no shared file position.

    Early releases of Python 3.12 skip a header's extra field from wherever another thread has left the file.
    """

    _KEPT = ("header_offset", "compress_size", "file_size", "compress_type", "CRC")
    _HEADER = struct.Struct("<26x2H")  # ends in the lengths of the name and the extra field, which follow it

    def __init__(self, file: Path, request: ReadRequest) -> None:
        with zipfile.ZipFile(file) as archive:
            members = {name: info for info in archive.infolist() if not info.is_dir() and (name := self._name(info))}
            if any(info.flag_bits & 1 for info in members.values()):
                raise FmengineError(f"{file} is encrypted. Unpack it with its password, and give the folder.")
            names, labels = as_folders(
                file, list(members), lambda name: archive.read(members[name]) if name in members else None, request
            )
        super().__init__(file, names, labels)
        # A ZipInfo takes half a kilobyte, so each is dropped here and made again when it is needed.
        self._fields = np.stack([np.array([getattr(members[name], key) for name in names]) for key in self._KEPT], 1)
        self._descriptor, self._size = os.open(file, os.O_RDONLY), file.stat().st_size
        weakref.finalize(self, os.close, self._descriptor)

    @staticmethod
    def _name(info: zipfile.ZipInfo) -> str | None:
        """zipfile takes any name without the UTF-8 flag for DOS's, which only Windows writes."""
        name = info.filename
        if not name.isascii() and not info.flag_bits & 0x800:
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode(errors="surrogateescape" if info.create_system else "strict")
        return member_name(name)

    def paths(self) -> Iterable[str]:
        return [str(self.root)]

    def read(self, entry: int) -> bytes:
        info = zipfile.ZipInfo(self.names[entry])
        for key, value in zip(self._KEPT, self._fields[entry].tolist(), strict=True):
            setattr(info, key, value)
        header = self._fetch(info.header_offset, self._HEADER.size)
        packed = self._fetch(info.header_offset + len(header) + sum(self._HEADER.unpack(header)), info.compress_size)
        try:
            return zipfile.ZipExtFile(io.BytesIO(packed), "r", info).read()  # which checks the CRC
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, OSError) as error:
            raise Unreadable(f"it cannot be unpacked: {error}") from None

    def _fetch(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= self._size - size:
            raise Unreadable("it cannot be unpacked: its header is damaged")
        return read_at(self._descriptor, offset, size, self.root)


def read_at(descriptor: int, offset: int, size: int, archive: Path) -> bytes:
    """Exactly `size` bytes, which the archive had when it was opened."""
    data = b""
    try:
        while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
            data += more  # one call gives at most 2 GiB
    except OSError as error:
        raise disk_failure(archive, error) from None
    if len(data) < size:
        raise FmengineError(f"{archive} has been cut short since it was opened. Copy it again.")
    return data
