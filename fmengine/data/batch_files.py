"""CIFAR and downsampled ImageNet as their authors publish them: batches of rows, each three colour planes."""

import math
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from fmengine.data.arrays import Shard
from fmengine.data.inert_pickle import load_arrays
from fmengine.data.npy import StoredArray, npz_keys, open_npz
from fmengine.data.splits import SplitChoice, parse_split
from fmengine.errors import FmengineError

_CIFAR10 = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
_CIFAR100 = re.compile(r"train|test")
_IMAGENET = re.compile(r"(train_data_batch_\d+|val_data)(\.npz)?")
_MOST_OTHER_MEMBERS = 32  # an archive of photographs is turned down without reading to its end


def is_batch_file(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_CIFAR10, _CIFAR100, _IMAGENET))


def read_batch_files(files: Sequence[Path], choice: SplitChoice) -> list[Shard]:
    by_name = {file.name: file for file in files}
    shards = []
    for name in _choose(list(by_name), choice, files[0].parent):
        file = by_name[name]
        if file.suffix == ".npz":
            shards.append(
                _shard(file, name, {key: open_npz(file, key) for key in {"data", "labels"} & {*npz_keys(file)}})
            )
        else:
            with file.open("rb") as stream:
                shards.append(_read_stream(file, name, stream))
    return shards


def read_archive(file: Path, choice: SplitChoice) -> list[Shard]:
    """CIFAR's .tar.gz, read in one pass with nothing unpacked to disk."""
    shards, others = {}, 0
    with tarfile.open(file) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            stream = archive.extractfile(member) if member.isfile() else None
            if stream and (_CIFAR10.fullmatch(name) or _CIFAR100.fullmatch(name)):
                shards[name] = _read_stream(file, name, stream)
            elif (others := others + 1) > _MOST_OTHER_MEMBERS:
                shards.clear()
                break
    if not shards:
        raise FmengineError(f"{file} is not CIFAR's python or binary archive. Unpack it and give the folder.")
    return [shards[name] for name in _choose(list(shards), choice, file)]


def _choose(names: list[str], choice: SplitChoice, source: Path) -> list[str]:
    """One split's batches in their numbers' order."""
    splits = {name: parse_split(name)[0] or "train" for name in names}
    chosen = choice.among(set(splits.values()), source)
    names = sorted((name for name in names if splits[name] == chosen), key=lambda name: (len(name), name))
    if len({Path(name).suffix for name in names}) > 1:
        raise FmengineError(f"{source} holds the same batches in two formats. Keep each in a folder of its own.")
    numbers = [int(match[0]) for name in names if (match := re.search(r"\d+", name))]
    if len(numbers) > 1 and (missing := {*range(1, numbers[-1])} - {*numbers}):
        raise FmengineError(f"{source} lacks batch {min(missing)}. Download or unpack the data set again.")
    return names


def _read_stream(file: Path, name: str, stream: IO[bytes]) -> Shard:
    if name.endswith(".bin"):
        records = np.frombuffer(stream.read(), np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        arrays = {"labels": records[:, 0], "data": records[:, 1:]}
    else:
        arrays = load_arrays(stream, ("data", "labels", "fine_labels"))
    return _shard(file, name, {key: StoredArray.of(array) for key, array in arrays.items()})


def _shard(file: Path, name: str, arrays: dict[str, StoredArray]) -> Shard:
    rows, labels = arrays.get("data"), arrays.get("labels") or arrays.get("fine_labels")
    side = math.isqrt(rows.shape[1] // 3) if rows and len(rows.shape) == 2 else 0
    if rows is None or labels is None or rows.shape[1:] != (3 * side * side,):
        raise FmengineError(f"{file}: {name} lacks the `data` rows and `labels` that a batch of that name has.")
    if _IMAGENET.fullmatch(name):
        labels = StoredArray.of(labels.view().astype(np.int64) - 1)  # these count from 1
    shape = (rows.shape[0], 3, side, side)
    return Shard.checked(file, StoredArray(shape, rows.dtype, lambda: rows.view().reshape(shape)), labels)
