"""Arrays in .npy and .npz files, read through a memory map and never unpickled."""

import math
import mmap
import shutil
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np

from fmengine.errors import FmengineError

_MOST_UNPACKED_IN_MEMORY = 128 * 2**20


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    dtype: np.dtype
    view: Callable[[], np.ndarray]
    """The whole array, read-only. Dropping the view unmaps it, which keeps resident memory flat."""

    @classmethod
    def of(cls, array: np.ndarray) -> "StoredArray":
        return cls(array.shape, array.dtype, lambda: array)


def open_npy(path: Path) -> StoredArray:
    return _map(path.open("rb"), str(path))


def npz_keys(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def open_npz(path: Path, key: str) -> StoredArray:
    name = f"{path} ({key})"
    with zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{key}.npy")
        with archive.open(member) as stream:
            if member.file_size <= _MOST_UNPACKED_IN_MEMORY:
                shape, order, dtype = _read_header(stream, name)
                return StoredArray.of(np.frombuffer(stream.read(), dtype).reshape(shape, order=order))
            if member.compress_type != zipfile.ZIP_STORED:
                return _map(_unpack(stream, name), name)
    return _map(_seek_member(path, member), name)


def _read_header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype]:
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise FmengineError(f"{name} holds Python objects, and loading them could run code. Save a numeric array.")
    return shape, "F" if fortran else "C", dtype


def _map(file: IO[bytes], name: str) -> StoredArray:
    """Takes over `file`, which stands at the start of an array."""

    def view() -> np.ndarray:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(memory) < offset + math.prod(shape) * dtype.itemsize:
            raise FmengineError(f"{name} is cut short: it cannot hold an array of shape {shape}. Copy it again.")
        return np.ndarray(shape, dtype, memory, offset, order=order)

    weakref.finalize(view, file.close)
    shape, order, dtype = _read_header(file, name)
    offset = file.tell()
    view()
    return StoredArray(shape, dtype, view)


def _seek_member(path: Path, member: zipfile.ZipInfo) -> IO[bytes]:
    """An uncompressed member's bytes follow a 30-byte header, which ends with the lengths of two more fields."""
    file = path.open("rb")
    file.seek(member.header_offset)
    file.seek(sum(struct.unpack("<26xHH", file.read(30))), 1)
    return file


def _unpack(stream: IO[bytes], name: str) -> IO[bytes]:
    """Into a nameless file, which the system frees however the process ends."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        shutil.copyfileobj(stream, file, 2**20)
        file.seek(0)
    except OSError as error:
        raise FmengineError(
            f"Cannot unpack {name} into {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a disk with room."
        ) from None
    return file
