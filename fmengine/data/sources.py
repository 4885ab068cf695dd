"""From a user's path to the right kind of data set."""

import os
import pickle
import tarfile
import zipfile
import zlib
from pathlib import Path

from fmengine.config import DataConfig
from fmengine.data.array_files import IMAGES, read_npy, read_npz
from fmengine.data.arrays import ArrayDataset, Shard
from fmengine.data.batch_files import find_batch_files, is_batch_file, read_archive, read_batch_files
from fmengine.data.checkerboard import Checkerboard
from fmengine.data.dataset import Dataset
from fmengine.data.folder import FolderDataset
from fmengine.data.listing import list_images
from fmengine.data.manifest import MANIFEST, UNFINISHED, read_manifest, read_prepared
from fmengine.data.splits import SPLITS, SplitChoice
from fmengine.errors import FmengineError

_ARCHIVES = (".tar", ".tar.gz", ".tgz")
_DAMAGE = (OSError, ValueError, EOFError, pickle.UnpicklingError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def open_training_set(config: DataConfig) -> Dataset:
    if config.kind == "checkerboard":
        return Checkerboard()
    if not config.path:
        raise FmengineError("No training data is named. Add --set data.path=path/to/images.")
    return open_dataset(config.path, config.image_size, config.channels)


def open_dataset(
    path: str | Path, image_size: int | None = None, channels: int | None = None, held_out: bool = False
) -> Dataset:
    """An image folder, a prepared set, a .npy or .npz file, or CIFAR's or downsampled ImageNet's batches.

    With no `image_size`, images keep their size, and unless `channels` is given their channels too. Of a source
    with several splits, `path:test` reads that one; the default is the training split, or another if `held_out`.
    """
    if (image_size is not None and image_size < 1) or channels not in (None, 1, 3):
        raise FmengineError(f"The size must be 1 or more and the channels 1 or 3, not {image_size} and {channels}.")
    source, split = parse_path(path)
    choice = SplitChoice(split, held_out)
    try:
        if source.is_dir():
            return _open_folder(source, choice, image_size, channels)
        if not source.exists():
            raise FmengineError(f"{source} does not exist. Give an image folder, a .npy or a .npz file.")
        return ArrayDataset(_read_file(source, choice), image_size, channels)
    except FmengineError:
        raise
    except _DAMAGE as error:
        cure = "Check the file and its permissions." if isinstance(error, OSError) else "Download or save it again."
        raise FmengineError(f"Cannot read {source}: {str(error).partition(chr(10))[0]}. {cure}") from None


def parse_path(path: str | Path) -> tuple[Path, str | None]:
    """The file or folder, and the split if the path ends by naming one."""
    text = os.path.expanduser(path)
    stem, _, split = text.rpartition(":")
    return (Path(stem), split) if stem and split in SPLITS and not os.path.exists(text) else (Path(text), None)


def _read_file(file: Path, choice: SplitChoice) -> list[Shard]:
    name = file.name.lower()
    if is_batch_file(file.name):
        return read_batch_files([file], choice)
    if name.endswith(".npy"):
        return [read_npy(file, choice)]
    if name.endswith(".npz"):
        return [read_npz(file, choice)]
    if name.endswith(_ARCHIVES):
        return read_archive(file, choice)
    cure = "Unpack it and give the folder" if name.endswith(".zip") else "Give an image folder, a .npy or a .npz file"
    raise FmengineError(f"{file} is not a data set that fmengine reads. {cure}.")


def _open_folder(folder: Path, choice: SplitChoice, image_size: int | None, channels: int | None) -> Dataset:
    if manifest := read_manifest(folder / MANIFEST):
        return ArrayDataset([read_prepared(folder, manifest, choice)], image_size, channels, manifest.class_names)
    if (folder / (MANIFEST + UNFINISHED)).exists():
        raise FmengineError(f"{folder} is an unfinished prepared set. Run the same `fmengine prepare` again.")
    if (folder / IMAGES).is_file():
        return ArrayDataset([read_npy(folder / IMAGES, choice)], image_size, channels)
    if batches := find_batch_files(folder):
        return ArrayDataset(read_batch_files(batches, choice), image_size, channels)
    if names := list_images(folder):
        if choice.named:
            raise FmengineError(f"An image folder takes no :{choice.named}. Give the split's own folder.")
        return FolderDataset(folder, names, image_size, channels)
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    inside = [entry for entry in entries if entry.is_dir() or entry.name.endswith((".npy", ".npz", *_ARCHIVES))]
    cure = f"Give one data set in it, such as {inside[0]}" if inside else "Give a folder of JPEG, PNG or WebP files"
    raise FmengineError(f"{folder} holds no images. {cure}.")
