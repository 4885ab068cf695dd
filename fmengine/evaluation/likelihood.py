"""`fmengine likelihood`: bits per dimension and log-density, with K-sample dequantisation (the paper's App. E.2)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fmengine import rng
from fmengine.config.schema import MOST_BATCH
from fmengine.data import Dataset
from fmengine.data.matching import open_for_model
from fmengine.errors import FmengineError
from fmengine.evaluation.per_sample import check_table, write_table
from fmengine.evaluation.runtime import (
    DEFAULT_TOLERANCE,
    Kernels,
    Report,
    default_batch_size,
    device_of,
    even_chunk_size,
    open_field,
    require_counts,
    require_some_solved,
    spread,
)
from fmengine.evaluation.sampler import read_all
from fmengine.evaluation.statistics import Mean
from fmengine.flow import Space
from fmengine.ode import LikelihoodEstimator, Samples, Trace
from fmengine.ranks import Ranks, joined
from fmengine.store import TrainedField

FAST_TOLERANCE = 1e-4
MOST_SHIFT_BPD = 0.002
"""How far the default precision and tolerance may move bpd from that in fp32 at the paper's tolerance."""
_CHECKED_SAMPLES = 8
_CHECKERBOARD_POINTS = 4096
_BATCHES_A_CHUNK = 8
_MOST_EXACT_DIMENSIONS = 8
_MOST_DRAWS = 10_000
_NEAR_THE_DATA = 0.99
_PROBES_FOR_AN_ERROR = 4


@dataclass(frozen=True, kw_only=True)
class LogDensity:
    """All that is said of latents. A VAE gives no density of pixels, so they have no bits per dimension."""

    log_prob: float
    """Mean nats a sample, in the data's own units."""
    log_prob_stderr: float | None
    """Over samples. None for a single one."""
    of: str
    """What it is a density of: images, latents, fields or rows."""
    n: int
    failed: list[int]
    """Positions of the samples left out because a solve failed."""
    nfe: float
    """Mean evaluations of one solve."""
    trace: str
    probes: int | None
    tolerance: float
    conditional: bool
    """Whether the model was told each sample's class, vector or image."""
    precision: str
    trained_t: tuple[float, float]
    """All but one in 10,000 of training's times were above the first, and as many below the second."""

    def __str__(self) -> str:
        error = "" if self.log_prob_stderr is None else f" ± {self.log_prob_stderr:,.3f}"
        given = ", given the condition" * self.conditional
        density = f"log p {self.log_prob:,.3f}{error} nats a sample, of the latents and not of pixels{given}"
        return f"{density}\n{self._how}{self._caveat}"

    @property
    def _how(self) -> str:
        trace = f"{self.probes} Hutchinson probe{'s' * (self.probes > 1)}" if self.probes else "exact trace"
        return f"{self.n:,} samples, {trace}, {self.nfe:.0f} NFE at tolerance {self.tolerance:g}, {self.precision}"

    @property
    def _caveat(self) -> str:
        low, high = self.trained_t
        caveat = (
            f"\nThe model was trained only on t from {low:.3f} to {high:.3f}, and a likelihood is decided near 1. "
            "For a good one, train or fine-tune with flow.time_distribution=uniform."
        )
        return caveat * (high < _NEAR_THE_DATA)


@dataclass(frozen=True, kw_only=True)
class BitsPerDim(LogDensity):
    bpd: float
    stderr: float | None
    k: int
    bpd_k1: float
    """The mean over single draws. Probe noise biases `bpd` downwards when k > 1, and not this."""
    bpd_minus_fp32: float | None = None
    """On a few of the samples, against fp32 at the tolerance asked for, or the paper's."""

    def __str__(self) -> str:
        error = "" if self.stderr is None else f" ± {self.stderr:.3f}"
        single = f" ({self.bpd_k1:.3f} at K = 1)" if self.k > 1 else ""
        check = "" if self.bpd_minus_fp32 is None else f" ({self.bpd_minus_fp32:+.4f} bpd from fp32 on a few samples)"
        return (
            f"{self.bpd:.3f}{error} bits/dim at K = {self.k}{single}{', given the condition' * self.conditional}; "
            f"log p {self.log_prob:,.3f} nats a sample\n{self._how}{check}{self._caveat}"
        )


