"""The interval of a solve, and the grids on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fmengine.errors import FmengineError


@dataclass(frozen=True)
class Span:
    start: float
    end: float
    from_noise: bool  # whether `start` is the end nearer to the noise

    @classmethod
    def of(cls, field: Callable[..., Tensor], time_range: tuple[float, float] | None = None) -> "Span":
        """`time_range`, which must lie in the field's own if it has one, or else from noise to data."""
        own = getattr(field, "time_range", None)
        noise, data = _ends((0, 1) if own is None else own)
        start, end = (noise, data) if time_range is None else _ends(time_range)
        if own is not None and not all(min(own) <= t <= max(own) for t in (start, end)):
            raise FmengineError(
                f"time_range {(start, end)} leaves the field's own, {(noise, data)}, where it may be singular. "
                "To run from data to noise, pass field.time_range[::-1]."
            )
        return cls(start, end, from_noise=(start < end) == (noise < data))

    @property
    def length(self) -> float:
        """Negative when time runs backwards."""
        return self.end - self.start

    def reversed(self) -> "Span":
        return Span(self.end, self.start, not self.from_noise)

    def bounds(self, dtype: torch.dtype) -> tuple[float, float]:
        """The least and greatest numbers of `dtype` in the span: rounding to nearest could step outside it."""
        low, high = sorted((self.start, self.end))
        if dtype == torch.float64:
            return low, high
        first, last = np.float32(low), np.float32(high)
        return (
            float(first if float(first) >= low else np.nextafter(first, last)),
            float(last if float(last) <= high else np.nextafter(last, first)),
        )

    def grid(self, steps: int, shift: float = 1.0, cosine: float = 0.0) -> np.ndarray:
        """`steps` + 1 times. A shift above 1 crowds them towards the noise, whichever way the solve runs.

        `cosine`, from 0 to 1, blends even spacing with a cosine's, which crowds them towards both ends.
        """
        even = np.arange(steps + 1) / steps
        shares = even + cosine * (np.sin(np.pi / 2 * even) ** 2 - even)
        shift = shift if self.from_noise else 1 / shift
        times = self.start + self.length * shares / (shares + shift * (1 - shares))
        times[-1] = self.end
        return times


def _ends(time_range: tuple[float, float]) -> tuple[float, float]:
    ends = [float(t) for t in time_range]
    if len(ends) != 2 or ends[0] == ends[1] or not all(map(math.isfinite, ends)):
        raise FmengineError(f"time_range must be two different finite times, not {time_range}.")
    return ends[0], ends[1]
