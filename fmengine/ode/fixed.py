"""Every fixed-step method as the same data, a `Schedule`, and the loop that follows one."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from fmengine.ode import samples
from fmengine.ode.field import Flow
from fmengine.ode.graphs import Graphs, Work
from fmengine.ode.options import Method, Options, Span, Tableau
from fmengine.ode.samples import OnProgress, Rows, Status
from fmkernels.ode import StageSums

_PREDICTOR_SLOPES = 3
_CORRECTOR_SLOPES = 4
_STEPS_FOR_FULL_COSINE = 20  # with fewer, it would leave the middle too coarse
_STEPS_FOR_FULL_ORDER = 10  # and twice as many under guidance


@dataclass(frozen=True)
class Schedule:
    """Stage j of step i evaluates the field at (x, times[i, j]), then adds weights[i, j] · slopes to x.

    Slopes are listed oldest first: those carried over from earlier steps, then this step's. Zeros stand in for
    those before the first.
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
def build_schedule(method: Method, span: Span, steps: int, shift: float, guided: bool = False) -> Schedule:
    if method.tableau:
        return _runge_kutta(method.tableau, span.grid(steps, shift))
    # The method is weakest at the ends, with no history at one and no corrector at the other. That is also where an
    # image's field turns fastest: its largest components near the noise, its smallest near the data.
    grid = span.grid(steps, shift, cosine=min(1, steps / _STEPS_FOR_FULL_COSINE))
    # Towards the data a flow pulls hard on whatever strays, and harder if guided. Over long steps a parabola through
    # the slopes then overshoots, where a line does not.
    is_coarse = span.from_noise and steps < _STEPS_FOR_FULL_ORDER * (1 + guided)
    return _multistep(grid, linear_from=math.ceil(steps / 2) if is_coarse else steps)


def _runge_kutta(tableau: Tableau, grid: np.ndarray) -> Schedule:
    """x moves from one stage's state to the next, so the weights are differences of the tableau's rows."""
    rows = np.array([row + (0,) * (len(tableau.rows) - len(row)) for row in tableau.rows])
    sizes = np.diff(grid)[:, None]
    return Schedule(grid, grid[:-1, None] + sizes * tableau.nodes, sizes[:, None] * np.diff(rows, axis=0, prepend=0))


def _multistep(grid: np.ndarray, linear_from: int) -> Schedule:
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
        predicted = _quadrature(known[-_PREDICTOR_SLOPES if step < linear_from else -2 :], grid[step], grid[step + 1])
        row[-len(predicted) :] += predicted
    return Schedule(grid, grid[:-1, None], weights)


def _quadrature(nodes: np.ndarray, start: float, end: float) -> np.ndarray:
    """Weights that integrate, from start to end, the polynomial through values at `nodes`."""
    powers = np.arange(len(nodes))
    scaled = (nodes - start) / (end - start)  # keeps the Vandermonde matrix well conditioned on a fine grid
    return (end - start) * np.linalg.solve(scaled ** powers[:, None], 1 / (powers + 1))


class FixedGrid:
    """Follows a `Schedule`. One graph serves all steps, since a step reads its times and weights from a buffer."""

    def __init__(
        self, flow: Flow, schedule: Schedule, options: Options, like: Rows, capacity: int, graphs: Graphs
    ) -> None:
        self._flow = flow
        self._schedule = schedule
        self._options = options
        self._graphs = graphs
        x = like["x"]
        times = schedule.times.clip(*flow.span.bounds(x.dtype))
        self._plans = torch.from_numpy(np.dstack([times, schedule.weights.reshape(*times.shape, -1)])).to(x)
        self._plan = torch.empty_like(self._plans[0])  # [stages, a time and then the weights]
        self._rows = samples.empty_like(like, capacity)
        self._slopes = [x.new_empty(schedule.weights.shape[2], *self._rows[part].shape) for part in flow.parts]

    def run(self, pieces: Iterable[Rows], progress: OnProgress | None) -> Iterator[Rows]:
        solved = 0
        # On a CPU, NumPy copies so small a plan in a quarter of torch's time.
        plans, buffer = (each.numpy() if each.is_cpu else each for each in (self._plans, self._plan))
        for piece in pieces:
            size, steps = samples.count(piece), len(self._plans)
            rows = self._seat(piece)
            frames = [piece["x"]] if self._options.trajectory else []
            step = self._bind(rows)
            for taken, plan in enumerate(plans, 1):
                buffer[...] = plan
                self._graphs.run(size, step)
                if frames:
                    frames.append(rows["x"].clone())
                if progress:
                    progress(solved + size * taken / steps)
            solved += size
            yield self._results(rows) | ({"trajectory": torch.stack(frames, dim=1)} if frames else {})

    def rehearse(self, piece: Rows) -> None:
        """Run every graph that pieces of this size need, once."""
        self._plan.copy_(self._plans[0])
        self._graphs.run(samples.count(piece), self._bind(self._seat(piece)))

    def _seat(self, piece: Rows) -> Rows:
        rows = samples.window(self._rows, 0, samples.count(piece))
        samples.assign(rows, piece)
        if self._schedule.carried:
            for slopes in self._slopes:
                slopes.zero_()  # missing history has no weight, but 0 × NaN is NaN
        return rows

    def _bind(self, rows: Rows) -> Work:
        """One step on these rows, with every view made beforehand."""
        size, carried = samples.count(rows), self._schedule.carried
        x, slopes_at = rows["x"], self._flow.slopes
        sums = [StageSums(slopes[:, :size], self._plan[:, 1:], self._options.kernels) for slopes in self._slopes]
        parts = list(zip(self._flow.parts, sums, strict=True))
        stages = [
            (stage, t, [(rows[name], part.slopes[carried + stage], part.add_to) for name, part in parts])
            for stage, t in enumerate(self._plan[:, :1].expand(-1, size).unbind())
        ]
        moves = [move for part in sums for move in zip(part.slopes, part.slopes[len(stages) :], strict=False)]

        def step() -> None:
            for stage, t, targets in stages:
                for part, slope in enumerate(slopes_at(x.clone(), t.clone(), rows)):
                    state, newest, add_to = targets[part]
                    newest.copy_(slope)
                    add_to(stage, state, state)
            for older, newer in moves:
                older.copy_(newer)

        return step

    def _results(self, rows: Rows) -> Rows:
        status = torch.full((samples.count(rows),), Status.OK.value, device=rows["x"].device)
        calls = torch.full_like(status, self._schedule.times.size)
        return {part: rows[part].clone() for part in self._flow.parts} | {"calls": calls, "status": status}
