"""Arithmetic in t, read from text and evaluated with its derivative. Nothing in the text is executed."""

import ast
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmengine.errors import FmengineError

Dual = tuple[Tensor, Tensor]
"""A value and its derivative in t."""

_FUNCTIONS: dict[str, Callable[[Tensor], Dual]] = {
    "sin": lambda x: (x.sin(), x.cos()),
    "cos": lambda x: (x.cos(), -x.sin()),
    "exp": lambda x: (x.exp(), x.exp()),
    "expm1": lambda x: (x.expm1(), x.exp()),
    "log": lambda x: (x.log(), 1 / x),
    "sqrt": lambda x: (x.sqrt(), x.rsqrt() / 2),
    "tanh": lambda x: (x.tanh(), 1 - x.tanh().square()),
}


class Formula:
    def __init__(self, text: str, key: str) -> None:
        try:
            self._tree = ast.parse(text.strip(), mode="eval").body
            self(torch.zeros(1, dtype=torch.float64, device="cpu"))
        except (SyntaxError, ValueError, RecursionError, OverflowError) as error:
            allowed = f"numbers, t, pi, + - * / ** and {', '.join(_FUNCTIONS)}"
            raise FmengineError(f"{key}={text!r}: {error.args[0]}. A formula may use {allowed}.") from None

    def __call__(self, t: Tensor) -> Dual:
        return _evaluate(self._tree, t)


def _evaluate(node: ast.expr, t: Tensor) -> Dual:
    match node:
        case ast.Name("t"):
            return t, torch.ones_like(t)
        case ast.Name("pi"):
            return _evaluate(ast.Constant(math.pi), t)
        case ast.Constant(int(number) | float(number)):
            return torch.full_like(t, float(number)), torch.zeros_like(t)
        case ast.UnaryOp(ast.USub(), operand):
            value, slope = _evaluate(operand, t)
            return -value, -slope
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.Pow() as operator, right):
            return _combine(operator, *_evaluate(left, t), *_evaluate(right, t))
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            inner, inner_slope = _evaluate(argument, t)
            value, slope = _FUNCTIONS[name](inner)
            return value, slope * inner_slope
    raise ValueError(f"cannot use {ast.unparse(node)}")


def _combine(operator: ast.operator, a: Tensor, da: Tensor, b: Tensor, db: Tensor) -> Dual:
    match operator:
        case ast.Add():
            return a + b, da + db
        case ast.Sub():
            return a - b, da - db
        case ast.Mult():
            return a * b, da * b + a * db
        case ast.Div():
            return a / b, (da - a * db / b) / b
    # A constant exponent has no log term, which would be NaN for a base of 0 or less.
    return a**b, b * a ** (b - 1) * da + torch.where(db == 0, 0, a**b * a.log() * db)
