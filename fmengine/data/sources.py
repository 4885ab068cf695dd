"""From what a user gives to the right kind of data set."""

import logging
import lzma
import os
import pickle
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fmengine.config.schema import MOST_SIDE
from fmengine.data.archives import ZipFiles, relative
from fmengine.data.arrays import IMAGES, ArrayDataset, Shard, StoredArray, read_npy, read_npz
from fmengine.data.cifar import find_batch_files, is_batch_file, read_archive, read_batch_files
from fmengine.data.dataset import Dataset, ReadRequest
from fmengine.data.decode import SUFFIXES
from fmengine.data.folder import FolderFiles, ImageFiles, Names, labelled, tree_on_disk, walk
from fmengine.data.images import ImageDataset
from fmengine.data.labels import NO_LABELS, SPLITS, SplitChoice, by_number, parse_split
from fmengine.data.manifest import MANIFEST, UNFINISHED, open_prepared, read_manifest
from fmengine.data.map_style import MapStyleDataset, as_array
from fmengine.data.parquet import PARQUET, ParquetFiles
from fmengine.data.tars import TARS, TarFiles
from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

_KINDS = "a folder of images, a .npy, .npz, .zip or .tif file, or tar or parquet files"
_MOST_PICTURES_BESIDE_SHARDS = 10
_FIRST_SHARD = re.compile(r"(?<!\d)00+[01](?!\d)")
_DAMAGE = (
    *(OSError, ValueError, EOFError, NotImplementedError),
    *(pickle.UnpicklingError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def open_dataset(
    path: Any,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    held_out: bool = False,
    *,
    colour_profiles: str = "convert",
    format_version: int = 2,
    axes: str | None = None,
    deep: bool | None = None,
    suggested: Collection[str] = (),
) -> Dataset:
    """The data at `path`, which may also be a tensor, an array or a map-style data set.

    With no `image_size`, N or (H, W), images keep their size, and unless `channels` is given their channels too.
    Those of the two that are named in `suggested` give way to what float or 16-bit data has. Of a source with several
    splits, `path:test` reads that one; the default is the training split, or another if `held_out`.

    `axes` settles an array's order: HWC, CHW or HW. If it is `suggested`, it counts only where the size, the channels
    and the array's shape leave the order open. `deep` is False to insist on 8-bit pixels and True on floats.
    With `format_version=1`, classes and pixels are those that runs of that format were begun with.
    """
    is_path = isinstance(path, str | os.PathLike)
    source, split = parse_path(path) if is_path else (path, None)
    if channels is not None and channels < 1:
        raise FmengineError(f"Samples cannot have {channels} channels. Ask for 1 or more.")
    if colour_profiles not in ("convert", "ignore") or axes not in (None, "HWC", "CHW", "HW", "D"):
        raise FmengineError(
            f"colour_profiles is convert or ignore, and axes HWC, CHW or HW: not {colour_profiles!r} and {axes!r}."
        )
    is_old = format_version == 1
    request = ReadRequest(
        _sides(image_size),
        channels,
        SplitChoice(split, held_out),
        convert_profiles=colour_profiles == "convert" and not is_old,
        as_version_1=is_old,
        axes=axes,
        deep=False if is_old else deep,
        suggested=frozenset(suggested),
    )
    if not is_path:
        return _open_object(source, request)
    try:
        dataset = _open_folder(source, request) if source.is_dir() else _open_file(source, request)
    except FmengineError:
        raise
    except _DAMAGE as error:
        cure = "Check the file and its permissions." if isinstance(error, OSError) else "Download or save it again."
        raise FmengineError(f"Cannot read {source}: {str(error).partition(chr(10))[0]}. {cure}") from None
    dataset.path = source
    return dataset


def parse_path(path: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The file or folder, and the split if the path ends by naming one."""
    text = os.path.expanduser(path)
    stem, _, split = text.rpartition(":")
    return (Path(stem), split) if stem and split in SPLITS and not os.path.exists(text) else (Path(text), None)


def _sides(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = np.broadcast_to(size, 2).tolist() if np.shape(size) in ((), (2,)) else [0]
    if not all(isinstance(side, int) and 1 <= side <= MOST_SIDE for side in sides):
        raise FmengineError(f"The size is {size}, but a side must be from 1 to {MOST_SIDE:,} px. Give N, or H and W.")
    return sides[0], sides[1]


def _open_object(source: Any, request: ReadRequest) -> Dataset:
    if isinstance(source, Dataset):
        asked = request.for_deep_data() if source.deep else request
        channels, *sides = source.sample_shape
        if sides and (asked.sides not in (None, tuple(sides)) or asked.channels not in (None, channels)):
            raise FmengineError(
                f"The data set was opened with samples of shape {source.sample_shape}, and another is asked for. "
                "Open it with the same size and channels, or give its path."
            )
        return source
    if isinstance(source, Tensor | np.ndarray):
        return ArrayDataset([Shard(None, StoredArray.of(as_array(source)))], request)
    if isinstance(source, tuple) and len(source) == 2 and all(isinstance(x, Tensor | np.ndarray) for x in source):
        samples, labels = (StoredArray.of(as_array(part)) for part in source)
        return ArrayDataset([Shard(None, samples, labels)], request)
    if hasattr(source, "to_numpy"):  # a data frame, whose [] picks columns
        return _open_object(source.to_numpy(), request)
    if hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, dict | bytes):
        return MapStyleDataset(source, request)
    raise FmengineError(
        f"A {type(source).__name__} cannot be read by position, which shuffling and resuming need. "
        "Give a path, a tensor, an array, or a data set with __len__ and __getitem__."
    )


def _open_file(file: Path, request: ReadRequest) -> Dataset:
    name = file.name.lower()
    if not file.exists():
        raise FmengineError(f"{file} does not exist. Give {_KINDS}.")
    if is_batch_file(file.name):
        return ArrayDataset(read_batch_files([file], request.split), request)
    if name.endswith(".npy"):
        return ArrayDataset([read_npy(file, request.split)], request)
    if name.endswith(".npz"):
        return ArrayDataset([read_npz(file, request)], request)
    if name.endswith(TARS) and (batches := read_archive(file, request.split)):
        return ArrayDataset(batches, request)
    if name.endswith((*TARS, PARQUET)):
        return ImageDataset(_open_shards(file, [file], request), request)
    if name.endswith(".zip"):
        return ImageDataset(ZipFiles(file, request), request)
    if name.endswith(tuple(SUFFIXES)):  # one picture, or a stack of pages
        request.split.among([None], file)
        stack = FolderFiles(file.parent, Names([file.name]), NO_LABELS)
        stack.has_file_names = False
        return ImageDataset(stack, request)
    raise FmengineError(f"{file} is not a data set that fmengine reads. Give {_KINDS}.")


def _open_folder(folder: Path, request: ReadRequest) -> Dataset:
    if contents := read_manifest(folder / MANIFEST):
        return open_prepared(folder, contents, request)
    if (folder / (MANIFEST + UNFINISHED)).exists():
        raise FmengineError(f"{folder} is an unfinished prepared set. Run the same `fmengine prepare` again.")
    if (folder / IMAGES).is_file():
        return ArrayDataset([read_npy(folder / IMAGES, request.split)], request)
    if batches := find_batch_files(folder):
        return ArrayDataset(read_batch_files(batches, request.split), request)
    tree = tree_on_disk(folder)
    names = Names(walk(tree, request))
    # Shards often come with a picture or two for their README, and a few photographs with their backup.tar.
    shards = _shards(folder, request) if len(names) <= _MOST_PICTURES_BESIDE_SHARDS and not request.as_version_1 else []
    if shards and (not names or _FIRST_SHARD.search(shards[0].name)):
        return ImageDataset(_open_shards(folder, shards, request), request)
    if names:
        if request.split.named:
            raise FmengineError(f"An image folder takes no :{request.split.named}. Give the split's own folder.")
        return ImageDataset(FolderFiles(folder, *labelled(tree, names, request)), request)
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    inside = [entry for entry in entries if entry.is_dir() or entry.name.endswith((".npy", ".npz", ".zip", *TARS))]
    cure = f"Give one data set in it, such as {inside[0]}" if inside else "Give a folder of JPEG, PNG or WebP files"
    raise FmengineError(f"{folder} holds no images. {cure}.")


def _shards(folder: Path, request: ReadRequest) -> list[Path]:
    tree = tree_on_disk(folder, {suffix[suffix.rfind(".") :] for suffix in (*TARS, PARQUET)})
    names = walk(tree, request, refuse_splits=False)
    return [folder / name for name in names if name.lower().endswith((*TARS, PARQUET))]


def _open_shards(root: Path, files: Sequence[Path], request: ReadRequest) -> ImageFiles:
    """One split of the tar or parquet files under `root`, which may itself be the only one."""
    if len({file.name.lower().endswith(PARQUET) for file in files}) > 1:
        raise FmengineError(f"{root} holds both tar and parquet files. Keep each kind in a folder of its own.")
    if files[0].name.lower().endswith(PARQUET):
        return ParquetFiles(root, _one_split(root, files, request.split))
    if root.is_file() and not _split_of(root, root):
        return TarFiles(root, files, request)  # its splits, if it has any, are folders in it
    return TarFiles(root, _one_split(root, files, request.split), replace(request, split=SplitChoice()))


def _split_of(file: Path, root: Path) -> str | None:
    """The innermost word decides: train_val_data/val/0.tar is for validation."""
    return next(filter(None, (parse_split(part)[0] for part in reversed(relative(file, root).split("/")))), None)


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
    return sorted(files, key=by_number)
