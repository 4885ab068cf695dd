"""The solver's arithmetic in PyTorch.

Sums run term by term rather than as a matmul, whose rounding would depend on the batch, on autocast and on
`torch.set_float32_matmul_precision`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Terms = Sequence[tuple[Tensor, Tensor]]  # (slope, weight) pairs


def add_terms(x: Tensor, terms: Terms, out: Tensor | None) -> Tensor:
    for slope, weight in terms:
        x = out = torch.addcmul(x, slope, weight, out=out)
    return x


def error_norm(before: Tensor, after: Tensor, terms: Terms, atol: float, rtol: float) -> Tensor:
    error = torch.mul(*terms[0])
    add_terms(error, terms[1:], out=error)
    tolerance = torch.maximum(before.abs(), after.abs()).mul_(rtol).add_(atol)
    ratios = error.div_(tolerance).view(len(error), -1)
    return torch.linalg.vector_norm(ratios, dim=1).div_(math.sqrt(ratios.shape[1]))


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1)
