"""Bits per dimension of a data set, with K-sample dequantisation (the paper's App. E.2)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fmengine import rng
from fmengine.data import Dataset
from fmengine.errors import FmengineError
from fmengine.evaluation.runtime import DEFAULT_TOLERANCE, default_batch_size, device_of, require_some_solved
from fmengine.evaluation.sampling import read_all
from fmengine.evaluation.spread import Report, spread
from fmengine.evaluation.statistics import Mean
from fmengine.flow import condition
from fmengine.flow.pixels import bits_per_dim, dequantise
from fmengine.ode import LikelihoodEstimator, Samples
from fmengine.ode.likelihood import Trace
from fmengine.store import TrainedField

_BATCHES_A_CHUNK = 8
_MOST_EXACT_DIMENSIONS = 8


@dataclass(frozen=True)
class BitsPerDim:
    bpd: float
    stderr: float | None
    """Over images. None for a single image."""
    k: int
    bpd_k1: float
    """The mean over single draws. Probe noise biases `bpd` downwards when k > 1, and not this."""
    n: int
    failed: list[int]
    """Positions of the images left out because a solve failed."""
    nfe: float
    """Mean evaluations of one solve."""
    trace: str
    probes: int | None
    tolerance: float
    conditional: bool
    """Whether the model was told each image's label or small version."""

    def __str__(self) -> str:
        error = "" if self.stderr is None else f" ± {self.stderr:.3f}"
        single = f" ({self.bpd_k1:.3f} at K = 1)" if self.k > 1 else ""
        trace = f"{self.probes} Hutchinson probe{'s' * (self.probes > 1)}" if self.probes else "exact trace"
        return (
            f"{self.bpd:.3f}{error} bits/dim at K = {self.k}{single}{', given the condition' * self.conditional}\n"
            f"{self.n:,} samples, {trace}, {self.nfe:.0f} NFE at tolerance {self.tolerance:g}"
        )


def choose_positions(dataset: Dataset, count: int | None, seed: int) -> Tensor:
    """A random subset, since data sets are often sorted by class."""
    if count is None or count >= len(dataset):
        return torch.arange(len(dataset))
    return rng.keys(seed, "subset", 0, torch.arange(len(dataset))).argsort()[:count].sort().values


def measure_bpd(
    field: TrainedField,
    dataset: Dataset,
    count: int | None = None,
    k: int = 1,
    trace: Trace | None = None,
    probes: int = 1,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int = 0,
    batch_size: int | None = None,
) -> BitsPerDim:
    """For points, which are not quantised, this is −log₂ p(x) over the number of dimensions."""
    config, device, positions = field.config, device_of(field), choose_positions(dataset, count, seed)
    if config.model.num_classes and (dataset.num_classes or 0) > config.model.num_classes:
        raise FmengineError(f"The data has {dataset.num_classes} classes and the model {config.model.num_classes}.")
    dimensions = math.prod(config.sample_shape)
    trace = trace or ("exact" if dimensions <= _MOST_EXACT_DIMENSIONS else "hutchinson")
    slots = min(batch_size or default_batch_size(config, device, backward=True), k * len(positions))
    estimator = LikelihoodEstimator(field, trace, probes, seed, atol=tolerance, rtol=tolerance, batch_size=slots)

    def work(chunk: range, report: Report) -> tuple[Tensor, Tensor, Tensor]:
        batch = read_all(dataset, positions[chunk.start : chunk.stop], device)
        cond = condition(config, batch)

        def draws() -> Iterator[Samples]:
            for draw in range(k):
                x = (
                    dequantise(batch.x, rng.keys(seed, "likelihood", draw, batch.indices))
                    if batch.x.ndim == 4
                    else batch.x
                )
                yield Samples(x, cond, batch.indices + draw * len(dataset))

        solved = [(one.log_prob, one.nfe) for one in estimator.stream(draws(), lambda done: report(done / k))]
        log_prob, nfe = (torch.stack(column, 1).cpu() for column in zip(*solved, strict=True))
        return batch.indices.cpu(), log_prob.double(), nfe

    def to_bits(log_prob: Tensor) -> Tensor:
        return bits_per_dim(log_prob, dimensions, quantised=config.data.kind == "images")

    bound, single, evaluations, failed = Mean(), Mean(), Mean(), []
    for indices, log_prob, nfe in spread(work, len(positions), math.ceil(_BATCHES_A_CHUNK * slots / k), "Likelihood"):
        ok = log_prob.isfinite().all(1)
        failed += indices[~ok].tolist()
        bound.add(to_bits(log_prob[ok].logsumexp(1) - math.log(k)))
        single.add(to_bits(log_prob[ok].mean(1)))
        evaluations.add(nfe[ok])
    require_some_solved(bound.count)
    return BitsPerDim(
        bpd=bound.value,
        stderr=bound.stderr,
        k=k,
        bpd_k1=single.value,
        n=bound.count,
        failed=failed,
        nfe=evaluations.value,
        trace=trace,
        probes=probes if trace == "hutchinson" else None,
        tolerance=tolerance,
        conditional=bool(config.model.num_classes or config.model.low_resolution_size),
    )
