"""The right-hand sides that the steppers integrate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from fmengine import rng
from fmengine.errors import FmengineError
from fmengine.ode.introspection import reachable
from fmengine.ode.samples import Rows
from fmengine.ode.span import Span
from fmkernels.ode import row_dot

Field = Callable[..., Tensor]

_MOST_CAPTURED_BACKWARDS = 32  # a graph holds a copy of the network's launches for each, at every stage


def evaluations_per_call(field: Field) -> int:
    """What one call adds to a sample's NFE: 2 for a guided field, say."""
    return getattr(field, "evaluations_per_call", 1)


class Flow:
    """dx/dt = field(x, t)."""

    parts: tuple[str, ...] = ("x",)  # the rows that are integrated. The field depends on x alone

    def __init__(self, field: Field) -> None:
        self.field = field

    def prepare(self, piece: Rows) -> Rows:
        """All that travels with these samples."""
        return piece

    def scope(self) -> AbstractContextManager[None]:
        """The context in which `write_slopes` is called."""
        return nullcontext()

    def tolerances(self, atol: float, rtol: float, width: int) -> list[tuple[float, float]]:
        """atol and rtol for each part, given the number of elements in a sample."""
        return [(atol, rtol)]

    def capture_obstacle(self, rows: Rows) -> str | None:
        return None

    def write_slopes(self, x: Tensor, t: Tensor, rows: Rows, slopes: Sequence[Tensor]) -> None:
        """Fill one slope for each part. x and t are the field's to keep or overwrite."""
        slopes[0].copy_(self._velocity(x, t, rows))

    def _velocity(self, x: Tensor, t: Tensor, rows: Rows) -> Tensor:
        velocity = self.field(x, t, rows["cond"]) if "cond" in rows else self.field(x, t)
        if not isinstance(velocity, Tensor) or velocity.shape != x.shape:
            found = list(velocity.shape) if isinstance(velocity, Tensor) else f"a {type(velocity).__name__}"
            raise FmengineError(f"The field must return a tensor of x's shape, {list(x.shape)}, but gave {found}.")
        return velocity


class FlowWithDivergence(Flow):
    """d[x, log_volume]/dt = [v, div v] (App. C). With no probes the divergence is exact; else Hutchinson's."""

    parts = ("x", "log_volume")

    def __init__(self, field: Field, span: Span, probes: int, seed: int, kernels: str) -> None:
        super().__init__(field)
        self._middle = span.start + span.length / 2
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
        return rows | {"log_volume": x.new_zeros(len(x))}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Freeze the weights, or layers would save inputs for weight gradients and custom ops would compute them."""
        weights = [item for item in reachable(self.field) if isinstance(item, nn.Parameter) and item.requires_grad]
        for weight in weights:
            weight.requires_grad_(False)
        try:
            yield
        finally:
            for weight in weights:
                weight.requires_grad_(True)

    def tolerances(self, atol: float, rtol: float, width: int) -> list[tuple[float, float]]:
        """An exact log p is held to the tolerance in nats, which is a relative error in p, however large log p is.

        Probe noise dwarfs that, so Hutchinson's estimate is held to it in nats a dimension, as bpd is reported.
        """
        return [(atol, rtol), (atol * width, rtol) if self._probes else (max(atol, rtol), 0.0)]

    def capture_obstacle(self, rows: Rows) -> str | None:
        backwards = self._probes or rows["x"][0].numel()
        return f"an evaluation takes {backwards} backward passes" if backwards > _MOST_CAPTURED_BACKWARDS else None

    def write_slopes(self, x: Tensor, t: Tensor, rows: Rows, slopes: Sequence[Tensor]) -> None:
        with torch.enable_grad():
            # A field may overwrite its argument, which autograd allows of a copy only.
            velocity = self._velocity(x.requires_grad_().clone(), t, rows)
        slopes[0].copy_(velocity)
        divergence = slopes[1].zero_()
        passes = self._probes or x[0].numel()
        for index in range(passes):
            direction = rows[f"probe{index}"] if self._probes else _unit_vectors(x, index)
            gradient = _pull_back(velocity, x, direction, again=index + 1 < passes)
            if gradient is None:
                self._check_that_x_is_ignored(x.detach(), t, rows)
                return
            divergence.add_(row_dot(gradient.contiguous(), direction, self._kernels), alpha=1 / (self._probes or 1))

    def _check_that_x_is_ignored(self, x: Tensor, t: Tensor, rows: Rows) -> None:
        """No gradient means zero divergence only if the field really is the same everywhere."""
        if self._known_to_ignore_x:
            return
        here, there = (
            self._velocity(y, torch.full_like(t, self._middle), rows).clone() for y in (x.clone(), x / 3 + 1)
        )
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
