"""Every fixed-step method as the same data: where to evaluate, and how to combine the latest slopes after each time."""

import functools
from dataclasses import dataclass

import numpy as np

from fmengine.ode.span import Span
from fmengine.ode.tableaus import RUNGE_KUTTA, Tableau

_PREDICTOR_SLOPES = 3
_CORRECTOR_SLOPES = 4
_STEPS_FOR_FULL_COSINE = 20  # with fewer, it would leave the middle too coarse


@dataclass(frozen=True)
class Schedule:
    """Stage j of step i evaluates the field at (x, times[i, j]), then adds weights[i, j] · slopes to x.

    Slopes are listed oldest first: those carried over from earlier steps, then this step's. x0 stands in for
    the slope before the first, and zeros for any before that.
    """

    grid: np.ndarray  # [steps + 1]: the time that x has reached before and after each step
    times: np.ndarray  # [steps, stages]
    weights: np.ndarray  # [steps, stages, carried + stages]

    @property
    def stages(self) -> int:
        return self.times.shape[1]

    @property
    def carried(self) -> int:
        return self.weights.shape[2] - self.stages


@functools.lru_cache(maxsize=64)
def build_schedule(solver: str, span: Span, steps: int, shift: float) -> Schedule:
    if solver != "multistep":
        return runge_kutta(RUNGE_KUTTA[solver], span.grid(steps, shift))
    # The method is weakest at the ends, with no history at one and no corrector at the other. That is also where an
    # image's field turns fastest: its largest components near the noise, its smallest near the data.
    return multistep(span.grid(steps, shift, cosine=min(1, steps / _STEPS_FOR_FULL_COSINE)))


def runge_kutta(tableau: Tableau, grid: np.ndarray) -> Schedule:
    """x moves from one stage's state to the next, so the weights are differences of the tableau's rows."""
    rows = np.array([row + (0,) * (len(tableau.rows) - len(row)) for row in tableau.rows])
    sizes = np.diff(grid)[:, None]
    return Schedule(grid, grid[:-1, None] + sizes * tableau.nodes, sizes[:, None] * np.diff(rows, axis=0, prepend=0))


def multistep(grid: np.ndarray) -> Schedule:
    """Adams–Bashforth, with an Adams–Moulton corrector that costs no evaluation.

    The slope at a predicted point first corrects the step that led there, then helps to predict the next. The first
    steps use the slopes that there are, which leaves the method third order on an even grid and fourth on a cosine.
    """
    steps = len(grid) - 1
    weights = np.zeros((steps, 1, max(_PREDICTOR_SLOPES + 1, _CORRECTOR_SLOPES)))
    predicted = np.zeros(0)
    for step, row in enumerate(weights[:, 0]):
        known = grid[: step + 1]
        if step:
            corrected = _quadrature(known[-_CORRECTOR_SLOPES:], grid[step - 1], grid[step])
            row[-len(corrected) :] += corrected
            row[-len(predicted) - 1 : -1] -= predicted
        predicted = _quadrature(known[-_PREDICTOR_SLOPES:], grid[step], grid[step + 1])
        row[-len(predicted) :] += predicted
    return Schedule(grid, grid[:-1, None], weights)


def _quadrature(nodes: np.ndarray, start: float, end: float) -> np.ndarray:
    """Weights that integrate, from start to end, the polynomial through values at `nodes`."""
    powers = np.arange(len(nodes))
    scaled = (nodes - start) / (end - start)  # keeps the Vandermonde matrix well conditioned on a fine grid
    return (end - start) * np.linalg.solve(scaled ** powers[:, None], 1 / (powers + 1))
