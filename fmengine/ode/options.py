"""What is asked of a solve: the method, found by its name, the settings and the span of time. All are checked first."""

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fmengine.errors import FmengineError

Weights = tuple[float, ...]


@dataclass(frozen=True)
class Tableau:
    """Stage i is evaluated at t + nodes[i]·h. Row i of `rows` weighs slopes 0..i to give the next stage's state.

    The last row gives the step's result.
    """

    nodes: Weights
    rows: tuple[Weights, ...]


@dataclass(frozen=True)
class Method:
    runs_in: Literal["fixed", "dopri5", "torchdiffeq"]
    calls_a_step: int = 0  # 0 where the number depends on the sample
    calls_to_start: int = 0
    fewest_steps: int = 1
    adaptive: bool = False
    tableau: Tableau | None = None

    @property
    def iterates(self) -> bool:
        return not self.calls_a_step


def runge_kutta(nodes: Weights, rows: tuple[Weights, ...]) -> Method:
    return Method("fixed", len(nodes), tableau=Tableau(nodes, rows))


METHODS = {
    "euler": runge_kutta(nodes=(0,), rows=((1,),)),
    "midpoint": runge_kutta(nodes=(0, 1 / 2), rows=((1 / 2,), (0, 1))),
    "heun": runge_kutta(nodes=(0, 1), rows=((1,), (1 / 2, 1 / 2))),
    # Kutta's 3/8 rule, which is what torchdiffeq, and so the paper, calls rk4.
    "rk4": runge_kutta((0, 1 / 3, 2 / 3, 1), ((1 / 3,), (-1 / 3, 1), (1, -1, 1), (1 / 8, 3 / 8, 3 / 8, 1 / 8))),
    "multistep": Method("fixed", calls_a_step=1),
    "heun2": Method("torchdiffeq", calls_a_step=2),
    "heun3": Method("torchdiffeq", calls_a_step=3),
    "explicit_adams": Method("torchdiffeq", 1, calls_to_start=6, fewest_steps=2),  # its first two steps are RK4's
    "implicit_adams": Method("torchdiffeq"),
    "fixed_adams": Method("torchdiffeq"),
    "dopri5": Method("dopri5", adaptive=True),
    "dopri8": Method("torchdiffeq", adaptive=True),
    "bosh3": Method("torchdiffeq", adaptive=True),
    "fehlberg2": Method("torchdiffeq", adaptive=True),
    "adaptive_heun": Method("torchdiffeq", adaptive=True),
    "scipy_solver": Method("torchdiffeq", adaptive=True),
}
SOLVERS = tuple(METHODS)
FIXED_SOLVERS = tuple(name for name, method in METHODS.items() if method.runs_in == "fixed")
ADAPTIVE_SOLVERS = tuple(name for name, method in METHODS.items() if method.adaptive)

_BACK_ENDS = ("auto", "triton", "reference")
# Each of these sizes a table or a buffer.
_LIMITS = {"nfe": 10**6, "steps": 10**6, "frames": 10**5, "probes": 10**4, "batch_size": 10**7}


