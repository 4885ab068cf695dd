"""Images in tar files: WebDataset's shards, or a packed folder."""

import contextlib
import json
import logging
import lzma
import os
import posixpath
import re
import tarfile
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fmengine.data.archives import NAME_KEYS, NUMBER_KEYS, as_folders, member_name, names_image, read_at, relative
from fmengine.data.arrays import unpack
from fmengine.data.cache import identity, remove_idle
from fmengine.data.dataset import ReadRequest
from fmengine.data.decode import Unreadable
from fmengine.data.folder import MARKERS, ImageFiles, Names, disk_failure, keep_labelled
from fmengine.data.labels import NO_LABELS, Labels, distinct, named
from fmengine.errors import FmengineError
from fmengine.files import cache_folder, replacing

log = logging.getLogger(__name__)

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_CLASS_LISTS = ("classnames.txt", "classes.txt")
_LEAST_IMAGES_FOR_AN_INDEX = 256
_NOWHERE = (0, -1)  # the offset and size of a link whose target has not been seen


class _Member(NamedTuple):
    name: str
    offset: int
    size: int
    number: int | None = None
    """Its class, from the .cls or .json file of the same key, as a number, a name or both."""
    class_name: str | None = None


class TarFiles(ImageFiles):
    """WebDataset's shards are read in their own order, and any other tar as the folder that it would unpack to."""

    def __init__(self, root: Path, shards: Sequence[Path], request: ReadRequest) -> None:
        self._shards = [shard.absolute() for shard in shards]
        self._unpacked: IO[bytes] | None = None
        self._compressed: set[int] = set()
        names: list[str] = []
        numbers: list[int | None] = []
        class_names: list[str | None] = []
        places = []
        for owner in range(len(shards)):
            members = self._index(owner)
            places.append(np.array([(owner, m.offset, m.size) for m in members], np.int64).reshape(-1, 3))
            names += (member.name for member in members)
            numbers += (member.number for member in members)
            class_names += (member.class_name for member in members)
        with contextlib.suppress(OSError):
            remove_idle(cache_folder("tar"))
        self._places = np.concatenate(places)
        if further := _further_images(names, self._places[:, 0].tolist()):
            is_sample = [_field(name) not in further for name in names]
            names, numbers = [*compress(names, is_sample)], [*compress(numbers, is_sample)]
            class_names, self._places = [*compress(class_names, is_sample)], self._places[is_sample]
        entries = {name: entry for entry, name in enumerate(names)}
        is_image = np.array([names_image(name) for name in names], bool)
        has_labels = any(value is not None for value in (*numbers, *class_names))
        is_sharded = len(shards) > 1 or bool(re.search(r"\d", shards[0].name))
        is_flat = is_image.all() and not any("/" in name for name in names)
        if is_image.any() and (has_labels or (is_sharded and (is_flat or len(entries) < len(names)))):
            request.split.among([None], root)
            if len(entries) < len(names):  # the keys start again in each shard
                stems = [relative(shard, root) for shard in shards]
                names = [f"{stems[owner]}/{name}" for owner, name in zip(self._places[:, 0], names, strict=True)]
            order = np.flatnonzero(is_image)
            labels = NO_LABELS
            if has_labels:
                columns = ([column[entry] for entry in order] for column in (names, numbers, class_names))
                kept, labels = _shard_labels(root, *columns)
                order = order[kept]
            listed = Names(names[entry] for entry in order)
        else:
            listed, labels = as_folders(
                root, list(entries), lambda name: self.read(entries[name]) if name in entries else None, request
            )
            order = np.array([entries[name] for name in listed])
        self._places = self._places[order]
        super().__init__(root, listed, labels)

    def paths(self) -> Iterable[str]:
        return map(str, self._shards)

    def read(self, entry: int) -> bytes:
        owner, offset, size = self._places[entry].tolist()
        if size < 0:
            raise Unreadable("it is a link to a file that the archive lacks")
        shard = self._shards[owner]
        if self._unpacked is not None and owner in self._compressed:
            return read_at(self._unpacked.fileno(), offset, size, shard)
        try:
            with open(shard, "rb", buffering=0) as file:
                return read_at(file.fileno(), offset, size, shard)
        except OSError as error:
            raise disk_failure(shard, error) from None

    def _index(self, owner: int) -> list[_Member]:
        """A tar has no table of contents, so the one that is made by reading every header is kept in the cache."""
        shard = self._shards[owner]
        name = identity(shard)
        with contextlib.suppress(OSError, ValueError, TypeError):
            with contextlib.suppress(OSError):  # it may be another user's
                os.utime(cache_folder("tar") / name)
            return [_Member(*row) for row in json.loads((cache_folder("tar") / name).read_bytes())]
        try:
            members = self._scan(owner)
        except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
            reason = str(error).partition("\n")[0].rstrip(":")
            raise FmengineError(f"Cannot read {shard}: {reason}. Download or save it again.") from None
        if len(members) >= _LEAST_IMAGES_FOR_AN_INDEX and owner not in self._compressed:
            with contextlib.suppress(OSError), replacing(cache_folder("tar") / name) as draft:
                draft.write_text(json.dumps(members))
        return members

    def _scan(self, owner: int) -> list[_Member]:
        places: dict[str, tuple[int, int]] = {}
        links: dict[str, str] = {}
        labels: dict[str, tuple[int | None, str | None]] = {}
        with self._shards[owner].open("rb") as file, tarfile.open(fileobj=file) as archive:
            stream: Any = archive.fileobj
            if stream is not file:
                self._compressed.add(owner)
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
                if member.isdir() or not (name := member_name(member.name)):
                    continue
                is_wanted = names_image(name) or posixpath.basename(name) in MARKERS
                if is_wanted and not member.isfile():
                    target = posixpath.join(posixpath.dirname(name) if member.issym() else "", member.linkname)
                    links[name] = posixpath.normpath(target)
                    places[name] = places.get(links[name], _NOWHERE)
                elif is_wanted:
                    offset = member.offset_data if stream is file else self._unpack(archive, member)
                    places[name] = (offset, member.size)
                elif name.endswith((".cls", ".json")) and member.isfile():
                    key, _, kind = name.rpartition(".")
                    stream.seek(member.offset_data)
                    number, class_name = _parse_label(stream.read(member.size), kind)
                    earlier = labels.get(key, (None, None))
                    labels[key] = (earlier[0] if number is None else number, class_name or earlier[1])
            # tarfile takes a damaged or missing header for the end, which a block of zeros marks.
            if stream is file and os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(
                tarfile.BLOCKSIZE
            ):
                raise tarfile.ReadError(f"it is cut short or damaged at byte {archive.offset:,}")
        places |= {name: places.get(links[name], _NOWHERE) for name in links if places[name] == _NOWHERE}
        return [
            _Member(name, *place, *(labels.get(name.rpartition(".")[0]) or labels.get(_key(name)) or ()))
            for name, place in places.items()
        ]

    def _unpack(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> int:
        """A compressed stream cannot be entered in the middle."""
        stream = archive.extractfile(member)
        assert stream is not None
        is_first = self._unpacked is None
        self._unpacked = unpack(stream, str(archive.name), self._unpacked)
        if is_first:
            weakref.finalize(self, self._unpacked.close)
        return self._unpacked.tell()


def _key(name: str) -> str:
    """WebDataset's name for a sample: the path up to the first dot of the file's name."""
    dot = name.find(".", name.rfind("/") + 1)
    return name if dot < 0 else name[:dot]


def _field(name: str) -> str:
    return name[len(_key(name)) :]


def _further_images(names: list[str], owners: list[int]) -> list[str]:
    """Where most samples have the same several images, as in x.jpg and x.mask.png: all fields but the plainest."""
    fields = Counter(map(_field, filter(names_image, names)))
    if len(fields) < 2 or any(re.match(r"\.\d+\.", field) for field in fields):  # cat.0.jpg and dog.0.jpg are files
        return []
    samples = len({(owner, _key(name)) for owner, name in zip(owners, names, strict=True) if names_image(name)})
    if samples < 2 or fields.total() <= 1.5 * samples:
        return []
    usual = [field for field, count in fields.items() if 2 * count > samples]
    chosen = min(fields, key=lambda field: (field.count("."), field not in usual))
    if further := [field for field in usual if field != chosen]:
        log.warning("The samples have several images each. Leaving out %s.", " and ".join(further))
    return further


def _parse_label(data: bytes, kind: str) -> tuple[int | None, str | None]:
    if kind == "cls":
        text = data.decode("utf-8-sig", "surrogateescape").strip()
        return (int(text), None) if re.fullmatch(r"-?[0-9]{1,18}", text) else (None, text or None)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        return None, None
    fields = content if isinstance(content, dict) else {"label": content}
    return (
        next((fields[key] for key in NUMBER_KEYS if type(fields.get(key)) is int), None),
        next((fields[key] for key in NAME_KEYS if isinstance(fields.get(key), str)), None),
    )


def _shard_labels(root: Path, names: list[Any], numbers: list[Any], texts: list[Any]) -> tuple[np.ndarray, Labels]:
    """Numbers take their names from the samples' own, from the keys' folders, or from a list beside the shards."""
    by_name = any(number is None and text is not None for number, text in zip(numbers, texts, strict=True))
    values = [text or number for number, text in zip(numbers, texts, strict=True)] if by_name else numbers
    kept, labels = keep_labelled(Names(names), values, f"the .cls and .json files of {root}")
    if by_name or labels.numbers is None:
        return kept, labels
    present, places = np.unique(labels.numbers, return_inverse=True)
    folders = [posixpath.basename(posixpath.dirname(name)) for name in names]
    for candidates in (texts, [None if folder.endswith(TARS) else folder for folder in folders]):
        pairs = set(zip(labels.numbers.tolist(), compress(candidates, kept), strict=True))
        if len(pairs) == len(present) == len({name for _, name in pairs if name}):
            return kept, named(places, [str(name) for _, name in sorted(pairs)])
    for file in (folder / name for folder in (root, root.parent) for name in _CLASS_LISTS):
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines() if file.is_file() else []
        if len(listed := [line.strip() for line in lines if line.strip()]) > present[-1]:
            return kept, named(labels.numbers, distinct(listed))
    return kept, labels
