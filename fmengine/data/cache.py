"""What is kept in the cache for a data set's files, and when it goes.

Only entries named by `identity` are ever removed: the cache may have been pointed at a folder that is in other use.
"""

import fcntl
import hashlib
import os
import re
import shutil
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

_IDLE_SECONDS = 30 * 24 * 3600


def identity(*files: Path) -> str:
    """Names what is cached for these files, for as long as they stay as they are."""
    digest = hashlib.sha256()
    for file in files:
        status = file.stat()
        digest.update(ascii((str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()[:32]


def remove_idle(cache: Path) -> None:
    """For small files, each of which is touched whenever it is read."""
    for entry in _entries(cache):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > _IDLE_SECONDS:
                entry.unlink()


def hold(folder: Path, holder: object) -> None:
    """For large copies, which processes share: `folder` is removed once no holder is left in any of them.

    What a killed process leaves behind goes when the next one holds a folder beside it.
    """
    while True:
        lock = folder.with_suffix(".lock").open("a+b")
        with suppress(OSError):  # on a file system without locks, nothing is ever removed
            fcntl.flock(lock, fcntl.LOCK_SH)
        if _is_in_place(lock):
            break
        lock.close()
    weakref.finalize(holder, _let_go, lock, folder.parent)
    _remove_unheld(folder.parent)


def _let_go(lock: IO[bytes], cache: Path) -> None:
    lock.close()
    _remove_unheld(cache)


def _remove_unheld(cache: Path) -> None:
    for folder in _entries(cache):
        with suppress(OSError), folder.with_suffix(".lock").open("a+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_in_place(lock):
                shutil.rmtree(folder, ignore_errors=True)
                os.unlink(lock.name)


def _is_in_place(lock: IO[bytes]) -> bool:
    """Another process may have removed it between its opening and its locking."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
    return False


def _entries(cache: Path) -> set[Path]:
    return {entry.with_suffix("") for entry in cache.glob("*") if re.fullmatch(r"[0-9a-f]{32}(\.lock)?", entry.name)}
