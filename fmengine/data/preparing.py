"""`prepare`: decode and resize a data set once, into arrays that training maps into memory."""

import fcntl
import hashlib
import importlib.metadata
import io
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch

from fmengine.data import dali
from fmengine.data.array_files import IMAGES, LABELS
from fmengine.data.batches import read_batches
from fmengine.data.dataset import Dataset
from fmengine.data.folder import FolderDataset
from fmengine.data.manifest import MANIFEST, UNFINISHED, Manifest, read_manifest
from fmengine.data.resize import FILTER
from fmengine.data.sources import open_dataset, parse_path
from fmengine.errors import FmengineError
from fmengine.files import refuse_existing

_SECONDS_BETWEEN_SAVES = 5.0
_BATCH_BYTES = 4 * 2**20

Progress = Callable[[int, int], object]


@dataclass(frozen=True)
class Prepared:
    """What `prepare` made. Its text is the summary to print."""

    out: Path
    manifest: Manifest
    already_done: bool = False

    def __str__(self) -> str:
        count, (height, width, channels) = self.manifest.count, self.manifest.shape
        megabytes = count * height * width * channels / 1e6
        text = (
            f"{self.out} {'already holds' if self.already_done else 'holds'} {count:,} "
            f"{'RGB' if channels == 3 else 'grey'} images of {width}×{height} px "
            f"({megabytes:,.1f} MB), {'with' if self.manifest.has_labels else 'no'} labels."
        )
        if self.manifest.skipped:
            text += f" Unreadable files left out: {len(self.manifest.skipped):,}, named in {MANIFEST}."
        return text


