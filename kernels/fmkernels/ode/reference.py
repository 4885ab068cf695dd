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
    if out is not x:
        x, terms = torch.addcmul(x, *terms[0], out=out), terms[1:]
    for slope, weight in terms:
        x.addcmul_(slope, weight)
    return x


def error_norm(before: Tensor, after: Tensor, terms: Terms, atol: float, rtol: float) -> Tensor:
    error = torch.mul(*terms[0])
    add_terms(error, terms[1:], out=error)
    count = error.shape[0]
    root_width = math.sqrt(error.numel() // count)  # turns a sample's norm into its root mean square
    size = torch.maximum(before.abs(), after.abs())
    error /= torch.full_like(size, atol * root_width).add_(size, alpha=rtol * root_width)
    return torch.linalg.vector_norm(error.view(count, -1), dim=1)


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1)
