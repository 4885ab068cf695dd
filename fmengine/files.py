"""Where caches live, and how a file appears whole or not at all, and who may write a folder."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fmengine.errors import FmengineError


def cache_folder(name: str) -> Path:
    """A folder for things that can be computed again, under $FMENGINE_CACHE or ~/.cache/fmengine."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fmengine"
    folder = Path(os.environ.get("FMENGINE_CACHE") or default) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_taken(path: Path) -> bool:
    """An empty folder is free to use; anything else is the user's."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def refuse_existing(path: Path, overwrite: bool) -> None:
    if is_taken(path) and not overwrite:
        raise FmengineError(f"{path} exists. Choose another name, or pass --overwrite.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden name, with `path`'s suffix, that takes its place if the block ends well.

    An empty folder is filled and not replaced: it may be a mount point, or somebody's working directory.
    """
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    fill = path.is_dir() and not is_taken(path)
    draft = (path if fill else path.parent) / f".{uuid.uuid4().hex[:8]}.{path.name[-200:]}"
    try:
        yield draft
        if not fill or not draft.is_dir():
            draft.replace(path)
            return
        for file in sorted(draft.iterdir(), key=lambda file: file.name == "manifest.json"):  # which marks it whole
            file.rename(path / file.name)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, busy_message: str) -> Iterator[None]:
    """Make the folder if need be, and be its only writer. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FmengineError(busy_message) from None
        except OSError as error:
            raise FmengineError(f"Cannot lock {folder}: {error.strerror}. Use a file system with flock.") from None
        yield


@contextmanager
def in_utf8(path: Path) -> Iterator[Path]:
    """A name for an existing file or folder that safetensors and TensorBoard take: its own need not be UTF-8."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield path if str(path).isprintable() else Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
