"""The stepper for every fixed-step method."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from fmengine.ode import samples
from fmengine.ode.dynamics import Flow
from fmengine.ode.graphs import Graphs, Work
from fmengine.ode.options import Options
from fmengine.ode.samples import Progress, Rows, Status
from fmengine.ode.schedules import Schedule
from fmengine.ode.span import Span
from fmkernels.ode import StageSums


class FixedStepper:
    """Follows a `Schedule`. One graph serves all steps, since a step reads its times and weights from a buffer."""

    def __init__(
        self, flow: Flow, schedule: Schedule, span: Span, options: Options, like: Rows, capacity: int, graphs: Graphs
    ) -> None:
        self._flow = flow
        self._schedule = schedule
        self._options = options
        self._graphs = graphs
        x = like["x"]
        times = schedule.times.clip(*span.bounds(x.dtype))
        table = torch.from_numpy(np.concatenate([times[..., None], schedule.weights], axis=2)).to(x)
        self._plans = table.unbind()
        self._plan = torch.empty_like(table[0])  # [stages, a time and then the weights]
        self._rows = samples.empty_like(like, capacity)
        self._slopes = [x.new_empty(schedule.weights.shape[2], *self._rows[part].shape) for part in flow.parts]

    def run(self, pieces: Iterable[Rows], progress: Progress | None) -> Iterator[Rows]:
        solved = 0
        for piece in pieces:
            size, steps = samples.count(piece), len(self._plans)
            rows = samples.window(self._rows, 0, size)
            samples.assign(rows, piece)
            if carried := self._schedule.carried:
                for slopes in self._slopes:
                    slopes.zero_()  # missing history has no weight, but 0 × NaN is NaN
                self._slopes[0][carried - 1, :size] = rows["x"]
            frames = [rows["x"].clone()] if self._options.trajectory else []
            step = self._bind(rows)
            for taken, plan in enumerate(self._plans, 1):
                self._plan.copy_(plan)
                self._graphs.run(size, step)
                if frames:
                    frames.append(rows["x"].clone())
                if progress:
                    progress(solved + size * taken / steps)
            solved += size
            yield self._results(rows) | ({"trajectory": torch.stack(frames, dim=1)} if frames else {})

    def _bind(self, rows: Rows) -> Work:
        """One step on these rows, with every view made beforehand."""
        size, carried = samples.count(rows), self._schedule.carried
        x, write_slopes = rows["x"], self._flow.write_slopes
        sums = [StageSums(slopes[:, :size], self._plan[:, 1:], self._options.kernels) for slopes in self._slopes]
        parts = [(rows[name], part.add_to) for name, part in zip(self._flow.parts, sums, strict=True)]
        slopes = list(zip(*(part.slopes for part in sums), strict=True))
        stages = list(enumerate(zip(self._plan[:, :1].expand(-1, size).unbind(), slopes[carried:], strict=True)))
        moves = [move for part in sums for move in zip(part.slopes, part.slopes[len(stages) :], strict=False)]

        def step() -> None:
            for stage, (t, newest) in stages:
                write_slopes(x.clone(), t.clone(), rows, newest)
                for state, add_to in parts:
                    add_to(stage, state, state)
            for older, newer in moves:
                older.copy_(newer)

        return step

    def _results(self, rows: Rows) -> Rows:
        status = torch.full((samples.count(rows),), Status.OK.value, device=rows["x"].device)
        calls = torch.full_like(status, self._schedule.times.size)
        return {part: rows[part].clone() for part in self._flow.parts} | {"calls": calls, "status": status}
