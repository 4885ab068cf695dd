"""From a step's batches to what the loss takes: data, its condition, a time, and the noise that it is paired with."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmengine import rng
from fmengine.config import Config
from fmengine.flow.conditions import StoredBatch, condition_of
from fmengine.flow.objectives import build_objective
from fmengine.flow.spaces import space_of

Gather = Callable[[Any], list[Any]]
"""Every rank's value, in rank order."""

_HELD_OUT_STEP = -1  # no training step draws this noise
_MOST_COUPLED = 1024  # the solver's time grows with the cube of this; a larger batch is coupled in blocks
_NOISE_ELEMENTS_AT_ONCE = 2**24


class Draw(NamedTuple):
    x0: Tensor
    x1: Tensor
    t: Tensor
    cond: Tensor | None


class Draws:
    """All follows from (seed, step, place in the global batch), so it is the same on any number of ranks."""

    def __init__(self, config: Config, gather: Gather = lambda value: [value]) -> None:
        self._config, self._gather = config, gather
        self._space, self._condition = space_of(config), condition_of(config)
        self._objective = build_objective(config.flow)

    def training(self, batches: Iterable[StoredBatch]) -> Iterator[Draw]:
        """A draw for each of this rank's micro-batches of one step. Every rank calls this."""
        pairs = ((batch, *self._pair(batch)) for batch in batches)
        if self._config.flow.coupling == "ot":
            yield from self._coupled(list(pairs))
        else:
            yield from (Draw(self._noise(one.step, one.indices), x1, self._time(one), cond) for one, x1, cond in pairs)

    def held_out(self, batch: StoredBatch) -> Draw:
        """With fixed noise, uniform t and no condition dropped, whatever the seed and the recipe."""

        def keys(stream: str) -> Tensor:
            return rng.keys(0, stream, _HELD_OUT_STEP, batch.indices)

        x1, t = self._space.encode(batch.x, keys("dequantise")), self._objective.draw_time(keys("time"), uniform=True)
        return Draw(rng.normal(keys("noise"), self._space.shape), x1, t, self._condition.read(batch))

    def _keys(self, stream: str, step: int, indices: Tensor) -> Tensor:
        return rng.keys(self._config.seed, stream, step, indices)

    def _pair(self, batch: StoredBatch) -> tuple[Tensor, Tensor | None]:
        x1 = self._space.encode(batch.x, self._keys("dequantise", batch.step, batch.indices))
        cond = self._condition.read(batch)
        if cond is not None and self._condition.droppable:
            drop = (
                rng.uniform(self._keys("label dropout", batch.step, batch.indices)) < self._config.train.label_dropout
            )
            cond = torch.where(drop.view(-1, *[1] * (cond.dim() - 1)), self._condition.dropped(cond), cond)
        return x1, cond

    def _noise(self, step: int, indices: Tensor) -> Tensor:
        return rng.normal(self._keys("noise", step, indices), self._space.shape)

    def _time(self, batch: StoredBatch) -> Tensor:
        keys, size, strata = self._keys("time", batch.step, batch.indices), self._config.train.batch_size, batch.indices
        if not self._config.flow.stratified_time:
            return self._objective.draw_time(keys)
        if self._config.begun_in_format > 1:  # shuffled, or a rank's batch norm would only ever see one slice of t
            strata = self._keys("strata", batch.step, torch.arange(size, device=strata.device)).argsort()[strata]
        return self._objective.draw_time(keys, strata=(strata, size))

    def _coupled(self, pairs: Sequence[tuple[StoredBatch, Tensor, Tensor | None]]) -> Iterator[Draw]:
        """Minibatch OT (Pooladian et al.; Tong et al.). Any rank can draw any noise, so only products travel."""
        step, size = pairs[0][0].step, self._config.train.batch_size
        data = torch.cat([x1.flatten(1) for _, x1, _ in pairs]).double()
        everyone = torch.arange(size, device=data.device).split(max(1, _NOISE_ELEMENTS_AT_ONCE // data.shape[1]))
        products = torch.cat([data @ self._noise(step, some).flatten(1).double().T for some in everyone], dim=1)
        kinds = [batch.indices * 0 if cond is None else self._condition.identities(cond) for batch, _, cond in pairs]
        shares = self._gather((products.cpu().numpy(), torch.cat(kinds).cpu().numpy()))
        partners = torch.from_numpy(optimal_partners(*map(np.concatenate, zip(*shares, strict=True)))).to(data.device)
        for batch, x1, cond in pairs:
            yield Draw(self._noise(step, partners[batch.indices]), x1, self._time(batch), cond)


def optimal_partners(products: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """The noise for each sample, given x1·x0 for all pairs: the least squared distance is the largest product.

    Noise moves only among samples of one kind. Across conditions it would no longer be normal given the condition.
    """
    from scipy.optimize import linear_sum_assignment

    places = np.arange(len(kinds))
    _, groups = np.unique(np.stack([kinds, places // _MOST_COUPLED]), axis=1, return_inverse=True)
    partners = places.copy()
    for group in np.flatnonzero(np.bincount(groups.ravel()) > 1):
        members = places[groups.ravel() == group]
        partners[members] = members[linear_sum_assignment(products[np.ix_(members, members)], maximize=True)[1]]
    return partners
