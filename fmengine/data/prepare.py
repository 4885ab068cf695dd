"""`prepare`: decode and resize a data set once, into arrays that training maps into memory."""

import hashlib
import importlib.metadata
import io
import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from fmengine.data import dali
from fmengine.data.arrays import IMAGES, LABELS
from fmengine.data.batches import read_batches
from fmengine.data.dataset import PIXELS, Dataset
from fmengine.data.images import ImageDataset
from fmengine.data.labels import printable
from fmengine.data.latents import Encoding
from fmengine.data.manifest import MANIFEST, UNFINISHED, VERSION, Contents, read_manifest
from fmengine.data.sources import open_dataset
from fmengine.errors import FmengineError
from fmengine.files import locked
from fmengine.ranks import joined
from fmengine.vae import Vae

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 5.0
_BATCH_BYTES = 4 * 2**20
_LOCK = ".lock"

OnBatch = Callable[[int, int], object]


@dataclass(frozen=True)
class Prepared:
    """What `prepare` made. Its text is the summary to print."""

    out: Path
    manifest: Contents
    already_done: bool = False

    def __str__(self) -> str:
        count, dtype, (*sides, channels) = self.manifest.count, np.dtype(self.manifest.dtype), self.manifest.shape
        if not sides:
            samples = f"rows of {channels:,} {dtype} columns"
        elif encoder := self.manifest.encoder:
            _, height, width = encoder.picture_shape(*sides)
            samples = f"pictures of {width}×{height} px as {channels // 4}-channel latents of {sides[1]}×{sides[0]}"
        else:
            kind = {1: "grey", 3: "RGB"}.get(channels) if dtype == PIXELS else None
            samples = f"{kind or f'{channels}-channel {dtype}'} images of {sides[1]}×{sides[0]} px"
        megabytes = count * _bytes_each(self.manifest) / 1e6
        text = (
            f"{printable(str(self.out))} {'already holds' if self.already_done else 'holds'} {count:,} {samples} "
            f"({megabytes:,.1f} MB), {'with' if self.manifest.has_labels else 'no'} labels."
        )
        if self.manifest.skipped:
            text += f" Unreadable files left out: {len(self.manifest.skipped):,}, named in {MANIFEST}."
        if self.manifest.colour_profiles is None:
            text += " An earlier release began it, ignoring colour profiles and dataset.json; --overwrite reads them."
        return text


def prepare(
    source: Any,
    out: str | Path,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    overwrite: bool = False,
    progress: OnBatch | None = None,
    colour_profiles: str = "convert",
    axes: str | None = None,
    encoder: str | Path | None = None,
) -> Prepared:
    """Write `out`/images.npy, labels.npy if there are labels, and manifest.json. Run again, it resumes.

    `source` is whatever `open_dataset` takes. `progress(done, total)` is called after each batch. With an
    `encoder`, a VAE's folder or Hugging Face id, the rows are its latents, and every rank of a job calls this.
    """
    out = Path(out).expanduser()
    if out.exists() and not out.is_dir():
        raise FmengineError(f"{out} is a file, and a prepared set is a folder. Choose another name.")
    earlier = None if overwrite else read_manifest(_draft(out, MANIFEST)) or read_manifest(out / MANIFEST)
    is_old = earlier is not None and earlier.colour_profiles is None  # it is finished as it was begun
    vae = None if encoder is None else Vae(encoder)
    if vae and channels not in (None, channels := vae.encoder.picture_channels):
        raise FmengineError(f"{encoder} takes {channels}-channel pictures. Leave out --channels.")
    reading: dict[str, Any] = {"colour_profiles": colour_profiles, "format_version": 1 if is_old else 2, "axes": axes}
    dataset = open_dataset(source, size, channels, deep=False if vae else None, **reading)
    if dataset.encoder:
        raise FmengineError(f"{source} is a prepared set of latents already. Train on it as it is.")
    if dataset.path and dataset.path.resolve() in [path.resolve() for path in (out, out / IMAGES, out / LABELS)]:
        raise FmengineError(f"Writing to {out} would replace the source. Choose another folder.")
    if dataset.conditions is not None:
        raise FmengineError("A prepared set holds no conditions. Prepare the samples and their conditions one by one.")
    if dataset.why_unlabelled:
        log.warning("The set will have no labels: %s.", dataset.why_unlabelled)
    profiles = None if is_old else colour_profiles
    if vae is None:
        return _write(_Job(dataset, out, profiles, overwrite, progress))
    with joined() as ranks:
        encoding = Encoding(dataset, vae, ranks)

        def lead() -> Prepared:
            with closing(encoding):
                return _write(_Job(dataset, out, profiles, overwrite, progress, encoding))

        if not ranks.is_first:
            encoding.follow()
        return ranks.on_first_rank(lead)