@dataclass(frozen=True)
class Options:
    solver: str = "dopri5"
    """euler, midpoint, heun, rk4, multistep, dopri5, or the name of another torchdiffeq method."""
    atol: float = 1e-5
    rtol: float = 1e-5
    nfe: int | None = None
    """Evaluations a sample, for a fixed-step solver."""
    steps: int | None = None
    """The same budget in steps, in place of `nfe`."""
    shift: float = 1.0
    """Above 1, a fixed grid takes shorter steps near the noise; below 1, near the data."""
    time_range: tuple[float, float] | None = None
    """Start and end. By default the field's own, or (0, 1)."""
    trajectory: bool = False
    """Also return the states on the way: at every step of a fixed grid, or at `frames` evenly spaced times."""
    frames: int = 33
    batch_size: int | None = None
    """The most samples that the field sees at once. By default, as many as the first batch has."""
    max_steps: int = 10_000
    """An adaptive solver gives a sample up after this many steps, rejected ones included."""
    graphs: bool | None = None
    """CUDA graphs: None uses them for a `capturable` field, True uses them or raises, and False never does."""
    kernels: Literal["auto", "triton", "reference"] = "auto"
    """The back end of the solver's own arithmetic. A solve's default is the field's `kernels`, if it has one."""

    @classmethod
    def for_field(cls, field: object, **keywords: Any) -> "Options":
        names = cls.__dataclass_fields__.keys()
        if unknown := keywords.keys() - names:
            raise FmengineError(f"There is no option {min(unknown)!r}. The options are {', '.join(names)}.")
        # A user's module may well have `kernels` of another kind.
        if isinstance(kernels := getattr(field, "kernels", None), str) and kernels in _BACK_ENDS:
            keywords.setdefault("kernels", kernels)
        return cls(**keywords)

    def __post_init__(self) -> None:
        if self.solver not in SOLVERS:
            raise FmengineError(f"There is no solver {self.solver!r}. Choose from {', '.join(SOLVERS)}.")
        for name in ("nfe", "steps", "batch_size", "max_steps"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_count("frames", self.frames, least=2)
        if not (0 < self.atol < math.inf and 0 <= self.rtol < math.inf):
            raise FmengineError(f"atol must be above 0 and rtol at least 0, not {self.atol} and {self.rtol}.")
        if not 0 < self.shift < math.inf:
            raise FmengineError(f"shift must be above 0, not {self.shift}. 1 gives a uniform grid.")
        if self.kernels not in _BACK_ENDS:
            raise FmengineError(f"kernels must be 'auto', 'triton' or 'reference', not {self.kernels!r}.")
        self._check_budget()

    def _check_budget(self) -> None:
        budgets = [name for name in ("nfe", "steps") if getattr(self, name) is not None]
        if self.adaptive and (budgets or self.shift != 1):
            raise FmengineError(
                f"{self.solver} chooses its own steps, so it takes a tolerance and no {[*budgets, 'shift'][0]}. "
                f"For a fixed grid, choose a solver from {', '.join(FIXED_SOLVERS)}."
            )
        if self.method.iterates and not self.adaptive and budgets != ["steps"]:
            raise FmengineError(f"{self.solver} iterates, so its nfe cannot be set. Give it steps instead.")
        if not self.adaptive and len(budgets) != 1:
            raise FmengineError(f"{self.solver} takes fixed steps: give it either nfe or steps.")

    @property
    def method(self) -> Method:
        return METHODS[self.solver]

    @property
    def adaptive(self) -> bool:
        return self.method.adaptive

    def grid_steps(self, evaluations_per_call: int) -> int:
        """The number of steps of a fixed grid."""
        if self.nfe is None:
            assert self.steps is not None, "an adaptive solver has no grid"
            return self.steps
        method = self.method
        each, once = method.calls_a_step * evaluations_per_call, method.calls_to_start * evaluations_per_call
        steps = max((self.nfe - once) // each, method.fewest_steps)
        if (spent := once + steps * each) != self.nfe:
            raise FmengineError(
                f"{self.solver} cannot spend exactly nfe={self.nfe}, at {each} a step. Try {spent} or {spent + each}."
            )
        return steps


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)) or int(value) < least:
        raise FmengineError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    if int(value) > _LIMITS.get(name, math.inf):
        raise FmengineError(f"{name} can be at most {_LIMITS[name]:,}, not {int(value):,}. Ask for fewer.")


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
        return (low, high) if dtype == torch.float64 else _float32_within(low, high)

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


@functools.lru_cache(maxsize=64)
def _float32_within(low: float, high: float) -> tuple[float, float]:
    first, last = np.float32(low), np.float32(high)
    return (
        float(first if float(first) >= low else np.nextafter(first, last)),
        float(last if float(last) <= high else np.nextafter(last, first)),
    )


def _ends(time_range: tuple[float, float]) -> tuple[float, float]:
    ends = [float(t) for t in time_range]
    if len(ends) != 2 or ends[0] == ends[1] or not all(map(math.isfinite, ends)):
        raise FmengineError(f"time_range must be two different finite times, not {time_range}.")
    return ends[0], ends[1]
