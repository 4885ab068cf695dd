"""Dormand–Prince with a step size for every sample, on slots that a finished sample hands on to a waiting one.

The first step size and the controller are those of Hairer, Nørsett and Wanner (Solving Ordinary Differential
Equations I, II.4) with torchdiffeq's constants, so a sample takes the steps that torchdiffeq would give it alone.
The one difference is that the last step lands on the end instead of passing it.

The device does all that touches a state, without a branch on data, so that a step can be captured. The host sends it
each step's times and reads back each sample's error.
"""

import functools
import itertools
import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, from_numpy

from fmengine.ode import samples
from fmengine.ode.field import Flow
from fmengine.ode.graphs import Graphs, Work
from fmengine.ode.options import Options, Tableau
from fmengine.ode.samples import OnProgress, Rows, Status, per_sample
from fmkernels.ode import StageSums

# The last stage evaluates the step's result. That slope serves the error estimate and opens the next step.
DOPRI5 = Tableau(
    nodes=(0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1),
    rows=(
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    ),
)
_ORDER = 5
# Shampine's estimate is two thirds of Dormand and Prince's. torchdiffeq uses it, so NFE compare with the paper's.
_ERROR = tuple(2 / 3 * each for each in (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40))
_DENSE = (  # the quartic term of the interpolant within a step
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)
_WEIGHTS = np.array([row + (0,) * (len(_ERROR) - len(row)) for row in (*DOPRI5.rows, _ERROR)])  # [sums, slopes]
_COLUMNS = _WEIGHTS.T[np.triu_indices(len(_WEIGHTS))][:, None]  # each column from the diagonal down, end to end
_COLUMN_PARTS = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *range(len(_WEIGHTS), 0, -1)]).tolist())]
_RESULT = len(DOPRI5.rows) - 1  # the sum that gives the step's result. The error's comes after it
_LATER_NODES = np.array(DOPRI5.nodes[1:])[:, None]
_CALLS_A_STEP, _STARTING_CALLS = len(_LATER_NODES), 2
# As arrays, which NumPy takes in half the time that it takes a Python number.
_ONE, _EXPONENT, _SAFETY, _MOST_SHRINKAGE = map(np.array, (1.0, -1 / _ORDER, 0.9, 0.2))
_LEAST_ERROR = np.array((10 / _SAFETY) ** -_ORDER)  # at which a step grows tenfold, its most
# Results leave in order, so they pile up behind a slow sample. Past this many batches' worth, it gets the machine.
_BACKLOG_IN_BATCHES = 16
_MOST_SMALL_ELEMENTS = 2**14  # in a batch

# A clock is float64 [5, samples], on the host. `_PLACE` is the sample's place in the stream.
_TIME, _STEP_SIZE, _STEPS_TRIED, _LAST_ERROR, _PLACE = range(5)


@dataclass
class _Pending:
    """A piece whose results are still being gathered. Its samples' places in the stream run from `first`."""

    first: int
    unfinished: int
    results: Rows
    clock: np.ndarray