def likelihood(
    run: str | Path,
    data: Any = None,
    *,
    condition: Any = None,
    out: str | Path | None = None,
    n: int | None = None,
    k: int = 1,
    trace: Trace | None = None,
    probes: int | None = None,
    tol: float | None = None,
    seed: int = 0,
    precision: str = "auto",
    kernels: Kernels = "auto",
    batch_size: int | None = None,
    overwrite: bool = False,
    network: nn.Module | None = None,
) -> BitsPerDim | LogDensity:
    """What the command does, with its options. A fast setting is first checked on a few samples."""
    require_counts(_MOST_DRAWS, k=k)
    require_counts(MOST_BATCH, batch_size=batch_size)
    require_counts(2**62, n=n)
    table = None if out is None else Path(out).expanduser()
    with joined() as ranks:
        if table:
            ranks.on_first_rank(lambda: check_table(table, overwrite))
        field = open_field(run, precision, tol, kernels, network)
        field.require_velocity("A likelihood")
        if field.config.data.kind == "checkerboard":
            if data not in (None, "checkerboard") or condition is not None or k > 1:
                raise FmengineError("A checkerboard model is scored on held-out points. Leave out --data and --k.")
            n = n or _CHECKERBOARD_POINTS
        elif data is None:
            raise FmengineError(f"Name the {field.space.name} to score with --data.")
        if field.space.encoder and k > 1:
            raise FmengineError("--k averages over the bins of pixels, and latents have none. Leave it out.")
        if probes is None:
            probes = _PROBES_FOR_AN_ERROR if table and choose_trace(field, trace, 1) == "hutchinson" else 1
        dataset = open_for_model(field.config, data, condition)
        count, careful = min(n or len(dataset), len(dataset)), DEFAULT_TOLERANCE if tol is None else tol
        fast = FAST_TOLERANCE if tol is None else tol

        def measure(field: TrainedField, tolerance: float, shift: float = math.nan) -> LogDensity:
            result = measure_bpd(field, dataset, count, k, trace, probes, tolerance, seed, batch_size, table)
            if field.space.encoder:
                return LogDensity(**{key.name: getattr(result, key.name) for key in fields(LogDensity)})
            return replace(result, bpd_minus_fp32=None if math.isnan(shift) else shift)

        def few(field: TrainedField, tolerance: float) -> Tensor:
            parts = _log_probs(
                field, dataset, min(count, _CHECKED_SAMPLES), 1, trace, probes, tolerance, seed, batch_size
            )
            return field.space.bits_per_dim(torch.cat([part.log_prob[:, 0] for part in parts]))

        if field.precision == "fp32" and (fast == careful or count * k <= 4 * _CHECKED_SAMPLES):
            return measure(field, careful)  # the check would cost more than it saves
        exact = field if field.precision == "fp32" else open_field(run, "fp32", tol, kernels, network)
        reference = few(exact, careful)
        shift = (few(field, fast) - reference)[reference.isfinite()].mean().item()  # NaN if only the fast one fails
        if not abs(shift) < MOST_SHIFT_BPD and precision in ("auto", "fp32"):
            return measure(exact, careful)
        del exact
        return measure(field, fast, shift)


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
    table: Path | None = None,
) -> BitsPerDim:
    """`dataset` is as `open_for_model` gives it. `table` gets a row for each sample."""
    space, trace = field.space, choose_trace(field, trace, probes)
    bound, single, evaluations, failed = Mean(), Mean(), Mean(), []
    kept, nats_a_bit = [], space.dimensions * math.log(2)
    for part in _log_probs(field, dataset, count, k, trace, probes, tolerance, seed, batch_size):
        indices, log_prob, nfe, _ = part
        kept += [part] if table else []
        ok = log_prob.isfinite().all(1)
        failed += indices[~ok].tolist()
        bound.add(space.bits_per_dim(log_prob[ok].logsumexp(1) - math.log(k)))
        single.add(space.bits_per_dim(log_prob[ok].mean(1)))
        evaluations.add(nfe[ok])
    require_some_solved(bound.count)
    if table:
        Ranks.connected().on_first_rank(lambda: _write_rows(table, dataset, space, kept))
    return BitsPerDim(
        bpd=bound.value,
        stderr=bound.stderr,
        log_prob=-bound.value * nats_a_bit,
        log_prob_stderr=bound.stderr and bound.stderr * nats_a_bit,
        of=space.name,
        k=k,
        bpd_k1=single.value,
        n=bound.count,
        failed=failed,
        nfe=evaluations.value,
        trace=trace,
        probes=probes if trace == "hutchinson" else None,
        tolerance=tolerance,
        conditional=bool(field.condition.source or (field.condition.classes and dataset.labels is not None)),
        precision=field.precision,
        trained_t=field.objective.trained_range,
    )


