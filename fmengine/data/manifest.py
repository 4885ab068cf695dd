"""The manifest of a prepared set. It appears last, so a folder that has one is whole."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fmengine.data.array_files import IMAGES, LABELS, read_npy
from fmengine.data.arrays import Shard
from fmengine.data.splits import SplitChoice
from fmengine.errors import FmengineError

MANIFEST = "manifest.json"
UNFINISHED = ".partial"
"""The suffix of each file while `prepare` works on it."""
VERSION = 1


class Manifest(BaseModel):
    format: str = "fmengine-prepared"
    version: int = VERSION
    count: int = 0
    """Rows of images.npy."""
    shape: tuple[int, int, int]
    """Height, width and channels."""
    has_labels: bool
    class_names: tuple[str, ...] = ()
    resize_filter: str
    decoders: tuple[str, ...] = ()
    """The libraries that made the pixels, which differ among themselves by rounding."""
    source_fingerprint: str
    source_revision: str
    """A hash of the size and time of every source file."""
    skipped: dict[str, str] = {}
    """The source's unreadable files, each with the reason."""

    def to_json(self) -> bytes:
        """Escaped to ASCII, which also carries file names that are not valid UTF-8."""
        return json.dumps(self.model_dump(), indent=2).encode() + b"\n"


def read_manifest(file: Path) -> Manifest | None:
    """None if there is no such file, or it is another program's."""
    try:
        values = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(values, dict) or values.get("format") != Manifest.model_fields["format"].default:
        return None
    if values.get("version") != VERSION:
        raise FmengineError(f"{file} has format version {values.get('version')}, not {VERSION}. Upgrade fmengine.")
    try:
        return Manifest.model_validate(values)
    except ValidationError:
        raise FmengineError(f"{file} is damaged. Run `fmengine prepare` again, into a new folder.") from None


def read_prepared(folder: Path, manifest: Manifest, choice: SplitChoice) -> Shard:
    for name in (IMAGES, LABELS) if manifest.has_labels else (IMAGES,):
        if not (folder / name).is_file():
            raise FmengineError(f"{folder} lacks {name}. Copy the whole prepared set, or prepare it again.")
    shard = read_npy(folder / IMAGES, choice)
    if shard.images.shape != (manifest.count, *manifest.shape):
        raise FmengineError(f"{shard.file} is not the array that {MANIFEST} describes. Prepare the set again.")
    return shard