class Dopri5:
    """Keeps the unfinished samples in the first rows of one set of buffers, and steps up to `capacity` of them.

    A row holds what came with the sample, the slope of each part, and the trajectory if asked for. Newcomers are
    started a whole piece at a time, at full efficiency, and wait in the rows beyond. A row that finishes is refilled
    from the back; once nobody waits, the batch shrinks.
    """

    def __init__(self, flow: Flow, options: Options, like: Rows, capacity: int, graphs: Graphs) -> None:
        self._flow = flow
        self._span = span = flow.span
        self._options = options
        self._capacity = capacity
        self._graphs = graphs
        x = like["x"]
        self._bounds = span.bounds(x.dtype)
        self._may_round_outside = x.dtype == torch.float64 or self._bounds != span.bounds(torch.float64)
        self._stop_at_end = np.minimum if span.length > 0 else np.maximum
        smallest_step = 1e-13 * max(abs(span.start), abs(span.end))  # some hundreds of float64's roundings
        limits = span.end, smallest_step, float(options.max_steps)
        self._end, self._smallest_step, self._most_steps = map(np.array, limits)
        self._tolerances = flow.tolerances(options.atol, options.rtol, math.prod(x.shape[1:]))
        self._kept = list(flow.parts)
        like = like | {f"{part} slope": like[part] for part in flow.parts}
        if options.trajectory:
            self._frame_times = from_numpy(span.grid(options.frames - 1)).to(x.device)
            self._interpolant = _interpolant().to(x.device, x.dtype)
            like["trajectory"] = x.new_empty(0, options.frames, *x.shape[1:])
            self._kept.append("trajectory")
        self._rows = samples.empty_like(like, 2 * capacity)
        self._entrance = None if graphs.eager_reason else samples.empty_like(like, capacity)  # where a graph starts
        self._host_plan = np.empty((_CALLS_A_STEP + 3, capacity))  # the stages' times, the step's size, start and end
        self._plan = from_numpy(self._host_plan).to(x.device)
        self._measured = x.new_empty((2, capacity))  # what a start or a step leaves for the host to read
        self._bound: tuple[int, Work] | None = None
        self._allocate(x)

    def _allocate(self, x: Tensor) -> None:
        """What a step needs besides the rows."""
        self._tableau = from_numpy(_WEIGHTS[..., None]).to(x)
        self._weights = x.new_empty(*_WEIGHTS.shape, self._capacity)
        shapes = (self._rows[part].shape[1:] for part in self._flow.parts)
        self._slopes = [x.new_empty(len(_WEIGHTS), self._capacity, *shape) for shape in shapes]

    def run(self, pieces: Iterable[Rows], progress: OnProgress | None) -> Iterator[Rows]:
        pieces = iter(pieces)
        pending: deque[_Pending] = deque()
        clock = np.empty((5, 0))  # a column for each occupied row
        admitted = 0
        while True:
            while clock.shape[1] < self._capacity and not self._backed_up(pending, admitted):
                if (piece := next(pieces, None)) is None:
                    break
                newcomers, size = self._admit(piece, clock.shape[1], admitted), samples.count(piece)
                room = samples.empty_like({name: self._rows[name] for name in self._kept}, size)
                pending.append(_Pending(admitted, size, room, newcomers))
                clock = np.concatenate([clock, newcomers], axis=1)
                admitted += size
            if not pending:
                return
            active = clock[:, : self._capacity]
            finished = self._step(active)
            if progress:
                shares = (active[_TIME] - self._span.start) / self._span.length
                progress(admitted - clock.shape[1] + float(shares.sum()))
            if len(finished):
                self._collect(finished, clock, pending)
                clock = self._close_gaps(finished, clock)
            while pending and not pending[0].unfinished:
                done = pending.popleft()
                yield done.results | self._outcome(done.clock)

    def rehearse(self, piece: Rows) -> None:
        """Run every graph that pieces of this size need, once."""
        clock = self._admit(piece, 0, 0)
        for size in self._graph_sizes():
            self._step(clock[:, :size], size)

    def _backed_up(self, pending: deque[_Pending], admitted: int) -> bool:
        return bool(pending) and admitted - pending[0].first >= _BACKLOG_IN_BATCHES * self._capacity

    @np.errstate(all="ignore")
    def _admit(self, piece: Rows, occupied: int, first_place: int) -> np.ndarray:
        """Start the piece, seat it behind the occupied rows, and return its clock."""
        size = samples.count(piece)
        seats = samples.window(self._rows, occupied, occupied + size)
        rows = samples.window(self._entrance, 0, size) if self._entrance else seats
        samples.assign(rows, piece)
        self._graphs.run(("start", size), functools.partial(self._start, rows))
        if rows is not seats:
            samples.assign(seats, rows)

        measured = self._measured.cpu().numpy()
        trial, rate = measured[0, :size], measured[1, :size]
        guess = (100 * rate.astype(np.float64)) ** _EXPONENT
        clock = np.zeros((5, size))
        clock[_TIME], clock[_PLACE] = self._span.start, np.arange(first_place, first_place + size)
        # A trial step that met a NaN or an infinity says only that the step should be no longer than itself.
        clock[_STEP_SIZE] = np.copysign(np.where(guess > 0, np.minimum(guess, 100 * trial), trial), self._span.length)
        return clock

    def _start(self, rows: Rows) -> None:
        """Take the first slope and one short Euler step. Measure its size, and how fast the state moves or turns."""
        flow, span, x = self._flow, self._span, rows["x"]
        size, direction, (low, high) = x.shape[0], math.copysign(1, span.length), self._bounds
        states = [rows[part] for part in flow.parts]
        scales = [
            state.abs().mul_(rtol).add_(atol) for state, (atol, rtol) in zip(states, self._tolerances, strict=True)
        ]
        first = flow.slopes(x.clone(), x.new_full((size,), min(max(span.start, low), high)), rows)
        slopes = [rows[f"{part} slope"].copy_(slope) for part, slope in zip(flow.parts, first, strict=True)]

        magnitude, speed = _scaled_norm(states, scales), _scaled_norm(slopes, scales)
        negligible = torch.minimum(magnitude, speed) < 1e-5
        trial = torch.div(magnitude.mul_(0.01), speed, out=self._measured[0, :size]).masked_fill_(negligible, 1e-6)
        trial.nan_to_num_(0).clamp_(max=abs(span.length))
        t = x.new_full((size,), span.start, dtype=torch.float64).add_(trial, alpha=direction).clamp_(low, high)
        ahead = flow.slopes(torch.addcmul(x, per_sample(trial, x), slopes[0], value=direction), t.type_as(x), rows)
        turning = _scaled_norm(map(torch.sub, ahead, slopes), scales).div_(trial)
        torch.maximum(speed, turning, out=self._measured[1, :size])
        if "trajectory" in rows:
            rows["trajectory"].copy_(x[:, None])

    @np.errstate(all="ignore")
    def _step(self, clock: np.ndarray, size: int | None = None) -> np.ndarray:
        """Try a step on the first rows, move their clock on, and return those that have arrived or failed."""
        t, step_size, steps, error = clock[_TIME], clock[_STEP_SIZE], clock[_STEPS_TRIED], clock[_LAST_ERROR]
        active = len(t)
        plan = self._host_plan[:, :active]
        plan[-2] = t
        t_next = self._stop_at_end(t + step_size, self._end, out=plan[-1])
        h = np.subtract(t_next, t, out=plan[-3])
        times = np.add(_LATER_NODES * h, t, out=plan[:-3])
        if self._may_round_outside:
            times.clip(*self._bounds, out=times)

        if size is None:
            size = active if self._graphs.eager_reason else min(each for each in self._graph_sizes() if each >= active)
        if size > active:  # padding must be something that the field accepts
            self._host_plan[:, active:size] = plan[:, :1]
            for tensor in self._rows.values():
                tensor[active:size] = tensor[0]
        if self._bound is None or self._bound[0] != size:
            # Bound weakly: in a cycle, the graphs' gigabytes would stay until the next garbage collection.
            self._bound = size, type(self)._bind(weakref.proxy(self), size)
        if not self._plan.is_cpu:
            self._plan.copy_(from_numpy(self._host_plan))
        self._graphs.run(("step", size), self._bound[1])
        error[:] = self._measured.cpu().numpy()[0, :active]

        accepted = error <= _ONE
        np.copyto(t, t_next, where=accepted)
        # A step that succeeds never shrinks. One that met a NaN may only have been too long, so it is retried.
        growth = _SAFETY * np.maximum(error, _LEAST_ERROR) ** _EXPONENT
        np.multiply(h, np.fmax(growth, np.maximum(accepted, _MOST_SHRINKAGE)), out=step_size)
        steps += _ONE
        stopped = (t == self._end) | (abs(step_size) < self._smallest_step) | (steps >= self._most_steps)
        return stopped.nonzero()[0]

    def _bind(self, size: int) -> Work:
        """The device's share of a step on the first rows, with every view made beforehand."""
        flow, options, rows = self._flow, self._options, samples.window(self._rows, 0, size)
        x, states = rows["x"], [rows[part] for part in flow.parts]
        first_slopes = [rows[f"{part} slope"] for part in flow.parts]
        plan, error, weights = self._plan[:, :size], self._measured[0, :size], self._weights[..., :size]
        sums = [StageSums(slopes[:, :size], weights, options.kernels) for slopes in self._slopes]
        kept = list(zip(*(part.slopes for part in sums), strict=True))  # [stage][part]

        def keep(stage: int, slopes: Sequence[Tensor]) -> None:
            for buffer, slope in zip(kept[stage], slopes, strict=True):
                buffer.copy_(slope)

        def step() -> None:
            *times, h, _, _ = plan.to(x.dtype, copy=True).unbind()
            torch.mul(self._tableau, h, out=weights)
            keep(0, first_slopes)
            for stage, t in enumerate(times[:-1]):
                keep(stage + 1, flow.slopes(sums[0].add_to(stage, x), t, rows))
            results = [part.add_to(_RESULT, state) for part, state in zip(sums, states, strict=True)]
            keep(-1, flow.slopes(results[0].clone(), times[-1], rows))

            parts = zip(sums, states, results, self._tolerances, strict=True)
            error.copy_(_largest(part.error_norm(old, new, *tolerance) for part, old, new, tolerance in parts))
            accepted = error <= 1
            if options.trajectory:
                self._record_frames(rows, sums[0].slopes, plan[-2], plan[-1], accepted)
            for old, new in zip((*states, *first_slopes), (*results, *kept[-1]), strict=True):
                torch.where(per_sample(accepted, old), new, old, out=old)

        return step

    def _graph_sizes(self) -> Iterator[int]:
        """The capacity and its halves, so that a few graphs serve every count of samples."""
        yield (size := self._capacity)
        while size > 1:
            yield (size := (size + 1) // 2)

    def _record_frames(self, rows: Rows, slopes: Sequence[Tensor], t: Tensor, t_next: Tensor, accepted: Tensor) -> None:
        """Interpolate the frames that this step passes, which costs no evaluation."""
        x, frames, h = rows["x"], rows["trajectory"], (t_next - t)[:, None]
        fraction = (self._frame_times - t[:, None]) / h  # [N, frames]
        passed = (fraction > 0) & (fraction <= 1) & accepted[:, None]
        weights = functools.reduce(
            lambda total, row: (total + row) * fraction[..., None], self._interpolant, 0 * h[..., None]
        )
        values = x[:, None]
        for slope, weight in zip(slopes, (weights * h[..., None]).to(x.dtype).unbind(2), strict=True):
            values = torch.addcmul(values, slope[:, None], per_sample(weight, frames))
        torch.where(per_sample(passed, frames), values, frames, out=frames)

    def _collect(self, finished: np.ndarray, clock: np.ndarray, pending: deque[_Pending]) -> None:
        places = clock[_PLACE, finished].astype(np.int64)
        for piece in pending:
            rows, offsets = finished, places - piece.first
            if len(pending) > 1:
                inside = (offsets >= 0) & (offsets < piece.clock.shape[1])
                rows, offsets = rows[inside], offsets[inside]
            if len(rows):
                self._move(rows, piece.results, offsets)
                piece.clock[:, offsets] = clock.take(rows, axis=1)
                piece.unfinished -= len(rows)

    def _close_gaps(self, finished: np.ndarray, clock: np.ndarray) -> np.ndarray:
        """Move the last unfinished samples into the rows of the finished ones, and return the new clock."""
        remaining = clock.shape[1] - len(finished)
        if len(gaps := finished[finished < remaining]):
            unfinished = np.ones(clock.shape[1], dtype=bool)
            unfinished[finished] = False
            movers = unfinished.nonzero()[0][-len(gaps) :]
            self._move(movers, self._rows, gaps)
            clock[:, gaps] = clock.take(movers, axis=1)
        return clock[:, :remaining]

    def _move(self, rows: np.ndarray, target: Rows, target_rows: np.ndarray) -> None:
        origin, destination = from_numpy(np.array([rows, target_rows])).to(self._plan.device).unbind()
        for name, tensor in target.items():
            tensor.index_copy_(0, destination, self._rows[name].index_select(0, origin))

    def _outcome(self, clock: np.ndarray) -> Rows:
        """The number of calls and the status of samples that have stopped."""
        steps, arrived = clock[_STEPS_TRIED], clock[_TIME] == self._end
        status = np.zeros(len(steps), dtype=np.int64)
        if not arrived.all():
            status[:] = np.where(np.isfinite(clock[_LAST_ERROR]), Status.STEP_TOO_SMALL, Status.NON_FINITE)
            status[steps >= self._most_steps] = Status.OUT_OF_STEPS
            status[arrived] = Status.OK
        calls = _STARTING_CALLS + _CALLS_A_STEP * steps.astype(np.int64)
        device = self._plan.device
        return {"calls": from_numpy(calls).to(device), "status": from_numpy(status).to(device)}


class SmallDopri5(Dopri5):
    """For sampling small states on a CPU, where a step's time goes on calling torch and not on arithmetic.

    NumPy makes the views and does the plain arithmetic, in half the time. Torch still does each fused multiply-add and
    norm, on the same memory, so the results have the same bits as `Dopri5`'s.
    """

    @staticmethod
    def suits(flow: Flow, options: Options, x: Tensor, capacity: int, graphs: Graphs) -> bool:
        plain = flow.parts == ("x",) and not options.trajectory and options.kernels != "triton"
        small = capacity * math.prod(x.shape[1:]) <= _MOST_SMALL_ELEMENTS
        return plain and small and x.is_cpu and graphs.eager_reason is not None

    def _allocate(self, x: Tensor) -> None:
        self._shape = (-1, *x.shape[1:])
        self._width = math.prod(self._shape[1:])
        self._arrays = {name: self._rows[name].numpy() for name in ("x", "x slope")}
        self._columns = from_numpy(_COLUMNS.astype(self._arrays["x"].dtype))

    def _start(self, rows: Rows) -> None:
        span, (low, high), (atol, rtol) = self._span, self._bounds, self._tolerances[0]
        x, slope, cond = rows["x"].numpy(), rows["x slope"].numpy(), rows.get("cond")
        size, direction = len(x), math.copysign(1, span.length)
        t = np.full(size, min(max(span.start, low), high), x.dtype)
        slope[:] = self._flow.velocity(from_numpy(x.copy()), from_numpy(t), cond).numpy(force=True)

        scale, root_width = abs(x) * rtol + atol, math.sqrt(self._width)
        magnitude, speed = self._norms(np.array([x, slope]) / scale).reshape(2, -1) / root_width
        trial = np.where(np.minimum(magnitude, speed) < 1e-5, 1e-6, 0.01 * magnitude / speed)
        trial = np.minimum(np.fmax(trial, 0), abs(span.length))
        t = np.minimum(np.maximum(span.start + direction * trial.astype(np.float64), low), high).astype(x.dtype)
        x_ahead = torch.addcmul(rows["x"], from_numpy(self._spread(direction * trial)), rows["x slope"])
        ahead = self._flow.velocity(x_ahead, from_numpy(t), cond).numpy(force=True)
        turning = self._norms((ahead - slope) / scale) / root_width / trial
        self._measured.numpy()[:, :size] = trial, np.maximum(speed, turning)

    def _bind(self, size: int) -> Work:
        x, first_slope = self._arrays["x"][:size], self._arrays["x slope"][:size]
        cond = self._rows["cond"][:size] if "cond" in self._rows else None
        plan, error, velocity = self._host_plan[:, :size], self._measured.numpy()[0, :size], self._flow.velocity
        atol, rtol = (tolerance * math.sqrt(self._width) for tolerance in self._tolerances[0])
        floor = from_numpy(np.array(atol, x.dtype))
        # The sums run by columns: one op adds a slope to all that it enters.
        sums, weights = (np.empty((count, *x.shape), x.dtype) for count in (len(_WEIGHTS), len(_COLUMNS)))
        flat_weights = from_numpy(weights.reshape(len(weights), -1))
        columns = [(from_numpy(sums[stage:]), from_numpy(weights[part])) for stage, part in enumerate(_COLUMN_PARTS)]

        def step() -> None:
            rounded = plan.astype(x.dtype)
            torch.mul(self._columns, from_numpy(rounded[-3].repeat(self._width)), out=flat_weights)
            sums[:-1], sums[-1] = x, 0
            slope = from_numpy(first_slope)
            for stage, (later_sums, column) in enumerate(columns):
                later_sums.addcmul_(slope, column)
                if stage <= _RESULT:
                    slope = velocity(from_numpy(sums[stage].copy()), from_numpy(rounded[stage]), cond)
            scale = torch.add(floor, from_numpy(np.maximum(abs(x), abs(sums[_RESULT]))), alpha=rtol).numpy()
            error[:] = self._norms(sums[-1] / scale)
            accepted = self._spread(error <= _ONE)
            np.copyto(x, sums[_RESULT], where=accepted)
            np.copyto(first_slope, slope.numpy(force=True), where=accepted)

        return step

    def _move(self, rows: np.ndarray, target: Rows, target_rows: np.ndarray) -> None:
        for name, tensor in target.items():
            if name in self._arrays:
                tensor.numpy()[target_rows] = self._arrays[name].take(rows, axis=0)
            else:
                super()._move(rows, {name: tensor}, target_rows)

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """Each sample's value for each of its elements: a broadcast along a short row cannot be vectorised."""
        return values.repeat(self._width).reshape(self._shape)

    def _norms(self, values: np.ndarray) -> np.ndarray:
        return torch.linalg.vector_norm(from_numpy(values.reshape(-1, self._width)), dim=1).numpy()


def _interpolant() -> Tensor:
    """Each slope's weight at a fraction θ of the step, as coefficients of θ⁴, θ³, θ² and θ.

    It is the cubic with the right values and slopes at both ends, plus `dense`·θ²(1 − θ)².
    """
    whole, dense = torch.tensor([(*DOPRI5.rows[-1], 0), _DENSE], dtype=torch.float64)
    first, *_, last = torch.eye(len(_DENSE), dtype=torch.float64)
    return torch.stack([dense, first + last - 2 * whole - 2 * dense, 3 * whole - 2 * first - last + dense, first])


def _scaled_norm(parts: Iterable[Tensor], scales: list[Tensor]) -> Tensor:
    ratios = ((part / scale).reshape(part.shape[0], -1) for part, scale in zip(parts, scales, strict=True))
    return _largest(torch.linalg.vector_norm(ratio, dim=1).div_(math.sqrt(ratio.shape[1])) for ratio in ratios)


def _largest(norms: Iterable[Tensor]) -> Tensor:
    """Each part must meet the tolerance by itself: one number among thousands of pixels would count for nothing."""
    return functools.reduce(torch.maximum, norms)