def choose_trace(field: TrainedField, trace: Trace | None, probes: int) -> Trace:
    if trace == "exact" and probes > 1:
        raise FmengineError("An exact trace takes no --probes.")
    return trace or ("exact" if field.space.dimensions <= _MOST_EXACT_DIMENSIONS and probes == 1 else "hutchinson")


class _Scored(NamedTuple):
    indices: Tensor
    log_prob: Tensor
    """[N, k], in the flow's units."""
    nfe: Tensor
    probe_error: Tensor
    """Of `log_prob`: 0 with an exact trace, and NaN with one probe."""


def _write_rows(table: Path, dataset: Dataset, space: Space, parts: list[_Scored]) -> None:
    indices, draws, nfe, errors = map(torch.cat, zip(*parts, strict=True))
    log_prob = draws.logsumexp(1) - math.log(draws.shape[1])
    error = (draws.softmax(1) * errors).norm(dim=1)  # each draw's, by its share of the mean density
    columns = {"log_prob": log_prob + space.log_determinant, "log_prob_probe_error": error}
    if not space.encoder:
        columns |= {"bpd": space.bits_per_dim(log_prob), "bpd_probe_error": error / (space.dimensions * math.log(2))}
    write_table(table, dataset, indices.tolist(), columns | {"nfe": nfe.double().mean(1)})


def _log_probs(
    field: TrainedField,
    dataset: Dataset,
    count: int | None,
    k: int,
    trace: Trace | None,
    probes: int,
    tolerance: float,
    seed: int,
    batch_size: int | None,
) -> Iterator[_Scored]:
    device, positions = device_of(field), choose_positions(dataset, count, seed)
    slots = batch_size or default_batch_size(field.config, device, backward=True)
    chunk_size = even_chunk_size(len(positions), math.ceil(_BATCHES_A_CHUNK * slots / k))
    options = {"atol": tolerance, "rtol": tolerance, "batch_size": min(slots, k * chunk_size)}
    trace = choose_trace(field, trace, probes)
    estimator = LikelihoodEstimator(field, trace, probes, seed, **options)
    no_spread = 0.0 if trace == "exact" else math.nan

    def work(chunk: range, report: Report) -> _Scored:
        batch = read_all(dataset, positions[chunk.start : chunk.stop], device)
        cond = field.condition.read(batch)

        def draws() -> Iterator[Samples]:
            for draw in range(k):
                x = field.space.encode(batch.x, rng.keys(seed, "likelihood", draw, batch.indices))
                yield Samples(x, cond, batch.indices + draw * len(dataset))

        solved = [
            (one.log_prob, one.nfe, one.log_prob * 0 + (no_spread if one.probe_error is None else one.probe_error))
            for one in estimator.stream(draws(), lambda done: report(done / k))
        ]
        log_prob, nfe, error = (torch.stack(column, 1).cpu() for column in zip(*solved, strict=True))
        return _Scored(batch.indices.cpu(), log_prob.double(), nfe, error.double())

    return spread(work, len(positions), chunk_size, "Likelihood")
