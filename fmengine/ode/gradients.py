"""What somebody who asks for a gradient through a solve is told."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.ode.field import Field, modules_of

_HOW = (
    "fmengine's solvers work in place and keep no graph, so no gradient passes through them. Use "
    "`torchdiffeq.odeint(lambda t, x: field(x, t.expand(len(x))), x0, torch.tensor([0.0, 1.0]))[-1]`, with the field's "
    "own time_range if it has one. `odeint_adjoint` does the same in constant memory."
)
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def explaining_backward(result: Tensor, field: Field, *inputs: object) -> Tensor:
    """`result` itself, unless autograd would have followed an ordinary function of these inputs."""
    if not torch.is_grad_enabled():
        return result
    weights = (weight for layer in modules_of(field) for weight in layer.parameters(recurse=False))
    followed = any(getattr(one, "requires_grad", False) for group in (inputs, weights) for one in group)
    return result.as_subclass(Solved) if followed else result


class Solved(Tensor):
    """Like any tensor without a gradient, but for the message of its backward pass.

    A grad_fn that raises would say the same, and would break `.numpy()` for everybody who wants no gradient.
    """

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in _BACKWARDS:
                roots = args[0] if isinstance(args[0], Sequence) else args[:1]
                if any(isinstance(root, cls) and not root.requires_grad for root in roots):
                    raise FmengineError(_HOW)
            result = function(*args, **(kwargs or {}))
            # What has joined another graph, or been detached, has nothing more to explain.
            is_constant = type(result) is Tensor and result.is_floating_point() and not result.requires_grad
            return result.as_subclass(cls) if is_constant and function is not Tensor.detach else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __format__(self, specification: str) -> str:
        return format(self.detach(), specification)
