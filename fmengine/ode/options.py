"""A solve's settings, checked before any work."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fmengine.errors import FmengineError
from fmengine.ode.tableaus import RUNGE_KUTTA


class _Price(NamedTuple):
    """Calls of the field: `step` for every step and `start` once."""

    step: int
    start: int = 0
    fewest_steps: int = 1


FIXED_SOLVERS = (*RUNGE_KUTTA, "multistep")
_PRICES = {name: _Price(len(tableau.nodes)) for name, tableau in RUNGE_KUTTA.items()} | {
    "multistep": _Price(1),
    "heun2": _Price(2),
    "heun3": _Price(3),
    "explicit_adams": _Price(1, start=6, fewest_steps=2),  # its first two steps are RK4's
}
_ITERATING = ("implicit_adams", "fixed_adams")  # a fixed grid, but as many calls as their corrector needs
ADAPTIVE_SOLVERS = ("dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun", "scipy_solver")
SOLVERS = (*_PRICES, *_ITERATING, *ADAPTIVE_SOLVERS)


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
    """CUDA graphs: None uses them where they are safe, True raises where they are not, False never does."""
    kernels: Literal["auto", "triton", "reference"] = "auto"
    """The back end of the solver's own arithmetic."""

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "Options":
        names = cls.__dataclass_fields__.keys()
        if unknown := keywords.keys() - names:
            raise FmengineError(f"There is no option {min(unknown)!r}. The options are {', '.join(names)}.")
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
        if self.kernels not in ("auto", "triton", "reference"):
            raise FmengineError(f"kernels must be 'auto', 'triton' or 'reference', not {self.kernels!r}.")
        self._check_budget()

    def _check_budget(self) -> None:
        budgets = [name for name in ("nfe", "steps") if getattr(self, name) is not None]
        if self.adaptive and (budgets or self.shift != 1):
            raise FmengineError(
                f"{self.solver} chooses its own steps, so it takes a tolerance and no {[*budgets, 'shift'][0]}. "
                f"For a fixed grid, choose a solver from {', '.join(FIXED_SOLVERS)}."
            )
        if self.solver in _ITERATING and budgets != ["steps"]:
            raise FmengineError(f"{self.solver} iterates, so its nfe cannot be set. Give it steps instead.")
        if not self.adaptive and len(budgets) != 1:
            raise FmengineError(f"{self.solver} takes fixed steps: give it either nfe or steps.")

    @property
    def adaptive(self) -> bool:
        return self.solver in ADAPTIVE_SOLVERS

    @property
    def iterates(self) -> bool:
        """Whether the number of evaluations depends on the sample."""
        return self.solver not in _PRICES

    def grid_steps(self, evaluations_per_call: int) -> int:
        """The number of steps of a fixed grid."""
        if self.nfe is None:
            assert self.steps is not None, "an adaptive solver has no grid"
            return self.steps
        price = _PRICES[self.solver]
        each, once = price.step * evaluations_per_call, price.start * evaluations_per_call
        steps = max((self.nfe - once) // each, price.fewest_steps)
        if (spent := once + steps * each) != self.nfe:
            raise FmengineError(
                f"{self.solver} cannot spend exactly nfe={self.nfe}, at {each} a step. Try {spent} or {spent + each}."
            )
        return steps


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise FmengineError(f"{name} must be a whole number, at least {least}, not {value!r}.")
