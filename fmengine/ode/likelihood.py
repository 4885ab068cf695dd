"""log p(x) by the instantaneous change of variables (App. C): `log_likelihood`, and the object behind it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fmengine import rng
from fmengine.errors import FmengineError
from fmengine.ode.field import Field, Flow, modules_of
from fmengine.ode.gradients import explaining_backward
from fmengine.ode.options import Options, Span, require_count
from fmengine.ode.samples import OnProgress, Rows, Samples, Status
from fmengine.ode.solve import Driver, Solution, fit_batch_size
from fmkernels.ode import row_dot

Trace = Literal["hutchinson", "exact"]

# The first is the paper's. It would leave an exact trace several thousandths of a nat off on a Gaussian mixture.
_DEFAULT_TOLERANCE = {"hutchinson": 1e-5, "exact": 1e-6}
_MOST_CAPTURED_BACKWARDS = 32  # a graph holds a copy of the network's launches for each, at every stage
_UNCONTROLLED = (1e30, 0.0)  # a tolerance that never decides a step


@dataclass(frozen=True)
class Likelihood:
    log_prob: Tensor  # [N] in nats; NaN for a sample that failed
    nfe: Tensor  # int64 [N]. An evaluation is one forward pass with its backward passes
    status: Tensor  # int64 [N], values of `Status`
    noise: Tensor  # [N, ...]: where the flow takes x at the noise end
    probe_error: Tensor | None = None  # [N]: the standard error of log_prob, where several probes show it

    @property
    def ok(self) -> Tensor:
        return self.status == Status.OK


class _WithDivergence(Driver):
    _towards_data: bool

    def __init__(
        self, field: Field, trace: Trace = "hutchinson", probes: int = 1, seed: int = 0, **options: Any
    ) -> None:
        if trace not in _DEFAULT_TOLERANCE:
            raise FmengineError(f"trace must be 'hutchinson' or 'exact', not {trace!r}.")
        require_count("probes", probes)
        given = {name: value for name, value in options.items() if value is not None}
        settings = Options.for_field(field, **dict.fromkeys(("atol", "rtol"), _DEFAULT_TOLERANCE[trace]) | given)
        if settings.trajectory or settings.time_range is not None:
            raise FmengineError(
                "A likelihood always runs over the field's own time_range and keeps no trajectory. "
                "Set field.time_range, or call solve for a trajectory."
            )
        self._prior_std = float(getattr(field, "prior_std", 1.0))
        span = Span.of(field) if self._towards_data else Span.of(field).reversed()
        flow = _FlowWithDivergence(field, span, 0 if trace == "exact" else probes, seed, settings.kernels)
        super().__init__(flow, settings)

    def _rows(self, batch: Samples, seen: int) -> Rows:
        in_order = torch.arange(seen, seen + len(batch.x), device=batch.x.device)
        return super()._rows(batch, seen) | {"indices": in_order if batch.indices is None else batch.indices.long()}


class LikelihoodEstimator(_WithDivergence):
    """Evaluates log p again and again on the same buffers and CUDA graphs. See `Options` for the other keywords."""

    _towards_data = False

    def __call__(
        self, x: Tensor, cond: Tensor | None = None, indices: Tensor | None = None, progress: OnProgress | None = None
    ) -> Likelihood:
        return next(self.stream([Samples(x, cond, indices)], progress))

    def stream(self, batches: Iterable[Samples | Tensor], progress: OnProgress | None = None) -> Iterator[Likelihood]:
        """One result for each batch, in order. Batches are read as slots fall free, so memory stays flat."""
        for rows in self._integrate(batches, progress):
            noise = rows["x"]
            log_prob = _log_normal(noise, self._prior_std) + rows["log_volume"]
            each = rows.get("probe_volumes")
            error = None if each is None or not each.numel() else each.std(1) / math.sqrt(each.shape[1])
            yield Likelihood(log_prob.to(noise.dtype), rows["nfe"], rows["status"], noise, error)


class DensityIntegrator(_WithDivergence):
    """Carries noise to samples, and gives each one's `log_prob` from the same solve. It takes the same keywords."""

    _towards_data = True

    def __call__(
        self, x0: Tensor, cond: Tensor | None = None, progress: OnProgress | None = None, indices: Tensor | None = None
    ) -> Solution:
        rows = next(self._integrate([Samples(x0, cond, indices)], progress))
        log_prob = _log_normal(x0.detach(), self._prior_std) - rows["log_volume"]
        return Solution(rows["x"], rows["nfe"], rows["status"], log_prob=log_prob.to(x0.dtype))


