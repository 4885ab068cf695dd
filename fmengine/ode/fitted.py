"""A multistep method fitted to one model, in the form in which it is stored."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pydantic

from fmengine.errors import FmengineError
from fmengine.ode.schedules import Schedule


class FittedSolver(pydantic.BaseModel):
    """Step i evaluates the field at grid[i], then adds weights[i] · (x0, slope 0, ..., slope i) to x."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    version: Literal[1]
    nfe: pydantic.PositiveInt
    grid: list[float] = pydantic.Field(min_length=2)
    weights: list[list[float]]

    @pydantic.model_validator(mode="after")
    def _check_shapes(self) -> "FittedSolver":
        sizes = np.diff(self.grid)
        if not ((sizes > 0).all() or (sizes < 0).all()):
            raise ValueError("grid must run one way")
        if [len(row) for row in self.weights] != list(range(2, len(sizes) + 2)):
            raise ValueError(f"weights must be {len(sizes)} rows, of lengths 2, 3 and so on")
        return self

    @classmethod
    def read(cls, data: Mapping[str, Any]) -> "FittedSolver":
        try:
            return cls.model_validate(dict(data))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            fault = " ".join([*map(str, first["loc"][:1]), first["msg"]])
            raise FmengineError(f"This is not a fitted solver that can be read ({fault}). Fit it again.") from None

    def schedule(self) -> Schedule:
        steps, grid = len(self.weights), np.array(self.grid)
        rows = [[0.0] * (steps + 1 - len(row)) + row for row in self.weights]
        return Schedule(grid, grid[:-1, None], np.array(rows)[:, None])
