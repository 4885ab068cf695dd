"""Images kept in a zip, in tar shards such as WebDataset's, or in Hugging Face's parquet files."""

import contextlib
import errno
import hashlib
import json
import logging
import lzma
import os
import posixpath
import re
import struct
import tarfile
import threading
import weakref
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fmengine.data.arrays import unpack
from fmengine.data.dataset import Request, spread
from fmengine.data.decode import Unreadable
from fmengine.data.folder import (
    BYTES_HASHED_EACH,
    FILES_HASHED,
    LISTED,
    MARKERS,
    ImageFiles,
    Level,
    Names,
    Tree,
    disk_failure,
    is_litter,
    keep_labelled,
    labelled,
    walk,
)
from fmengine.data.labels import NO_LABELS, Labels, SplitChoice, distinct, named, parse_split, printable, rival_splits
from fmengine.errors import FmengineError
from fmengine.files import cache_folder, replacing

log = logging.getLogger(__name__)

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
PARQUET = ".parquet"

_NUMBER_KEYS = ("label", "labels", "fine_label", "cls", "class", "class_id", "class_idx", "label_id", "target")
_NAME_KEYS = ("class_name", "label_name", "classname", *_NUMBER_KEYS, "category")
_IMAGE_KEYS = ("image", "img", "images", "jpg", "jpeg", "png", "webp")
_CLASS_LISTS = ("classnames.txt", "classes.txt")
_LEAST_IMAGES_FOR_AN_INDEX = 256


def open_shards(root: Path, files: Sequence[Path], request: Request) -> ImageFiles:
    """One split of the tar or parquet files under `root`, which may itself be the only one."""
    if len({file.name.lower().endswith(PARQUET) for file in files}) > 1:
        raise FmengineError(f"{root} holds both tar and parquet files. Keep each kind in a folder of its own.")
    if files[0].name.lower().endswith(PARQUET):
        return ParquetFiles(root, _one_split(root, files, request.split))
    if root.is_file() and not _split_of(root, root):
        return TarFiles(root, files, request)  # its splits, if it has any, are folders in it
    return TarFiles(root, _one_split(root, files, request.split), replace(request, split=SplitChoice()))


def _relative(file: Path, root: Path) -> str:
    return file.name if file == root else str(file.relative_to(root))


def _split_of(file: Path, root: Path) -> str | None:
    """The innermost word decides: train_val_data/val/0.tar is for validation."""
    return next(filter(None, (parse_split(part)[0] for part in reversed(_relative(file, root).split("/")))), None)


def _one_split(root: Path, files: Sequence[Path], choice: SplitChoice) -> list[Path]:
    """In the order of their numbers, padded or not."""
    splits = {file: _split_of(file, root) for file in files}
    chosen = choice.among({*splits.values()} - {None} or {None}, root)
    if chosen and (others := [file for file in files if splits[file] is None]):
        log.warning("Reading the %s split of %s, and not %s or its like.", chosen, root, others[0].name)
    files = [file for file in files if splits[file] == chosen]
    # Hugging Face's names are SPLIT-00000-of-00004, in a folder for each configuration.
    series = {match[1]: file for file in files if (match := re.match(r"(.*)-\d{5}-of-\d{5}", str(file)))}
    if len(series) > 1:
        first, second, *_ = series.values()
        raise FmengineError(
            f"{first} and {second} belong to two splits or configurations, which must not be mixed. "
            "Give a folder that holds only one."
        )
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def _member_name(name: str) -> str | None:
    """As the file would be called once unpacked, or None for litter."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return None if not parts or any(map(is_litter, parts)) else "/".join(parts)


def _is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in LISTED


def _as_folders(
    root: Path, members: Sequence[str], read_marker: Callable[[str], bytes | None], request: Request
) -> tuple[Names, Labels]:
    """The order and classes that the members would have if they were unpacked. Of several splits, one is taken."""
    levels: dict[str, Level] = defaultdict(lambda: Level([], [], []))
    for member in members:
        cut = member.rfind("/") + 1
        prefix, name = member[:cut], member[cut:]
        if not _is_image(name):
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
    _KEPT = ("header_offset", "compress_size", "file_size", "compress_type", "flag_bits", "CRC")

    def __init__(self, file: Path, request: Request) -> None:
        self._archive = archive = zipfile.ZipFile(file)
        members = {name: info for info in archive.infolist() if not info.is_dir() and (name := self._name(info))}
        if any(info.flag_bits & 1 for info in members.values()):
            raise FmengineError(f"{file} is encrypted. Unpack it with its password, and give the folder.")
        names, labels = _as_folders(
            file, list(members), lambda name: archive.read(members[name]) if name in members else None, request
        )
        super().__init__(file, names, labels)
        # A ZipInfo takes half a kilobyte, so each is dropped here and made again when it is needed.
        self._stored_names = Names(members[name].orig_filename for name in names)
        self._fields = np.stack([np.array([getattr(members[name], key) for name in names]) for key in self._KEPT], 1)
        archive.filelist, archive.NameToInfo = [], {}

    @staticmethod
    def _name(info: zipfile.ZipInfo) -> str | None:
        """zipfile takes any name without the UTF-8 flag for DOS's, which only Windows writes."""
        name = info.filename
        if not name.isascii() and not info.flag_bits & 0x800:
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode(errors="surrogateescape" if info.create_system else "strict")
        return _member_name(name)

    def paths(self) -> Iterable[str]:
        return [str(self.root)]

    def read(self, entry: int) -> bytes:
        info = zipfile.ZipInfo(self._stored_names[entry])
        for key, value in zip(self._KEPT, self._fields[entry].tolist(), strict=True):
            setattr(info, key, value)
        try:
            return self._archive.read(info)
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise disk_failure(self.root, error) from None
            raise Unreadable(f"it cannot be unpacked: {error}") from None