@dataclass(frozen=True)
class _Job:
    dataset: Dataset
    out: Path
    colour_profiles: str | None
    overwrite: bool
    progress: OnBatch | None
    encoding: Encoding | None = None


def _write(job: _Job) -> Prepared:
    dataset, out = job.dataset, job.out
    try:
        with locked(out, f"Another `fmengine prepare` is writing {out}. Wait for it to end."):
            try:
                return _prepare(job)
            finally:
                (out / _LOCK).unlink(missing_ok=True)  # a finished set is only read, and the folder may be the user's
    except OSError as error:
        raise FmengineError(
            f"Cannot write {out}: {error.strerror}. Put that right and run the same command, which resumes."
        ) from None
    finally:
        dataset.release(len(dataset))


def _prepare(job: _Job) -> Prepared:
    dataset, out, overwrite, manifest = job.dataset, job.out, job.overwrite, _describe(job.dataset, job.colour_profiles)
    if job.encoding:
        latents = {"shape": job.encoding.row_shape, "dtype": "float32", "encoder": job.encoding.encoder}
        manifest = manifest.model_copy(update={"version": VERSION, "source_axes": "HWC", **latents})
    finished, unfinished = read_manifest(out / MANIFEST), read_manifest(_draft(out, MANIFEST))
    if finished and _same_job(finished, manifest) and not overwrite:
        open_dataset(out)  # raises if a file has been lost since
        return Prepared(out, finished, already_done=True)
    if unfinished and _same_job(unfinished, manifest):
        manifest = unfinished
    elif unfinished and not overwrite:
        raise FmengineError(
            f"{out} holds an unfinished set of another size or encoder, or its source has changed. "
            "Pass --overwrite to start anew."
        )
    else:
        if not overwrite and {*out.iterdir()} - {_scratch(out), out / _LOCK}:
            raise FmengineError(f"{out} exists. Choose another name, or pass --overwrite.")
        _save_progress(out, manifest)
    _write_images(job, manifest)
    _publish(dataset, out, manifest)
    return Prepared(out, manifest)


def _describe(dataset: Dataset, colour_profiles: str | None) -> Contents:
    channels, *sides = dataset.sample_shape
    revision = hashlib.sha256()
    for path in dataset.source_files():
        status = os.stat(path) if os.path.exists(path) else None
        revision.update(repr(status and (status.st_size, status.st_mtime_ns)).encode())
    return Contents(
        version=1 if dataset.dtype == PIXELS and sides and channels in (1, 3) else VERSION,
        shape=(sides[0], sides[1], channels) if sides else (channels,),
        dtype=dataset.dtype.name,
        source_axes=dataset.axes,
        has_labels=dataset.labels is not None,
        class_names=dataset.class_names,
        resize_filter=(
            f"centre crop to {'a square' if len({*sides}) < 2 else 'that aspect'}, "
            "then antialiased bicubic (Keys, a = -0.5)"
        ),
        colour_profiles=colour_profiles,
        source_fingerprint=dataset.fingerprint,
        source_revision=revision.hexdigest()[:32],
    )


def _same_job(first: Contents, second: Contents) -> bool:
    fields = {"shape", "class_names", "resize_filter", "colour_profiles", "source_fingerprint", "source_revision"}
    same_vae = (first.encoder and first.encoder.checksum) == (second.encoder and second.encoder.checksum)
    return same_vae and first.model_dump(include=fields) == second.model_dump(include=fields)


