"""Scores from running sums, so that memory does not grow with the number of images."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fmengine.errors import FmengineError

_NEIGHBOURS, _KERNEL_SUBSETS, _KERNEL_SUBSET_SIZE = 3, 100, 1000  # as in the papers that define them


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor
    covariance: Tensor
    count: int | None = None
    rows: Tensor | None = None
    """Some of the rows that it was fitted to, chosen at random."""


class Moments:
    """Mean and covariance of rows, in float64."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, rows: Tensor) -> None:
        if not len(rows):
            return
        rows = rows.double()
        if not self.count:
            self._origin = rows.mean(0)  # sums about a point near the mean do not cancel
            self._sum = torch.zeros_like(self._origin)
            self._products = torch.outer(self._sum, self._sum)
        rows = rows - self._origin
        self.count += len(rows)
        self._sum += rows.sum(0)
        self._products.addmm_(rows.T, rows)

    def gaussian(self) -> Gaussian:
        if self.count < 2:
            raise FmengineError(f"A Fréchet distance needs at least 2 images on each side, not {self.count}.")
        offset = self._sum / self.count
        covariance = (self._products - self.count * torch.outer(offset, offset)) / (self.count - 1)
        return Gaussian((self._origin + offset).cpu(), covariance.cpu(), self.count)


def frechet_distance(a: Gaussian, b: Gaussian) -> float:
    """|m − m'|² + tr(C + C' − 2(CC')^½). The root's trace is the nuclear norm of C^½C'^½, real at any rank."""
    cross = torch.linalg.svdvals(_root(a.covariance) @ _root(b.covariance)).sum()
    distance = (a.mean - b.mean).square().sum() + a.covariance.trace() + b.covariance.trace() - 2 * cross
    return max(distance.item(), 0.0)


def compare_rows(samples: Tensor, reference: Tensor, kernel_name: str) -> dict[str, float]:
    """torch-fidelity's kernel distance (Bińkowski et al.), and its precision and recall (Kynkäänniemi et al.)."""
    if (fewest := min(len(samples), len(reference))) <= _NEIGHBOURS:
        return {}
    try:
        from torch_fidelity import metric_kid, metric_prc
    except ModuleNotFoundError:
        raise FmengineError("Scores need torch-fidelity. Run: pip install torch-fidelity") from None
    size = min(fewest, _KERNEL_SUBSET_SIZE)
    subsets = 1 if size == len(samples) == len(reference) else _KERNEL_SUBSETS
    kernel = metric_kid.kid_features_to_metric(
        samples, reference, kid_subset_size=size, kid_subsets=subsets, verbose=False
    )
    shares = metric_prc.prc_features_to_metric(
        samples, reference, prc_neighborhood=_NEIGHBOURS, prc_batch_size=2048, save_cpu_ram=True, verbose=False
    )
    spread = {f"{kernel_name}_std": kernel[metric_kid.KEY_METRIC_KID_STD]} if subsets > 1 else {}
    distance = {kernel_name: kernel[metric_kid.KEY_METRIC_KID_MEAN]}
    return distance | spread | {name: shares[name] for name in ("precision", "recall")}


def _root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt() @ vectors.T


class InceptionScore:
    """exp E[KL(p(y|x) ‖ p(y))], as the mean and spread over ten splits."""

    SPLITS = 10

    def __init__(self) -> None:
        self._counts = torch.zeros(self.SPLITS, dtype=torch.float64)
        self._entropies = torch.zeros_like(self._counts)
        self._probabilities = torch.zeros((), dtype=torch.float64)

    def add(self, logits: Tensor, splits: Tensor) -> None:
        member = torch.nn.functional.one_hot(splits, self.SPLITS).double().T
        probabilities = logits.double().softmax(1)
        self._counts += member.sum(1)
        self._entropies += member @ torch.special.entr(probabilities).sum(1)
        self._probabilities = self._probabilities + member @ probabilities

    def mean_and_std(self) -> tuple[float, float]:
        marginal_entropy = torch.special.entr(self._probabilities / self._counts[:, None]).sum(1)
        scores = (marginal_entropy - self._entropies / self._counts).exp()[self._counts > 0]
        return scores.mean().item(), scores.std(correction=0).item()


class Mean:
    """The mean of a stream of numbers, with its standard error."""

    def __init__(self) -> None:
        self._moments = Moments()
        self._total = 0.0

    def add(self, values: Tensor) -> None:
        self._moments.add(values.reshape(-1, 1))
        self._total += values.double().sum().item()

    @property
    def count(self) -> int:
        return self._moments.count

    @property
    def value(self) -> float:
        return self._total / self.count

    @property
    def stderr(self) -> float | None:
        return math.sqrt(self._moments.gaussian().covariance.item() / self.count) if self.count > 1 else None
