"""Dormand–Prince with a step size for every sample, written without a branch on data so that it can be captured.

The first step size and the controller are those of Hairer, Nørsett and Wanner (Solving Ordinary Differential
Equations I, II.4) with torchdiffeq's constants, so a sample takes the steps that torchdiffeq would give it alone.
The one difference is that the last step lands on the end instead of passing it.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fmengine.ode import samples
from fmengine.ode.dynamics import Flow
from fmengine.ode.graphs import Work
from fmengine.ode.options import Options
from fmengine.ode.samples import Rows, Status, per_sample
from fmengine.ode.span import Span
from fmengine.ode.tableaus import DOPRI5
from fmkernels.ode import StageSums

_SAFETY, _MOST_SHRINKAGE, _MOST_GROWTH = 0.9, 0.2, 10.0
_STARTING_CALLS = 2
_STAGES = len(DOPRI5.nodes)
_RESULT = len(DOPRI5.rows) - 1  # the row of weights that gives the step's result; the error's comes after it
_WEIGHTS = np.array([row + (0,) * (_STAGES - len(row)) for row in (*DOPRI5.rows, DOPRI5.error)])[..., None]


class AdaptiveStepper:
    """Works on rows that hold all of a sample's state, so that moving a row moves the sample.

    Besides what came with the sample there are the slope of each part, the trajectory if asked for, and a float64
    "clock": the time, the next step size, the steps tried and the last error.
    """

    def __init__(self, flow: Flow, span: Span, options: Options, like: Rows, capacity: int) -> None:
        self._flow = flow
        self._span = span
        self._options = options
        x = like["x"]
        self._bounds = span.bounds(x.dtype)
        self._smallest_step = 1e-13 * max(abs(span.start), abs(span.end))  # some hundreds of float64's roundings
        self._nodes = torch.tensor(DOPRI5.nodes[1:], dtype=torch.float64, device=x.device)[:, None]
        self._tableau = torch.from_numpy(_WEIGHTS).to(x)
        # As tensors, which an op on a CPU takes in half the time that it takes a Python number.
        self._one, self._exponent, self._safety = self._nodes.new_tensor([1, -1 / DOPRI5.order, _SAFETY]).unbind()
        self._accepted = x.new_empty(capacity, dtype=torch.bool)
        self._weights = x.new_empty(_STAGES, _STAGES, capacity)
        self._slopes = [x.new_empty(_STAGES, capacity, *like[part].shape[1:]) for part in flow.parts]
        self._tolerances = flow.tolerances(options.atol, options.rtol, math.prod(x.shape[1:]))
        self.like = like | {f"{part} slope": like[part] for part in flow.parts} | {"clock": self._nodes.new_empty(0, 4)}
        self.kept = list(flow.parts)
        if options.trajectory:
            self._frame_times = torch.from_numpy(span.grid(options.frames - 1)).to(x.device)
            self._interpolant = _interpolant().to(x)
            self.like["trajectory"] = x.new_empty(0, options.frames, *x.shape[1:])
            self.kept.append("trajectory")

    def start(self, rows: Rows) -> None:
        """Take the first slope, and guess a step size from it and one short Euler step."""
        x, direction = rows["x"], math.copysign(1, self._span.length)
        states = [rows[part] for part in self._flow.parts]
        slopes = [rows[f"{part} slope"] for part in self._flow.parts]
        scales = [
            state.abs().mul_(rtol).add_(atol) for state, (atol, rtol) in zip(states, self._tolerances, strict=True)
        ]
        t, size, _, _ = rows["clock"].zero_().unbind(1)
        t.fill_(self._span.start)
        self._flow.write_slopes(x.clone(), self._field_time(t), rows, slopes)

        magnitude, speed = _scaled_norm(states, scales), _scaled_norm(slopes, scales)
        trial = (0.01 * magnitude / speed).masked_fill_(torch.minimum(magnitude, speed) < 1e-5, 1e-6)
        trial = trial.nan_to_num_(0).clamp_(max=abs(self._span.length))
        ahead = [torch.empty_like(slope) for slope in slopes]
        x_ahead = torch.addcmul(x, per_sample(trial, x), slopes[0], value=direction)
        self._flow.write_slopes(x_ahead, self._field_time(t.add(trial, alpha=direction)), rows, ahead)

        turning = _scaled_norm(map(torch.sub, ahead, slopes), scales).div_(trial)
        # A trial step that met a NaN or an infinity says only that the step should be no longer than itself.
        guess = torch.maximum(speed, turning).double().mul_(100).pow_(-1 / DOPRI5.order)
        torch.where(guess > 0, torch.minimum(guess, 100 * trial), trial, out=size).mul_(direction)
        if "trajectory" in rows:
            rows["trajectory"].copy_(x[:, None])

    def bind(self, rows: Rows) -> Work:
        """One attempted step on these rows, with every view made beforehand."""
        flow, options, size = self._flow, self._options, samples.count(rows)
        x, states = rows["x"], [rows[part] for part in flow.parts]
        first_slopes = [rows[f"{part} slope"] for part in flow.parts]
        weights = self._weights[..., :size]
        sums = [StageSums(slopes[:, :size], weights, options.kernels) for slopes in self._slopes]
        slopes = list(zip(*(part.slopes for part in sums), strict=True))  # [stage][part]
        t, step_size, steps, last_error = rows["clock"].unbind(1)
        accepted = self._accepted[:size]
        advancing = [(old, per_sample(accepted, old)) for old in (*states, *first_slopes, t)]
        low, high = self._span.bounds(torch.float64)

        def step() -> None:
            t_next = (t + step_size).clamp_(low, high)
            h = t_next - t
            times = self._field_time(torch.addcmul(t, self._nodes, h)).unbind()
            torch.mul(self._tableau, h.type_as(x), out=weights)
            for slope, first_slope in zip(slopes[0], first_slopes, strict=True):
                slope.copy_(first_slope)
            for stage in range(_RESULT):
                flow.write_slopes(sums[0].add_to(stage, x), times[stage], rows, slopes[stage + 1])
            results = [part.add_to(_RESULT, state) for part, state in zip(sums, states, strict=True)]
            flow.write_slopes(results[0].clone(), times[-1], rows, slopes[-1])

            parts = zip(sums, states, results, self._tolerances, strict=True)
            last_error.copy_(_largest(part.error_norm(old, new, *tolerance) for part, old, new, tolerance in parts))
            torch.le(last_error, self._one, out=accepted)
            if options.trajectory:
                self._record_frames(rows, sums[0].slopes, t, t_next, accepted)
            for (old, mask), new in zip(advancing, (*results, *slopes[-1], t_next), strict=True):
                torch.where(mask, new, old, out=old)
            torch.mul(h, self._growth(last_error, accepted), out=step_size)
            steps.add_(self._one)

        return step

    def stopped(self, clock: np.ndarray) -> np.ndarray:
        """Which samples have arrived or failed, from the host's copy of their clocks."""
        t, step_size, steps, _ = clock.T
        return (t == self._span.end) | (np.abs(step_size) < self._smallest_step) | (steps >= self._options.max_steps)

    def outcome(self, clock: np.ndarray) -> Rows:
        """The number of calls and the status of samples that have stopped."""
        t, _, steps, error = clock.T
        status = np.where(np.isfinite(error), Status.STEP_TOO_SMALL.value, Status.NON_FINITE.value)
        status[steps >= self._options.max_steps] = Status.OUT_OF_STEPS.value
        status[t == self._span.end] = Status.OK.value
        calls = _STARTING_CALLS + (_STAGES - 1) * steps.astype(np.int64)
        return {
            name: torch.from_numpy(value).to(self._nodes.device)
            for name, value in (("calls", calls), ("status", status))
        }

    def _field_time(self, t: Tensor) -> Tensor:
        return t.clamp(*self._bounds).type_as(self._tableau)

    def _growth(self, error: Tensor, accepted: Tensor) -> Tensor:
        """The next step size over this one. A step that met a NaN may only have been too long, so it is retried."""
        factor = error.pow(self._exponent).mul_(self._safety).nan_to_num_(0).clamp_(_MOST_SHRINKAGE, _MOST_GROWTH)
        return torch.maximum(factor, accepted)  # a step that succeeds never shrinks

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


def _interpolant() -> Tensor:
    """Each slope's weight at a fraction θ of the step, as coefficients of θ⁴, θ³, θ² and θ.

    It is the cubic with the right values and slopes at both ends, plus `dense`·θ²(1 − θ)².
    """
    whole, dense = torch.tensor([(*DOPRI5.rows[-1], 0), DOPRI5.dense], dtype=torch.float64)
    first, *_, last = torch.eye(_STAGES, dtype=torch.float64)
    return torch.stack([dense, first + last - 2 * whole - 2 * dense, 3 * whole - 2 * first - last + dense, first])


def _scaled_norm(parts: Iterable[Tensor], scales: list[Tensor]) -> Tensor:
    ratios = ((part / scale).view(part.shape[0], -1) for part, scale in zip(parts, scales, strict=True))
    return _largest(torch.linalg.vector_norm(ratio, dim=1).div_(math.sqrt(ratio.shape[1])) for ratio in ratios)


def _largest(norms: Iterable[Tensor]) -> Tensor:
    """Each part must meet the tolerance by itself: one number among thousands of pixels would count for nothing."""
    return functools.reduce(torch.maximum, norms)
