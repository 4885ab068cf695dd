"""Writes that survive a power cut, and write failures put into words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from fmengine.errors import FmengineError
from fmengine.files import replacing


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FmengineError(
            f"Cannot write {path}: {cause}. Nothing saved earlier is harmed. "
            "Check the disk's free space, quota and permissions, then run the same command again."
        ) from None


def flush_to_disk(path: Path) -> None:
    """A file's bytes, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    with writing(path), replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
        flush_to_disk(draft)
