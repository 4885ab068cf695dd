"""Streams samples through the adaptive stepper, so that one that has finished stops costing."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from fmengine.ode import samples
from fmengine.ode.adaptive import AdaptiveStepper
from fmengine.ode.graphs import Graphs, Work
from fmengine.ode.samples import Progress, Rows
from fmengine.ode.span import Span

# Results leave in order, so they pile up behind a slow sample. Past this many batches' worth, it gets the machine.
_BACKLOG_IN_BATCHES = 16


@dataclass
class _Pending:
    """A piece whose results are still being gathered. Its samples' places in the stream run from `first`."""

    first: int
    unfinished: int
    results: Rows
    clock: np.ndarray


class Slots:
    """Keeps the unfinished samples in the first rows of one set of buffers, and steps up to `capacity` of them.

    Newcomers are started a whole piece at a time, at full efficiency, and wait in the rows beyond. A row that
    finishes is refilled from the back; once nobody waits, the batch shrinks.
    """

    def __init__(self, stepper: AdaptiveStepper, span: Span, capacity: int, graphs: Graphs) -> None:
        self._stepper = stepper
        self._span = span
        self._capacity = capacity
        self._graphs = graphs
        self._rows = samples.empty_like(stepper.like, 2 * capacity)
        self._entrance = samples.empty_like(stepper.like, capacity)
        self._bound: tuple[int, Work] | None = None

    def run(self, pieces: Iterable[Rows], progress: Progress | None) -> Iterator[Rows]:
        pieces = iter(pieces)
        pending: deque[_Pending] = deque()
        places = np.zeros(0, dtype=np.int64)  # for each occupied row, its sample's place in the stream
        admitted = 0
        while True:
            while len(places) < self._capacity and not self._backed_up(pending, admitted):
                if (piece := next(pieces, None)) is None:
                    break
                size = samples.count(piece)
                pending.append(_Pending(admitted, size, self._admit(piece, len(places)), np.empty((size, 4))))
                places = np.append(places, np.arange(admitted, admitted + size))
                admitted += size
            if not pending:
                return
            clock = self._step(min(len(places), self._capacity))
            if progress:
                progress(admitted - len(places) + float(((clock[:, 0] - self._span.start) / self._span.length).sum()))
            if len(finished := np.flatnonzero(self._stepper.stopped(clock))):
                self._collect(finished, places[finished], clock[finished], pending)
                places = self._close_gaps(finished, places)
            while pending and not pending[0].unfinished:
                done = pending.popleft()
                yield done.results | self._stepper.outcome(done.clock)

    def _backed_up(self, pending: deque[_Pending], admitted: int) -> bool:
        return bool(pending) and admitted - pending[0].first >= _BACKLOG_IN_BATCHES * self._capacity

    def _admit(self, piece: Rows, occupied: int) -> Rows:
        """Start the piece, seat it behind the occupied rows, and return room for its results."""
        size = samples.count(piece)
        entrance = samples.window(self._entrance, 0, size)
        samples.assign(entrance, piece)
        self._graphs.run(("start", size), functools.partial(self._stepper.start, entrance))
        samples.assign(samples.window(self._rows, occupied, occupied + size), entrance)
        return {name: torch.empty_like(entrance[name]) for name in self._stepper.kept}

    def _step(self, active: int) -> np.ndarray:
        """Step the first rows and return their clocks: the step's one read by the host."""
        size = active if self._graphs.eager_reason else self._graph_size(active)
        if size > active:
            for tensor in self._rows.values():
                tensor[active:size] = tensor[0]  # padding must be something that the field accepts
        if self._bound is None or self._bound[0] != size:
            self._bound = size, self._stepper.bind(samples.window(self._rows, 0, size))
        self._graphs.run(("step", size), self._bound[1])
        return self._rows["clock"][:active].cpu().numpy()

    def _graph_size(self, active: int) -> int:
        """The capacity, halved as often as will still hold the samples, so that a few graphs serve every count."""
        size = self._capacity
        while size > 1 and (half := (size + 1) // 2) >= active:
            size = half
        return size

    def _collect(self, finished: np.ndarray, places: np.ndarray, clock: np.ndarray, pending: deque[_Pending]) -> None:
        for piece in pending:
            offsets = places - piece.first
            if len(inside := np.flatnonzero((offsets >= 0) & (offsets < len(piece.clock)))):
                _move(self._rows, finished[inside], piece.results, offsets[inside])
                piece.clock[offsets[inside]] = clock[inside]
                piece.unfinished -= len(inside)

    def _close_gaps(self, finished: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Move the last unfinished samples into the rows of the finished ones, and return the new places."""
        remaining = len(places) - len(finished)
        if len(gaps := finished[finished < remaining]):
            movers = np.delete(np.arange(len(places)), finished)[-len(gaps) :]
            _move(self._rows, movers, self._rows, gaps)
            places[gaps] = places[movers]
        return places[:remaining]


def _move(source: Rows, source_rows: np.ndarray, target: Rows, target_rows: np.ndarray) -> None:
    origin, destination = torch.from_numpy(np.array([source_rows, target_rows])).to(target["x"].device).unbind()
    for name, tensor in target.items():
        tensor.index_copy_(0, destination, source[name].index_select(0, origin))