def log_likelihood(
    field: Field,
    x: Tensor,
    trace: Trace = "hutchinson",
    atol: float | None = None,
    rtol: float | None = None,
    cond: Tensor | None = None,
    probes: int = 1,
    seed: int = 0,
    indices: Tensor | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> Likelihood:
    """log p of each sample of x [N, ...] under the flow from N(0, field.prior_std²), by default a standard normal.

    "exact" takes a backward pass for every element of a sample. "hutchinson" takes one for each of `probes` random
    sign vectors and is unbiased. A sample's probes follow from `seed` and its entry in `indices`, 0..N−1 by default.
    The tolerances default to 1e-5, or 1e-6 with an exact trace.
    """
    estimator = LikelihoodEstimator(field, trace, probes, seed, atol=atol, rtol=rtol, **fit_batch_size(options, x))
    result = estimator(x, cond, indices, progress)
    return replace(result, log_prob=explaining_backward(result.log_prob, field, x, cond))


class _FlowWithDivergence(Flow):
    """d[x, log_volume]/dt = [v, div v] (App. C). With no probes the divergence is exact; else Hutchinson's."""

    def __init__(self, field: Field, span: Span, probes: int, seed: int, kernels: str) -> None:
        super().__init__(field, span)
        self.parts = ("x", "log_volume", "probe_volumes") if probes > 1 else ("x", "log_volume")
        self._probes = probes
        self._seed = seed
        self._kernels = kernels
        self._known_to_ignore_x = False

    def prepare(self, piece: Rows) -> Rows:
        x = piece["x"]
        rows = {name: tensor for name, tensor in piece.items() if name != "indices"}
        for probe in range(self._probes):
            keys = rng.keys(self._seed, "probe", probe, piece["indices"])
            rows[f"probe{probe}"] = rng.signs(keys, x.shape[1:]).to(x.dtype)
        if self._probes > 1:
            rows["probe_volumes"] = x.new_zeros(len(x), self._probes)
        return rows | {"log_volume": x.new_zeros(len(x))}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Freeze the weights, or layers would save inputs for weight gradients and custom ops would compute them."""
        weights = [each for layer in modules_of(self.field) for each in layer.parameters(False) if each.requires_grad]
        for weight in weights:
            weight.requires_grad_(False)
        try:
            with super().scope():
                yield
        finally:
            for weight in weights:
                weight.requires_grad_(True)

    def tolerances(self, atol: float, rtol: float, width: int) -> list[tuple[float, float]]:
        """An exact log p is held to the tolerance in nats, which is a relative error in p, however large log p is.

        Probe noise dwarfs that, so Hutchinson's estimate is held to it in nats a dimension, as bpd is reported.
        """
        volume = (atol * width, rtol) if self._probes else (max(atol, rtol), 0.0)
        return [(atol, rtol), volume, _UNCONTROLLED][: len(self.parts)]

    def capture_obstacle(self, rows: Rows) -> str | None:
        backwards = self._probes or rows["x"][0].numel()
        return f"an evaluation takes {backwards} backward passes" if backwards > _MOST_CAPTURED_BACKWARDS else None

    def slopes(self, x: Tensor, t: Tensor, rows: Rows) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            # A field may overwrite its argument, which autograd allows of a copy only.
            velocity = self.velocity(x.requires_grad_().clone(), t, rows.get("cond"))
        divergence = x.new_zeros(len(x))
        each = x.new_zeros(len(x), self._probes) if self._probes > 1 else None
        passes = self._probes or x[0].numel()
        for index in range(passes):
            direction = rows[f"probe{index}"] if self._probes else _unit_vectors(x, index)
            gradient = _pull_back(velocity, x, direction, again=index + 1 < passes)
            if gradient is None:
                velocity = velocity.clone()  # the field may reuse its output
                self._check_that_x_is_ignored(x.detach(), t, rows.get("cond"))
                break
            term = row_dot(gradient.contiguous(), direction, self._kernels)
            divergence.add_(term, alpha=1 / (self._probes or 1))
            if each is not None:
                each[:, index] = term
        return (velocity.detach(), divergence) if each is None else (velocity.detach(), divergence, each)

    def _check_that_x_is_ignored(self, x: Tensor, t: Tensor, cond: Tensor | None) -> None:
        """No gradient means zero divergence only if the field really is the same everywhere."""
        if self._known_to_ignore_x:
            return
        middle = self.span.start + self.span.length / 2
        here, there = (self.velocity(y, torch.full_like(t, middle), cond).clone() for y in (x.clone(), x / 3 + 1))
        if not torch.allclose(here, there, equal_nan=True):
            raise FmengineError(
                "The field's output depends on x, but no gradient reaches x, so its divergence cannot be taken. "
                "Remove any no_grad, inference_mode, detach or NumPy call between them."
            )
        self._known_to_ignore_x = True


def _pull_back(velocity: Tensor, x: Tensor, direction: Tensor, again: bool) -> Tensor | None:
    """directionᵀ ∂velocity/∂x, or None where autograd finds no path between them."""
    if not velocity.requires_grad:
        return None
    return torch.autograd.grad(velocity, x, direction, retain_graph=again, allow_unused=True)[0]


def _unit_vectors(x: Tensor, index: int) -> Tensor:
    vectors = torch.zeros_like(x)
    vectors.view(len(x), -1)[:, index].fill_(1)
    return vectors


def _log_normal(x: Tensor, std: float) -> Tensor:
    """In float64: for an image, this and the change of volume are large and nearly cancel."""
    width = math.prod(x.shape[1:])
    squares = x.double().square().reshape(len(x), width).sum(1)
    return -0.5 * (squares / std**2 + width * math.log(2 * math.pi * std**2))