class _Member(NamedTuple):
    name: str
    offset: int
    size: int
    number: int | None = None
    """Its class, from the .cls or .json file of the same key, as a number, a name or both."""
    class_name: str | None = None


class TarFiles(ImageFiles):
    """WebDataset's shards are read in their own order, and any other tar as the folder that it would unpack to."""

    def __init__(self, root: Path, shards: Sequence[Path], request: Request) -> None:
        self._shards = [shard.absolute() for shard in shards]
        self._unpacked: IO[bytes] | None = None
        self._compressed: set[int] = set()
        names: list[str] = []
        numbers: list[int | None] = []
        class_names: list[str | None] = []
        places = []
        for owner in range(len(shards)):
            members = _one_image_a_key(self._index(owner), warn=owner == 0)
            places.append(np.array([(owner, m.offset, m.size) for m in members], np.int64).reshape(-1, 3))
            names += (member.name for member in members)
            numbers += (member.number for member in members)
            class_names += (member.class_name for member in members)
        self._places = np.concatenate(places)
        entries = {name: entry for entry, name in enumerate(names)}
        is_image = np.array([_is_image(name) for name in names], bool)
        has_labels = any(value is not None for value in (*numbers, *class_names))
        is_sharded = len(shards) > 1 or bool(re.search(r"\d", shards[0].name))
        is_flat = is_image.all() and not any("/" in name for name in names)
        if is_image.any() and (has_labels or (is_sharded and (is_flat or len(entries) < len(names)))):
            request.split.among([None], root)
            if len(entries) < len(names):  # the keys start again in each shard
                stems = [_relative(shard, root) for shard in shards]
                names = [f"{stems[owner]}/{name}" for owner, name in zip(self._places[:, 0], names, strict=True)]
            order = np.flatnonzero(is_image)
            labels = NO_LABELS
            if has_labels:
                columns = ([column[entry] for entry in order] for column in (names, numbers, class_names))
                kept, labels = _shard_labels(root, *columns)
                order = order[kept]
            listed = Names(names[entry] for entry in order)
        else:
            listed, labels = _as_folders(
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
        try:
            if self._unpacked is not None and owner in self._compressed:
                return os.pread(self._unpacked.fileno(), size, offset)
            with open(self._shards[owner], "rb", buffering=0) as file:
                data = os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise disk_failure(self._shards[owner], error) from None
        if len(data) < size:
            raise FmengineError(f"{self._shards[owner]} has been cut short since it was opened. Copy it again.")
        return data

    def _index(self, owner: int) -> list[_Member]:
        """A tar has no table of contents, so the one that is made by reading every header is kept in the cache."""
        shard = self._shards[owner]
        with contextlib.suppress(OSError, ValueError, TypeError):
            return [_Member(*row) for row in json.loads((cache_folder("tar") / _identity(shard)).read_bytes())]
        try:
            members = self._scan(owner)
        except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
            reason = str(error).partition("\n")[0].rstrip(":")
            raise FmengineError(f"Cannot read {shard}: {reason}. Download or save it again.") from None
        if len(members) >= _LEAST_IMAGES_FOR_AN_INDEX and owner not in self._compressed:
            with contextlib.suppress(OSError), replacing(cache_folder("tar") / _identity(shard)) as draft:
                draft.write_text(json.dumps(members))
        return members

    def _scan(self, owner: int) -> list[_Member]:
        places: dict[str, tuple[int, int]] = {}
        labels: dict[str, tuple[int | None, str | None]] = {}
        with self._shards[owner].open("rb") as file, tarfile.open(fileobj=file) as archive:
            stream: Any = archive.fileobj
            if stream is not file:
                self._compressed.add(owner)
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
                if member.isdir() or not (name := _member_name(member.name)):
                    continue
                is_wanted = _is_image(name) or posixpath.basename(name) in MARKERS
                if is_wanted and not member.isfile():
                    target = posixpath.join(posixpath.dirname(name) if member.issym() else "", member.linkname)
                    places[name] = places.get(posixpath.normpath(target), (0, -1))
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


def _one_image_a_key(members: list[_Member], warn: bool) -> list[_Member]:
    """Where every sample has the same several images, as in x.jpg and x.mask.png, the first plain one is the sample."""
    fields = Counter(member.name[len(_key(member.name)) :] for member in members if _is_image(member.name))
    if len(fields) < 2 or not min(fields.values()) == len({_key(member.name) for member in members}) > 1:
        return members
    if any(re.match(r"\.\d+\.", field) for field in fields):  # cat.0.jpg and dog.0.jpg are just files
        return members
    chosen = min(fields, key=lambda field: field.count("."))
    if warn:
        log.warning("Each sample has the images %s. Reading only %s.", " and ".join(fields), chosen)
    return [member for member in members if member.name == _key(member.name) + chosen]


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
        next((fields[key] for key in _NUMBER_KEYS if type(fields.get(key)) is int), None),
        next((fields[key] for key in _NAME_KEYS if isinstance(fields.get(key), str)), None),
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
        if file.is_file() and len(lines := file.read_text("utf-8-sig", "surrogateescape").splitlines()) > present[-1]:
            return kept, named(labels.numbers, distinct([line.strip() for line in lines if line.strip()]))
    return kept, labels


def _identity(file: Path) -> str:
    """Names what is cached for a file, for as long as the file stays as it is."""
    status = file.stat()
    facts = (str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


class _RowGroup(NamedTuple):
    file: Path
    number: int
    rows: int
    column: str
    copy: Path


class ParquetFiles(ImageFiles):
    """Parquet gives up an image only together with the hundreds in its row group.

    So a group is copied into the cache when any rank first needs it: the bounds of its images, and then their bytes.
    """

    has_file_names = False

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self._files = [file.absolute() for file in files]
        self._groups: list[_RowGroup] = []
        self._locks = [threading.Lock() for _ in range(64)]
        self._copied: set[int] = set()
        try:
            cache = cache_folder("parquet")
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
                folder = cache / _identity(file)
                for number in range(parquet.num_row_groups):
                    rows = parquet.metadata.row_group(number).num_rows
                    self._groups.append(_RowGroup(file, number, rows, column, folder / str(number)))
            if class_names[file] != class_names[self._files[0]]:
                raise FmengineError(f"{files[0]} and {file} name their classes differently. Keep the two sets apart.")
        if not values:
            raise FmengineError(f"{root} holds no images: it has no rows. Give another split.")
        self._ends = np.cumsum([group.rows for group in self._groups])
        stems = [_relative(file, root) for file in files]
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
        try:
            while (data := self._read_copy(group, row)) is None:
                with self._locks[index % len(self._locks)]:
                    if self._read_copy(group, row) is None:
                        self._copy(group)
                        self._copied.add(index)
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
    preferred = [key for key in (*_NUMBER_KEYS, *_NAME_KEYS) if key in schema.names]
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
