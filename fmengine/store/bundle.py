"""The format of checkpoints and exports: a config, a manifest, and one safetensors file for each part.

A part (the weights, their EMA, an optimiser moment) holds whole float32 tensors by parameter name, so nothing in a
bundle depends on the ranks or the ZeRO stage that wrote it.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, NonNegativeInt, StringConstraints, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fmengine.config import FORMAT_VERSION, Config, migrated, parse_config
from fmengine.errors import FmengineError
from fmengine.files import in_utf8, replacing
from fmengine.store.disk import flush_to_disk, writing

CONFIG = "config.json"
MANIFEST = "manifest.json"

Tensors = dict[str, Tensor]
Parts = Iterable[tuple[str, Tensors]]
PartName = Annotated[str, StringConstraints(pattern=r"^\w+$")]  # so that a manifest cannot point outside its folder


class DamagedError(FmengineError):
    """A stored file is missing or is not what was written."""


class StepRecord(BaseModel):
    loss: float | None
    """None if the step was skipped."""
    gradient_norm: float | None
    unreadable_images: NonNegativeInt


class ResumeState(BaseModel):
    """What resuming needs besides tensors."""

    updates: NonNegativeInt
    """Steps that changed the weights: all but the skipped ones."""
    data_fingerprint: str
    unlogged: dict[int, StepRecord]
    """The steps since the last row of metrics."""


class Manifest(BaseModel):
    format_version: int
    step: NonNegativeInt
    sha256: dict[PartName, str]
    progress: ResumeState | None
    """None in an export."""


@dataclass(frozen=True)
class Bundle:
    path: Path
    config: Config
    manifest: Manifest

    @classmethod
    def open(cls, path: Path, parts: Iterable[str] | None = None) -> "Bundle":
        """Read the JSON, and check the named parts (by default all) against their checksums."""
        try:
            manifest = Manifest.model_validate(read_versioned(path / MANIFEST))
        except ValidationError:
            raise DamagedError(f"{path / MANIFEST} is not an fmengine manifest.") from None
        bundle = cls(path, parse_config(migrated(_read_json(path / CONFIG))), manifest)
        with ThreadPoolExecutor() as pool:
            list(pool.map(bundle._verify, manifest.sha256 if parts is None else parts))
        return bundle

    @property
    def step(self) -> int:
        return self.manifest.step

    def read(self, part: str) -> Tensors:
        """Memory-mapped, so that a rank pays only for the slices that it touches."""
        file = _part_file(self.path, part)
        try:
            with in_utf8(file) as name:
                return load_file(name)
        except SafetensorError as error:
            raise DamagedError(f"{file} is not a safetensors file ({error}).") from None

    def _verify(self, part: str) -> None:
        file = _part_file(self.path, part)
        if part not in self.manifest.sha256:
            raise FmengineError(f"{self.path} has no `{part}`, only {', '.join(self.manifest.sha256)}.")
        if not file.is_file():
            raise DamagedError(f"{file} is missing.")
        if _sha256(file) != self.manifest.sha256[part]:
            raise DamagedError(f"{file} is damaged or cut short: its checksum does not match.")


def write_bundle(
    path: Path,
    config: Config,
    step: int,
    parts: Parts,
    progress: ResumeState | None = None,
    texts: Mapping[str, str] | None = None,
    add_files: Callable[[Path], object] = lambda folder: None,
) -> None:
    """`path` appears whole or not at all. Lazy `parts` are in memory one at a time."""
    with writing(path):
        with replacing(path) as draft:
            draft.mkdir()
            for name, text in {**(texts or {}), CONFIG: config.to_json()}.items():
                (draft / name).write_text(text, encoding="utf-8")
            add_files(draft)
            digests = {}
            for part, tensors in parts:
                digests[part] = _write_part(draft, part, tensors)
                del tensors  # before the next part is made
            manifest = Manifest(format_version=FORMAT_VERSION, step=step, sha256=digests, progress=progress)
            (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
            for written in (*draft.rglob("*"), draft):
                flush_to_disk(written)
        flush_to_disk(path.parent)


def read_versioned(file: Path) -> dict[str, Any]:
    values = _read_json(file)
    version = values.get("format_version")
    if not isinstance(version, int):
        raise DamagedError(f"{file} has no format_version.")
    if version > FORMAT_VERSION:
        raise FmengineError(f"{file} has format {version}; this release reads {FORMAT_VERSION}. Upgrade fmengine.")
    return values


def _read_json(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise DamagedError(f"{file} is missing.") from None
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise DamagedError(f"{file} is damaged or cut short: it is not a JSON object.")
    return values


def _write_part(folder: Path, part: str, tensors: Tensors) -> str:
    file = _part_file(folder, part)
    save_file(tensors, file)
    shutil.copymode(folder / CONFIG, file)  # safetensors ignores the umask, which locks a user's group out
    return _sha256(file)


def _part_file(folder: Path, part: str) -> Path:
    return folder / f"{part}.safetensors"


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