def prepare(
    source: str | Path,
    out: str | Path,
    size: int,
    channels: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Prepared:
    """Write `out`/images.npy, labels.npy if there are labels, and manifest.json. Run again, it resumes.

    `progress(done, total)` is called after each batch.
    """
    out = Path(out).expanduser()
    dataset = open_dataset(source, size, channels)
    source_path = parse_path(source)[0].resolve()
    if out.resolve() == source_path or source_path in [(out / name).resolve() for name in (IMAGES, LABELS)]:
        raise FmengineError(f"Writing to {out} would replace the source. Choose another folder.")
    if out.exists() and not out.is_dir():
        raise FmengineError(f"{out} is a file, and a prepared set is a folder. Choose another name.")
    try:
        with _locked(out):
            return _prepare(dataset, out, overwrite, progress)
    except OSError as error:
        raise FmengineError(
            f"Cannot write {out}: {error.strerror}. Put that right and run the same command, which resumes."
        ) from None


def _prepare(dataset: Dataset, out: Path, overwrite: bool, progress: Progress | None) -> Prepared:
    manifest = _describe(dataset)
    finished, unfinished = read_manifest(out / MANIFEST), read_manifest(_draft(out, MANIFEST))
    if finished and _same_job(finished, manifest) and not overwrite:
        open_dataset(out)  # raises if a file has been lost since
        return Prepared(out, finished, already_done=True)
    if unfinished and _same_job(unfinished, manifest):
        manifest = unfinished
    elif unfinished and not overwrite:
        raise FmengineError(
            f"{out} holds an unfinished set of another size, or its source has changed. Pass --overwrite to start anew."
        )
    else:
        if [*out.iterdir()] != [_scratch(out)]:
            refuse_existing(out, overwrite)
        _save_progress(out, manifest)
    _write_images(dataset, out, manifest, progress)
    _publish(dataset, out, manifest)
    return Prepared(out, manifest)


def _describe(dataset: Dataset) -> Manifest:
    channels, height, width = dataset.sample_shape
    revision = hashlib.sha256()
    for path in dataset.source_files():
        status = os.stat(path) if os.path.exists(path) else None
        revision.update(repr(status and (status.st_size, status.st_mtime_ns)).encode())
    return Manifest(
        shape=(height, width, channels),
        has_labels=dataset.labels is not None,
        class_names=dataset.class_names,
        resize_filter=FILTER,
        source_fingerprint=dataset.fingerprint,
        source_revision=revision.hexdigest()[:32],
    )


def _same_job(first: Manifest, second: Manifest) -> bool:
    fields = {"shape", "resize_filter", "source_fingerprint", "source_revision"}
    return first.model_dump(include=fields) == second.model_dump(include=fields)


def _write_images(dataset: Dataset, out: Path, manifest: Manifest, progress: Progress | None) -> None:
    """Append to the draft from where the saved manifest says it is sound."""
    draft, image_bytes = _draft(out, IMAGES), math.prod(manifest.shape)
    draft.touch()
    if draft.stat().st_size < len(_header(manifest)) + manifest.count * image_bytes:
        manifest.count, manifest.skipped = 0, {}
    dataset.skipped.update(manifest.skipped)
    remaining = _readable_positions(dataset, manifest)[manifest.count :]
    on_gpu = isinstance(dataset, FolderDataset) and torch.cuda.is_available()
    manifest.decoders = tuple(sorted({*manifest.decoders, *_decoders(dataset, on_gpu)}))
    batch_size = min(max(_BATCH_BYTES // image_bytes, 1), 64 if isinstance(dataset, FolderDataset) else 4096)
    with (
        draft.open("r+b") as file,
        read_batches(dataset, remaining, batch_size, "cuda" if on_gpu else "cpu") as batches,
    ):
        file.truncate(file.seek(len(_header(manifest)) + manifest.count * image_bytes))
        saved_at = time.monotonic()
        for batch in batches:
            file.write(batch.x.cpu().numpy().data)
            manifest.count += len(batch.x)
            if time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                _save_rows(file, dataset, out, manifest)
                saved_at = time.monotonic()
            if progress is not None:
                progress(int(batch.indices[-1]) + 1, len(dataset))
        file.seek(0)
        file.write(_header(manifest))
        _save_rows(file, dataset, out, manifest)


def _publish(dataset: Dataset, out: Path, manifest: Manifest) -> None:
    """An older set stays whole until here, and the manifest is absent while the arrays change places."""
    if dataset.labels is not None:
        with _draft(out, LABELS).open("wb") as file:
            np.save(file, dataset.labels[_readable_positions(dataset, manifest)])
            _sync(file)
    (out / MANIFEST).unlink(missing_ok=True)
    (out / LABELS).unlink(missing_ok=True)
    for name in (LABELS, IMAGES, MANIFEST) if manifest.has_labels else (IMAGES, MANIFEST):
        _draft(out, name).replace(out / name)


def _readable_positions(dataset: Dataset, manifest: Manifest) -> np.ndarray:
    """Row k of the images is the k-th of these, as far as the rows go."""
    if not manifest.skipped:
        return np.arange(len(dataset))
    return np.flatnonzero([str(dataset.name(position)) not in manifest.skipped for position in range(len(dataset))])


def _decoders(dataset: Dataset, on_gpu: bool) -> list[str]:
    if not isinstance(dataset, FolderDataset):
        return []
    pillow = f"Pillow {importlib.metadata.version('pillow')}"
    return [pillow, f"DALI on a {'GPU' if on_gpu else 'CPU'}"] if dali.is_installed() else [pillow]


def _header(manifest: Manifest) -> bytes:
    """NumPy leaves room for the first axis to grow, so the length does not depend on the count."""
    header = io.BytesIO()
    description = {"descr": "|u1", "fortran_order": False, "shape": (manifest.count, *manifest.shape)}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


def _save_rows(file: IO[bytes], dataset: Dataset, out: Path, manifest: Manifest) -> None:
    _sync(file)
    manifest.skipped = dict(sorted(dataset.skipped.copy().items()))
    _save_progress(out, manifest)


def _save_progress(out: Path, manifest: Manifest) -> None:
    with _scratch(out).open("wb") as file:
        file.write(manifest.to_json())
        _sync(file)
    _scratch(out).replace(_draft(out, MANIFEST))


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _draft(out: Path, name: str) -> Path:
    return out / (name + UNFINISHED)


def _scratch(out: Path) -> Path:
    return out / f".{MANIFEST}"


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    folder = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FmengineError(f"Another `fmengine prepare` is writing {out}. Wait for it to end.") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(folder)
