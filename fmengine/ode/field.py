"""All that a solver knows of a field: its optional attributes, and how it is called."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from fmengine.errors import FmengineError
from fmengine.ode.checks import Checks
from fmengine.ode.options import Span
from fmengine.ode.samples import Rows

Field = Callable[..., Tensor]


def evaluations_per_call(field: Field) -> int:
    """What one call adds to a sample's NFE: 2 for a guided field, say."""
    return getattr(field, "evaluations_per_call", 1)


def is_capturable(field: object) -> bool:
    """Whether it promises to be a pure function of each sample and its own weights, as fmengine's networks are."""
    return bool(getattr(field, "capturable", False))


def modules_of(field: object) -> list[nn.Module]:
    """The layers of a module, of a method or partial of one, or of an object that has some as attributes."""
    if isinstance(field, nn.Module):
        return list(field.modules())
    if isinstance(field, functools.partial):
        return modules_of(field.func) + _layers([*field.args, *field.keywords.values()])
    if (owner := getattr(field, "__self__", None)) is not None:
        return modules_of(owner)
    return _layers(getattr(field, "__dict__", {}).values())


def _layers(held: Iterable[object]) -> list[nn.Module]:
    return [layer for item in held if isinstance(item, nn.Module) for layer in item.modules()]


class Flow:
    """dx/dt = field(x, t) over a span."""

    parts: tuple[str, ...] = ("x",)  # the rows that are integrated. The field depends on x alone

    def __init__(self, field: Field, span: Span) -> None:
        self.field = field
        self.span = span
        self._checks = None if is_capturable(field) else Checks(span)
        self._watching: Callable[..., Tensor] | None = None

    def prepare(self, piece: Rows) -> Rows:
        """All that travels with these samples."""
        return piece

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The context in which the field is called: in eval mode, and in its own `scope()` if it has one."""
        own = getattr(self.field, "scope", None)
        training = [layer for layer in modules_of(self.field) if layer.training]
        cached = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # its copies of weights would be freed while a graph reads them
            for layer in training:
                layer.training = False
            # Buffers made in inference mode could be neither differentiated nor reused outside it.
            ordinary = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
            with ordinary, torch.no_grad(), own() if callable(own) else nullcontext():
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            for layer in training:
                layer.training = True

    def tolerances(self, atol: float, rtol: float, width: int) -> list[tuple[float, float]]:
        """atol and rtol for each part, given the number of elements in a sample."""
        return [(atol, rtol)]

    def capture_obstacle(self, rows: Rows) -> str | None:
        return None

    def watch_next_call(self, times_differ: bool) -> None:
        """Have the next call checked. `times_differ` says whether the solver gives each sample its own t."""
        if self._checks:
            self._watching = functools.partial(self._checks.watch, times_differ=times_differ)

    def slopes(self, x: Tensor, t: Tensor, rows: Rows) -> tuple[Tensor, ...]:
        """One for each part, good until the next call. x and t are the field's to keep or overwrite."""
        return (self.velocity(x, t, rows.get("cond")),)

    def velocity(self, x: Tensor, t: Tensor, cond: Tensor | None) -> Tensor:
        if watch := self._watching:
            self._watching = None
            return watch(self.velocity, x, t, cond)
        velocity = self.field(x, t) if cond is None else self.field(x, t, cond)
        if not isinstance(velocity, Tensor) or velocity.shape != x.shape:
            found = list(velocity.shape) if isinstance(velocity, Tensor) else f"a {type(velocity).__name__}"
            raise FmengineError(f"The field must return a tensor of x's shape, {list(x.shape)}, but gave {found}.")
        return velocity if velocity.dtype is x.dtype else velocity.to(x.dtype)
