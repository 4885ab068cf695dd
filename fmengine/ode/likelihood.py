"""log p(x) by the instantaneous change of variables (App. C): `log_likelihood`, and the object behind it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.ode.driver import Driver, fit_batch_size
from fmengine.ode.dynamics import Field, FlowWithDivergence
from fmengine.ode.options import Options, require_count
from fmengine.ode.samples import Progress, Rows, Samples, Status
from fmengine.ode.span import Span

Trace = Literal["hutchinson", "exact"]

# The first is the paper's. It would leave an exact trace several thousandths of a nat off on a Gaussian mixture.
_DEFAULT_TOLERANCE = {"hutchinson": 1e-5, "exact": 1e-6}


@dataclass(frozen=True)
class Likelihood:
    log_prob: Tensor  # [N] in nats; NaN for a sample that failed
    nfe: Tensor  # int64 [N]. An evaluation is one forward pass with its backward passes
    status: Tensor  # int64 [N], values of `Status`
    noise: Tensor  # [N, ...]: where the flow takes x at the noise end

    @property
    def ok(self) -> Tensor:
        return self.status == Status.OK


class LikelihoodEstimator(Driver):
    """Evaluates log p again and again on the same buffers and CUDA graphs. See `Options` for the other keywords."""

    def __init__(
        self, field: Field, trace: Trace = "hutchinson", probes: int = 1, seed: int = 0, **options: Any
    ) -> None:
        if trace not in _DEFAULT_TOLERANCE:
            raise FmengineError(f"trace must be 'hutchinson' or 'exact', not {trace!r}.")
        require_count("probes", probes)
        given = {name: value for name, value in options.items() if value is not None}
        settings = Options.from_keywords(**dict.fromkeys(("atol", "rtol"), _DEFAULT_TOLERANCE[trace]) | given)
        if settings.trajectory or settings.time_range is not None:
            raise FmengineError(
                "A likelihood always runs over the field's own time_range and keeps no trajectory. "
                "Set field.time_range, or call solve for a trajectory."
            )
        self._prior_std = float(getattr(field, "prior_std", 1.0))
        span = Span.of(field).reversed()
        flow = FlowWithDivergence(field, span, 0 if trace == "exact" else probes, seed, settings.kernels)
        super().__init__(flow, span, settings)

    def __call__(
        self, x: Tensor, cond: Tensor | None = None, indices: Tensor | None = None, progress: Progress | None = None
    ) -> Likelihood:
        return next(self.stream([Samples(x, cond, indices)], progress))

    def stream(self, batches: Iterable[Samples | Tensor], progress: Progress | None = None) -> Iterator[Likelihood]:
        """One result for each batch, in order. Batches are read as slots fall free, so memory stays flat."""
        for rows in self._integrate(batches, progress):
            noise = rows["x"]
            log_prob = _log_normal(noise, self._prior_std) + rows["log_volume"]
            yield Likelihood(log_prob.to(noise.dtype), rows["nfe"], rows["status"], noise)

    def _rows(self, batch: Samples, seen: int) -> Rows:
        in_order = torch.arange(seen, seen + len(batch.x), device=batch.x.device)
        return super()._rows(batch, seen) | {"indices": in_order if batch.indices is None else batch.indices.long()}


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
    progress: Progress | None = None,
    **options: Any,
) -> Likelihood:
    """log p of each sample of x [N, ...] under the flow from N(0, field.prior_std²), by default a standard normal.

    "exact" takes a backward pass for every element of a sample. "hutchinson" takes one for each of `probes` random
    sign vectors and is unbiased. A sample's probes follow from `seed` and its entry in `indices`, 0..N−1 by default.
    The tolerances default to 1e-5, or 1e-6 with an exact trace.
    """
    estimator = LikelihoodEstimator(field, trace, probes, seed, atol=atol, rtol=rtol, **fit_batch_size(options, x))
    return estimator(x, cond, indices, progress)


def _log_normal(x: Tensor, std: float) -> Tensor:
    """In float64: for an image, this and the change of volume are large and nearly cancel."""
    width = math.prod(x.shape[1:])
    squares = x.double().square().reshape(len(x), width).sum(1)
    return -0.5 * (squares / std**2 + width * math.log(2 * math.pi * std**2))
