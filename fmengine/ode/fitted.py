"""A solver fitted to one model: how it is stored, and the loop that follows it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pydantic
import torch

from fmengine.errors import FmengineError
from fmengine.ode import samples
from fmengine.ode.bands import Bands, Basis
from fmengine.ode.field import Flow
from fmengine.ode.fixed import FixedGrid, Schedule
from fmengine.ode.graphs import Graphs, Work
from fmengine.ode.options import Options
from fmengine.ode.samples import Rows


class FittedSolver(pydantic.BaseModel):
    """Move i adds weights[i] · (x0, the slopes so far) to x, to bring it to grid[i + 1], where the next slope is taken.

    The first move has only x0, and so costs no evaluation. Each weight is a list, with a number for each band.
    """

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    version: Literal[2]
    nfe: pydantic.PositiveInt
    grid: list[float] = pydantic.Field(min_length=3)
    weights: list[list[list[float]]]
    bands: Bands | None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, data: dict[str, Any]) -> dict[str, Any]:
        """It had no first move and no bands."""
        if data.get("version") != 1:
            return data
        old = _Version1.model_validate(data)
        weights = [[[weight] for weight in row] for row in [[0.0], *old.weights]]
        return data | {"version": 2, "grid": old.grid[:1] + old.grid, "weights": weights, "bands": None}

    @pydantic.model_validator(mode="after")
    def _check_shapes(self) -> "FittedSolver":
        sizes = np.diff(self.grid) * np.sign(self.grid[-1] - self.grid[0])
        if sizes[0] < 0 or (sizes[1:] <= 0).any():
            raise ValueError("grid must run one way")
        if [len(row) for row in self.weights] != list(range(1, len(sizes) + 1)):
            raise ValueError("weights must have a row for each move, and each row one more than the last")
        if {len(weight) for row in self.weights for weight in row} != {self.bands.count if self.bands else 1}:
            raise ValueError("each weight must have a number for each band")
        return self

    @classmethod
    def read(cls, data: Mapping[str, Any]) -> "FittedSolver":
        try:
            return cls.model_validate(dict(data))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            fault = " ".join([*map(str, first["loc"][:1]), first["msg"]])
            raise FmengineError(f"This is not a fitted solver that can be read ({fault}). Fit it again.") from None

    @property
    def steps(self) -> int:
        return len(self.grid) - 2

    def schedule(self) -> "FittedSchedule":
        """The first move is part of the first step."""
        grid, weights = np.array(self.grid), np.zeros((self.steps + 1, self.steps + 1, len(self.weights[0][0])))
        for padded, row in zip(weights, self.weights, strict=True):
            padded[-len(row) :] = row
        return FittedSchedule(np.delete(grid, 1), grid[1:-1, None], weights[1:, None], weights[0, -1:], self.bands)


class _Version1(pydantic.BaseModel):
    model_config = FittedSolver.model_config

    grid: list[float]
    weights: list[list[float]]


@dataclass(frozen=True)
class FittedSchedule(Schedule):
    """Its weights have one more axis, the bands."""

    first_move: np.ndarray  # [1, bands], on x0
    bands: Bands | None


class FittedGrid(FixedGrid):
    """Its slopes are kept as coefficients, with x0 in the place of the one before the first."""

    def __init__(
        self, flow: Flow, schedule: FittedSchedule, options: Options, like: Rows, capacity: int, graphs: Graphs
    ) -> None:
        super().__init__(flow, schedule, options, like, capacity, graphs)
        self._basis = Basis(schedule.bands, like["x"])
        self._first_move = torch.from_numpy(schedule.first_move).to(like["x"])
        self._terms = self._slopes[0].view(-1, capacity, *self._basis.band.shape)

    def _seat(self, piece: Rows) -> Rows:
        rows = super()._seat(piece)
        x, x0 = rows["x"], self._terms[-2:-1, : samples.count(rows)]
        x0.copy_(self._basis.split(x))
        x += self._basis.weigh(x0, self._first_move)
        return rows

    def _bind(self, rows: Rows) -> Work:
        x, basis, terms = rows["x"], self._basis, self._terms[:, : samples.count(rows)]
        t, weights = self._plan[0, :1].expand(len(x)), self._plan[0, 1:].view(len(terms), -1)

        def step() -> None:
            (slope,) = self._flow.slopes(x.clone(), t.clone(), rows)
            terms[-1].copy_(basis.split(slope))
            x.add_(basis.weigh(terms, weights))
            terms.copy_(terms.roll(-1, 0))

        return step
