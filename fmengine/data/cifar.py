"""CIFAR and downsampled ImageNet as their authors publish them: batches of rows, each three colour planes."""

import logging
import math
import pickle
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from fmengine.data.arrays import Shard, StoredArray, npz_keys, open_npz
from fmengine.data.labels import SplitChoice, parse_split
from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

_CIFAR10 = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_CIFAR = (*_CIFAR10, *(f"{name}.bin" for name in _CIFAR10), "train", "test")  # the last two are CIFAR-100's
_IMAGENET_PICKLES = (*(f"train_data_batch_{number}" for number in range(1, 11)), "val_data")
_IMAGENET = (*_IMAGENET_PICKLES, *(f"{name}.npz" for name in _IMAGENET_PICKLES))
_MOST_OTHER_MEMBERS = 32  # an archive of photographs is turned down without reading to its end


def is_batch_file(name: str) -> bool:
    return name in _CIFAR + _IMAGENET


def find_batch_files(folder: Path) -> list[Path]:
    """Files called just train or test are as often lists of image names, so CIFAR-100's need its `meta` too."""
    names = [name for name in _CIFAR + _IMAGENET if name not in ("train", "test") or (folder / "meta").is_file()]
    return [folder / name for name in names if (folder / name).is_file()]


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
    """CIFAR's .tar.gz, read in one pass with nothing unpacked to disk. Nothing if it is another archive."""
    shards, others = {}, 0
    with tarfile.open(file) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            stream = archive.extractfile(member) if member.isfile() else None
            if stream and name in _CIFAR:
                shards[name] = _read_stream(file, name, stream)
            elif (others := others + 1) > _MOST_OTHER_MEMBERS:
                return []
    return [shards[name] for name in _choose(list(shards), choice, file)] if shards else []


def _choose(names: list[str], choice: SplitChoice, source: Path) -> list[str]:
    """One split's batches, in their authors' order."""
    splits = {name: parse_split(name)[0] or "train" for name in names}
    chosen = choice.among(set(splits.values()), source)
    names = [name for name in _CIFAR + _IMAGENET if splits.get(name) == chosen]
    if len({re.sub(r"\d+", "", name) for name in names}) > 1:
        raise FmengineError(f"{source} holds batches of two kinds. Keep each kind in a folder of its own.")
    published = 10 if names[0] in _IMAGENET else 5
    if "_batch_" in names[0] and len(names) < published:
        log.warning("Reading only %d of the %d published training batches from %s.", len(names), published, source)
    return names


def _read_stream(file: Path, name: str, stream: IO[bytes]) -> Shard:
    if name.endswith(".bin"):
        records = np.frombuffer(stream.read(), np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        arrays = {"labels": records[:, 0], "data": records[:, 1:]}
    else:
        arrays = _unpickle(stream, ("data", "labels", "fine_labels"))
    return _shard(file, name, {key: StoredArray.of(array) for key, array in arrays.items()})


def _shard(file: Path, name: str, arrays: dict[str, StoredArray]) -> Shard:
    rows, labels = arrays.get("data"), arrays.get("labels") or arrays.get("fine_labels")
    side = math.isqrt(rows.shape[1] // 3) if rows and len(rows.shape) == 2 else 0
    if rows is None or labels is None or rows.shape[1:] != (3 * side * side,):
        raise FmengineError(f"{file}: {name} lacks the `data` rows and `labels` that a batch of that name has.")
    if name in _IMAGENET:
        labels = StoredArray.of(labels.view().astype(np.int64) - 1)  # these count from 1
    shape = (rows.shape[0], 3, side, side)
    return Shard(file, StoredArray(shape, rows.dtype, lambda: rows.view().reshape(shape)), labels, "CHW")


class _Recorded:
    """Stands in for each global that the batches' pickles name, so that nothing is imported or run."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_Recorded):
    def value(self) -> np.dtype:
        dtype = np.dtype(_text(self.state[1]) + _text(self.arguments[0]))
        if dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {dtype}, not of numbers")
        return dtype


class _Array(_Recorded):
    def value(self) -> np.ndarray:
        _, shape, dtype, fortran, data = self.state
        return np.frombuffer(data, dtype.value()).reshape(shape, order="F" if fortran else "C")


class _BufferArray(_Recorded):
    """An array under protocol 5."""

    def value(self) -> np.ndarray:
        data, dtype, shape, order = self.arguments
        return np.frombuffer(data, dtype.value()).reshape(shape, order=order)


class _Scalar(_Recorded):
    def value(self) -> np.ndarray:
        dtype, data = self.arguments
        return np.frombuffer(data, dtype.value())[0]


_NUMPY = {"_reconstruct": _Array, "ndarray": _Array, "dtype": _Dtype, "_frombuffer": _BufferArray, "scalar": _Scalar}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY:
            return type(name, (_NUMPY[name],), {})  # a throwaway, as a pickle can set attributes on what it gets
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes under protocol 2
            return lambda text, _: str.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no data set needs")


def _unpickle(stream: IO[bytes], keys: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Those of `keys` that the pickled dictionary has, as arrays."""
    try:
        content = {_text(key): value for key, value in _Unpickler(stream, encoding="bytes").load().items()}
        return {key: _array(content[key]) for key in keys if key in content}
    except (AttributeError, TypeError, IndexError, OverflowError, MemoryError) as error:
        raise pickle.UnpicklingError(f"it is not a dictionary of arrays ({error})") from None


def _array(value: Any) -> np.ndarray:
    if isinstance(value, list):
        return np.array([item.value() if isinstance(item, _Scalar) else int(item) for item in value])
    return value.value()


def _text(value: bytes | str) -> str:
    """Python 2's strings arrive as bytes."""
    return value.decode("latin-1") if isinstance(value, bytes) else value
