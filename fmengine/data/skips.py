"""When unreadable files stop being a few odd ones and become a broken data set."""

import logging
import math
import threading

from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

MOST_SHARE = 0.01
ALWAYS_ALLOWED = 10  # so that one bad file among fifty does not count as 2%

_lock = threading.Lock()


def record_skip(skipped: dict[str, str], name: str, reason: str, total: int) -> None:
    """Name the file the first time it is met, and stop once too many of the `total` are known to be bad."""
    with _lock:
        if name not in skipped:
            skipped[name] = reason
            log.warning("Skipping %r: %s", name, reason)
        if len(skipped) == total or len(skipped) > max(ALWAYS_ALLOWED, MOST_SHARE * total):
            raise _too_many(skipped, f"{len(skipped):,} of {total:,} files")


class SkipRate:
    """Random draws show a share above the limit long before one rank has met that many bad files."""

    def __init__(self, skipped: dict[str, str]) -> None:
        self._skipped = skipped
        self._drawn = self._unreadable = 0

    def add(self, drawn: int, unreadable: int) -> None:
        with _lock:
            self._drawn += drawn
            self._unreadable += unreadable
            expected = MOST_SHARE * self._drawn
            # Six standard deviations: chance alone must not stop a run on a set within the limit.
            if len(self._skipped) > ALWAYS_ALLOWED and self._unreadable > expected + 6 * math.sqrt(expected) + 6:
                raise _too_many(self._skipped, f"{self._unreadable:,} of the {self._drawn:,} files drawn so far")


def _too_many(skipped: dict[str, str], count: str) -> FmengineError:
    name, reason = next(iter(skipped.items()))
    return FmengineError(
        f"{count} cannot be read, more than {MOST_SHARE:.0%}; the first is {name!r}: {reason}. "
        "Repair or remove them, or copy the data set again."
    )
