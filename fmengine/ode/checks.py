"""Refuses a field that is random, mixes samples or hides part of x from autograd, since a solve would not show it.

A test of any of these takes evaluations that a solve does not need. So the solve's first call is only watched, and a
field is put to the test if that call gave grounds for doubt. Doubt alone refuses nothing.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fmengine.errors import FmengineError
from fmengine.ode.options import Span
from fmengine.ode.samples import per_sample

Velocity = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# What a tensor has inherited: a sample's own values, a smooth dependence on x, and the three doubts.
_OWN, _FROM_X, _RANDOM, _MIXED, _HIDDEN = 1, 2, 4, 8, 16

_ALWAYS_SUSPECT = {"batch_norm", "cdist", "multi_head_attention_forward"}  # the last takes axis 1 for the batch
_ALONG_AN_AXIS = {"amax", "amin", "cummax", "cumprod", "cumsum", "flip", "log_softmax", "logsumexp", "max", "mean"}
_ALONG_AN_AXIS |= {"median", "min", "norm", "normalize", "roll", "softmax", "sort", "std", "sum", "var"}
_COPY_A_FORMAT = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_LEAVE_TORCH = {"numpy", "tolist", "item", "__array__", "__float__", "__dlpack__"}

_TESTED_SAMPLES, _POINTS, _PROBES = 8, 24, 3

_CURE = "Call eval() on the network, or pass the module itself as the field, which is then solved in eval mode."


class Checks:
    def __init__(self, span: Span) -> None:
        self._span = span
        self._cleared = 0

    def watch(self, velocity: Velocity, x: Tensor, t: Tensor, cond: Tensor | None, times_differ: bool) -> Tensor:
        """`velocity(x, t, cond)`, unless the field must be refused."""
        kept = x.detach().clone()  # the field may overwrite x
        watch, before = _Watch(x, t if times_differ else None), _generator_states(x.device)
        # A compiled field would be compiled again for the watch, which could then see nothing of it.
        with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext(), watch:
            result = velocity(x, t, cond)
        doubts = watch.doubts(result) & ~self._cleared
        if _generator_states(x.device) != before:
            doubts |= _RANDOM
        if not doubts:
            return result
        # At an end of the span, where this call was, a factor such as t may cancel the fault.
        t = self._span.start + self._span.length * torch.linspace(0.4, 0.7, len(x), device=x.device, dtype=x.dtype)
        result = result.clone()  # the field may reuse its output
        if doubts & (_RANDOM | _MIXED):
            _test_independence(velocity, kept, t, cond, x.requires_grad, bool(doubts & _RANDOM))
        if doubts & _HIDDEN and result.requires_grad:  # the likelihood itself deals with no gradient at all
            few = kept[:_TESTED_SAMPLES], t[:_TESTED_SAMPLES], None if cond is None else cond[:_TESTED_SAMPLES]
            # A short line crosses few kinks, and so shows a smaller fault, but 16 bits cannot resolve it.
            for length in (1.0,) if watch.rounding > 1e-6 else (1.0, 0.02):
                _test_gradient(velocity, *few, length, watch.rounding)
        self._cleared |= doubts
        return result


class _Watch(TorchFunctionMode):
    """Follows x through a call. It keeps marks by `id`, so that it holds no tensor alive."""

    def __init__(self, x: Tensor, t: Tensor | None) -> None:
        super().__init__()
        self._count = x.shape[0]
        self._marks = {id(t): _OWN, id(x): _OWN | _FROM_X * x.requires_grad}
        self._out_of_sight = 0
        self.rounding = 0.0  # that of the coarsest format on the way from x

    def doubts(self, result: Tensor) -> int:
        return (self._marks.get(id(result), 0) | self._out_of_sight) & (_RANDOM | _MIXED | _HIDDEN)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "batch_norm" and kwargs.get("training") and args[1] is not None:  # before it moves its statistics
            raise FmengineError(f"The field has a batch norm in training mode, which couples samples. {_CURE}")
        result = func(*args, **kwargs)
        outputs = list(_tensors([args[0] if name == "__setitem__" else result]))
        if not outputs and name not in _LEAVE_TORCH:
            return result

        marks = _RANDOM if kwargs.get("generator") else 0
        if not (name.endswith("_like") or name.startswith("new_")):
            for tensor in _tensors(args[:1] if name in _COPY_A_FORMAT else (*args, *kwargs.values())):
                own = self._marks.get(id(tensor), 0)
                # Inside an autograd.Function or a checkpoint gradients are off, and the result gets its own later.
                if own & _FROM_X and not tensor.requires_grad and torch.is_grad_enabled():
                    own |= _HIDDEN
                if own & _OWN and self._count > 1 and self._may_mix(name, args, kwargs, outputs):
                    own |= _MIXED
                marks |= own
        if marks & _FROM_X and name in ("requires_grad_", *_LEAVE_TORCH):
            self._out_of_sight |= _HIDDEN
        for output in outputs:
            self._marks[id(output)] = marks
            if marks & _FROM_X and (output.is_floating_point() or output.is_complex()):
                self.rounding = max(self.rounding, torch.finfo(output.dtype).eps)
            else:
                self._marks[id(output)] &= ~_FROM_X
            if marks and args and output is args[0] and output._base is not None:  # written through a view
                self._marks[id(output._base)] = self._marks.get(id(output._base), 0) | marks
        return result

    def _may_mix(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]) -> bool:
        if name == "batch_norm":
            return kwargs.get("training", True)
        if name in _ALWAYS_SUSPECT or any(not output.ndim or output.shape[0] % self._count for output in outputs):
            return True
        if name == "__getitem__":
            first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            return id(args[0]) in self._marks and self._marks[id(args[0])] > 0 and not _takes_all(first)
        if name not in _ALONG_AN_AXIS:
            return False
        given = (*args[1:], *kwargs.values())
        axes = (axis for each in given for axis in (each if isinstance(each, (tuple, list)) else [each]))
        return any(type(axis) is int and axis == 0 for axis in axes)


def _takes_all(index: object) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from _tensors(value)


def _generator_states(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]


def _test_independence(
    velocity: Velocity, x: Tensor, t: Tensor, cond: Tensor | None, differentiated: bool, draws: bool
) -> None:
    """The batch keeps its shape throughout, so that an honest field rounds alike each time."""

    def evaluate(x: Tensor, t: Tensor) -> Tensor:
        return velocity(x.detach().requires_grad_(differentiated).clone(), t.clone(), cond).detach().clone()

    first = evaluate(x, t)
    if not _alike(first, evaluate(x, t), 1e-5):
        if not draws:
            return  # a GPU's atomic sums come in any order, and leave nothing to compare
        raise FmengineError(
            f"The field is random: two calls on the same input differ, as under dropout in training mode. {_CURE}"
        )
    if not (half := len(x) // 2):
        return
    for changed, kept in ((slice(half), slice(half, None)), (slice(half, None), slice(half))):
        other_x, other_t = x.clone(), t.clone()
        other_x[changed], other_t[changed] = x[changed] / 2 + 1, t.flip(0)[changed]
        if not _alike(first[kept], evaluate(other_x, other_t)[kept], 1e-3):
            raise FmengineError(
                "The field couples samples: one's output changes with the others' x or t, as under a batch norm "
                "without running statistics, a mean over the batch or t[0]. Make it treat each sample alone."
            )


def _alike(a: Tensor, b: Tensor, tolerance: float) -> bool:
    size = a.nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance * size, equal_nan=True)


def _test_gradient(
    velocity: Velocity, x: Tensor, t: Tensor, cond: Tensor | None, length: float, rounding: float
) -> None:
    """Along a line through x, autograd's derivative of probe·velocity must add up to the change in it.

    One short difference would drown in 16-bit rounding, and one long one in curvature. From point to point of the line
    those leave errors of either sign, whereas a hidden path leaves a steady one.
    """
    generator = torch.Generator().manual_seed(0)
    direction, *probes = torch.randn(1 + _PROBES, *x.shape, generator=generator).to(x)
    direction *= length * per_sample(x.reshape(len(x), -1).square().mean(1).sqrt().clamp(min=0.1), x)
    # Uneven, so that no wave in the field can keep in step with them.
    places = (torch.arange(_POINTS) + 0.6 * torch.rand(_POINTS, generator=generator)) / _POINTS - 0.5

    def dots(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        return torch.cat([(a.detach().double() * b).reshape(len(x), -1).sum(1) for a, b in pairs]).cpu()

    def value_and_slope(place: float) -> Tensor:
        leaf = (x + place * direction).requires_grad_()
        output = velocity(leaf.clone(), t.clone(), cond).clone().requires_grad_()
        pulled = (torch.autograd.grad(output, leaf, each, retain_graph=True, materialize_grads=True) for each in probes)
        return torch.stack([dots((output, each) for each in probes), dots((each, direction) for (each,) in pulled)])

    values, slopes = torch.stack([*map(value_and_slope, places.tolist())], dim=1)  # each [points, probes × samples]
    misses = values.diff(dim=0) - places.diff()[:, None] * (slopes[:-1] + slopes[1:]) / 2
    scatter = _length((misses / places.diff()[:, None]).diff(dim=0)) / (_POINTS * 2**0.5)  # of their sum
    curvature = _length(slopes.diff(n=2, dim=0).abs().mean(0)) / 12  # the trapezoid rule's own error
    floor = 2e-3 * _length(slopes.abs().mean(0)) + max(rounding, 1e-6) * _length(values.abs().mean(0))
    if _length(misses.sum(0)) > 3 * (scatter + curvature) + floor:
        raise FmengineError(
            "The field hides part of x from autograd, whose derivative disagrees with finite differences, so log p "
            "would be wrong. Remove any detach, no_grad or NumPy call between x and the output."
        )


def _length(values: Tensor) -> float:
    return values.nan_to_num(0, 0, 0).double().norm().item()
