"""Arithmetic in t, read from text and evaluated with its derivative. Nothing in the text is executed."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmengine.errors import FmengineError

_FUNCTIONS = {name: getattr(torch, name) for name in ("sin", "cos", "exp", "expm1", "log", "sqrt", "tanh")}
_OPERATORS: dict[type, Callable[[Any, Any], Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}


class Formula:
    def __init__(self, text: str, key: str) -> None:
        try:
            self._tree = ast.parse(text.strip(), mode="eval").body
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, on its first jvp
                self(torch.zeros(1, dtype=torch.float64, device="cpu"))
        except (SyntaxError, ValueError, RecursionError, OverflowError, MemoryError) as error:
            cause = "it is nested too deep" if isinstance(error, RecursionError | MemoryError) else error.args[0]
            allowed = f"numbers, t, pi, + - * / ** and {', '.join(_FUNCTIONS)}"
            raise FmengineError(f"{key}={text[:80]!r}: {cause}. A formula may use {allowed}.") from None

    def __call__(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The value and its derivative in t."""
        value, slope, *_ = torch.func.jvp(lambda t: _evaluate(self._tree, t) + 0 * t, (t,), (torch.ones_like(t),))
        return value, slope


def _evaluate(node: ast.expr, t: Tensor) -> Any:
    """A constant stays a Python number: as an exponent, it then brings no log of a base of 0 or less."""
    match node:
        case ast.Name("t"):
            return t
        case ast.Name("pi"):
            return math.pi
        case ast.Constant(int(number) | float(number)):
            return float(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, t)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _applied(_OPERATORS[type(sign)], _evaluate(left, t), _evaluate(right, t))
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return _applied(_FUNCTIONS[name], _evaluate(argument, t))
    raise ValueError(f"cannot use {ast.unparse(node)}")


def _applied(function: Callable[..., Tensor], *arguments: Any) -> Any:
    if any(isinstance(argument, Tensor) for argument in arguments):
        return function(*arguments)
    with np.errstate(all="ignore"):  # 1/0 and log(−1) are then caught with the path's other faults
        return float(getattr(np, function.__name__, function)(*map(np.float64, arguments)))