def _write_images(job: _Job, manifest: Contents) -> None:
    """Append to the draft from where the saved manifest says it is sound."""
    dataset, out, progress, encoding = job.dataset, job.out, job.progress, job.encoding
    draft, image_bytes = _draft(out, IMAGES), _bytes_each(manifest)
    draft.touch()
    if draft.stat().st_size < len(_header(manifest)) + manifest.count * image_bytes:
        manifest.count, manifest.skipped = 0, {}
    dataset.skipped.update(manifest.skipped)
    remaining = _readable_positions(dataset, manifest)[manifest.count :]
    on_gpu = isinstance(dataset, ImageDataset) and not dataset.deep and torch.cuda.is_available()
    manifest.decoders = tuple(sorted({*manifest.decoders, *_decoders(dataset, on_gpu)}))
    batch_size = min(max(_BATCH_BYTES // image_bytes, 1), 64 if dataset.costly else 4096)
    with (
        draft.open("r+b") as file,
        closing(
            encoding.batches(remaining)
            if encoding
            else read_batches(dataset, remaining, batch_size, "cuda" if on_gpu else "cpu")
        ) as batches,
    ):
        file.truncate(file.seek(len(_header(manifest)) + manifest.count * image_bytes))
        saved_at = time.monotonic()
        for batch in batches:
            file.write(batch.x.cpu().numpy().astype(manifest.dtype, copy=False).data)
            manifest.count += len(batch.x)
            if time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                _save_rows(file, dataset, out, manifest)
                saved_at = time.monotonic()
            dataset.release(done := int(batch.indices[-1]) + 1)
            if progress is not None:
                progress(done, len(dataset))
        file.seek(0)
        file.write(_header(manifest))
        _save_rows(file, dataset, out, manifest)


def _publish(dataset: Dataset, out: Path, manifest: Contents) -> None:
    """An older set stays whole until here, and the manifest is absent while the arrays change places."""
    if dataset.labels is not None:
        with _draft(out, LABELS).open("wb") as file:
            np.save(file, dataset.labels[_readable_positions(dataset, manifest)])
            _sync(file)
    (out / MANIFEST).unlink(missing_ok=True)
    (out / LABELS).unlink(missing_ok=True)
    for name in (LABELS, IMAGES, MANIFEST) if manifest.has_labels else (IMAGES, MANIFEST):
        _draft(out, name).replace(out / name)


def _readable_positions(dataset: Dataset, manifest: Contents) -> np.ndarray:
    """Row k of the images is the k-th of these, as far as the rows go."""
    if not manifest.skipped:
        return np.arange(len(dataset))
    return np.flatnonzero([str(dataset.name(position)) not in manifest.skipped for position in range(len(dataset))])


def _decoders(dataset: Dataset, on_gpu: bool) -> list[str]:
    if not isinstance(dataset, ImageDataset):
        return []
    if dataset.deep:
        return [f"{package} {importlib.metadata.version(package)}" for package in ("imagecodecs", "tifffile")]
    pillow = f"Pillow {importlib.metadata.version('pillow')}"
    return [pillow, f"DALI on a {'GPU' if on_gpu else 'CPU'}"] if dali.is_installed() else [pillow]


def _bytes_each(manifest: Contents) -> int:
    return math.prod(manifest.shape) * np.dtype(manifest.dtype).itemsize


def _header(manifest: Contents) -> bytes:
    """NumPy leaves room for the first axis to grow, so the length does not depend on the count."""
    header = io.BytesIO()
    description = {
        "descr": np.dtype(manifest.dtype).str,
        "fortran_order": False,
        "shape": (manifest.count, *manifest.shape),
    }
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


def _save_rows(file: IO[bytes], dataset: Dataset, out: Path, manifest: Contents) -> None:
    _sync(file)
    manifest.skipped = dict(sorted(dict(dataset.skipped).items()))
    _save_progress(out, manifest)


def _save_progress(out: Path, manifest: Contents) -> None:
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
