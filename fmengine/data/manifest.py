"""The manifest of a prepared set. It appears last, so a folder that has one is whole."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fmengine.config import Encoder
from fmengine.data.arrays import IMAGES, LABELS, ArrayDataset, read_npy
from fmengine.data.dataset import Dataset, ReadRequest
from fmengine.data.latents import LatentDataset
from fmengine.errors import FmengineError

MANIFEST = "manifest.json"
UNFINISHED = ".partial"
"""The suffix of each file while `prepare` works on it."""
VERSION = 2
"""Sets of grey or RGB pixels, which were all that version 1 had, are still written as version 1."""


class Contents(BaseModel):
    """What manifest.json holds."""

    format: str = "fmengine-prepared"
    version: int = VERSION
    count: int = 0
    """Rows of images.npy."""
    shape: tuple[int, int, int] | tuple[int]
    """Height, width and channels, or a table's columns."""
    dtype: str = "uint8"
    source_axes: Literal["HWC", "CHW", "HW", "D"] = "HWC"
    has_labels: bool
    class_names: tuple[str, ...] = ()
    resize_filter: str
    colour_profiles: str | None = None
    """convert or ignore. None if the release that made the set knew no profiles, and ignored them."""
    decoders: tuple[str, ...] = ()
    """The libraries that made the pixels, which differ among themselves by rounding."""
    source_fingerprint: str
    source_revision: str
    """A hash of the size and time of every source file."""
    skipped: dict[str, str] = {}
    """The source's unreadable files, each with the reason."""
    encoder: Encoder | None = None
    """If the rows are a VAE's latents."""

    def to_json(self) -> bytes:
        """Escaped to ASCII, which also carries file names that are not valid UTF-8."""
        return json.dumps(self.model_dump(), indent=2).encode() + b"\n"


def read_manifest(file: Path) -> Contents | None:
    """None if there is no such file, or it is another program's."""
    try:
        values = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    if not isinstance(values, dict) or values.get("format") != Contents.model_fields["format"].default:
        return None
    if values.get("version") not in range(1, VERSION + 1):
        raise FmengineError(f"{file} has format version {values.get('version')}, beyond {VERSION}. Upgrade fmengine.")
    try:
        return Contents.model_validate(values)
    except ValidationError:
        raise FmengineError(f"{file} is damaged. Run `fmengine prepare` again, into a new folder.") from None


def holds_latents(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, LatentDataset)
    contents = read_manifest(file) if (file := Path(source).expanduser() / MANIFEST).is_file() else None
    return bool(contents and contents.encoder)


def open_prepared(folder: Path, contents: Contents, request: ReadRequest) -> Dataset:
    for name in (IMAGES, LABELS) if contents.has_labels else (IMAGES,):
        if not (folder / name).is_file():
            raise FmengineError(f"{folder} lacks {name}. Copy the whole prepared set, or prepare it again.")
    shard = read_npy(folder / IMAGES, request.split)
    if (shard.samples.shape, shard.samples.dtype.name) != ((contents.count, *contents.shape), contents.dtype):
        raise FmengineError(f"{shard.file} is not the array that {MANIFEST} describes. Prepare the set again.")
    axes = "HWC" if len(contents.shape) == 3 else "D"
    asked = replace(request, sides=None, channels=None, deep=True) if contents.encoder else request
    dataset = ArrayDataset([shard._replace(axes=axes, class_names=contents.class_names)], asked)
    dataset.axes = contents.source_axes if contents.source_axes != "HW" or dataset.sample_shape[0] == 1 else "HWC"
    dataset.left_out = tuple(contents.skipped)
    return LatentDataset(dataset, contents.encoder, request, folder) if contents.encoder else dataset
