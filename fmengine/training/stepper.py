"""One optimiser step on one global batch, and the state that it changes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from fmengine.config import Config
from fmengine.data import Batch
from fmengine.flow import build_objective, training_pair
from fmengine.ranks import Ranks
from fmengine.store import Bundle
from fmengine.training.ema import Ema
from fmengine.training.engine import start_engine, stop_engine
from fmengine.training.muon import Muon
from fmengine.training.own_network import OwnNetworkState
from fmengine.training.schedule import ema_decay, learning_rate
from fmengine.training.shards import Shards
from fmengine.training.sizing import Layout

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class StepResult:
    """Its tensors are still on the device: reading one would wait for it."""

    applied: bool
    """False, on all ranks, if a non-finite loss or gradient made the step change nothing."""
    loss: Tensor
    """The mean over this rank's images."""
    gradient_norm: Tensor
    unreadable_images: int


class Stepper:
    """Trains any module called as `network(x, t)` or `network(x, t, cond)`. Every rank makes every call."""

    def __init__(self, config: Config, network: nn.Module, layout: Layout, ranks: Ranks) -> None:
        self.config = config
        self.layout = layout
        self.updates = 0
        self._objective = build_objective(config.flow)
        # Read now: stage 3 leaves every parameter empty.
        shapes = {name: parameter.shape for name, parameter in network.named_parameters() if parameter.requires_grad}
        self._own = OwnNetworkState(network, ranks) if config.model.kind == "own" else None
        self.engine = start_engine(config, network, layout)
        self._optimizer = self.engine.basic_optimizer
        self._shards = Shards(self.engine, shapes, ranks)
        if isinstance(self._optimizer, Muon):
            self._optimizer.attach(self._shards, layout.dtype if ranks.device.type == "cuda" else torch.float32)
        self._ema = Ema(self._shards.masters)
        # Adam would make its state at its first step, too late for a resume to fill it.
        for master in self._shards.masters:
            self._optimizer.state[master] = {moment: torch.zeros_like(master) for moment in _MOMENTS}
        self._set_updates(0)

    def __call__(self, batches: Iterator[Batch], step: int) -> StepResult:
        """Take the step counted from 0 as `step`, on the next `layout.accumulation` micro-batches."""
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(self.config.train, step, group["peak"])
        if self._own:
            self._own.begin_step(self.config.seed, step)
        losses, unreadable = [], 0
        for batch in islice(batches, self.layout.accumulation):
            losses.append(self._backward(batch))
            unreadable += len(batch.skipped)
            self._ema.settled()
            self.engine.step()
        loss = torch.stack(losses).mean()
        if not self.engine.was_step_applied():
            if self._own:
                self._own.undo_step()
            return StepResult(False, loss, torch.full_like(loss, torch.inf), unreadable)
        self.updates += 1
        self._ema.update(ema_decay(self.config.train, self.updates))
        return StepResult(True, loss, self.engine.get_global_grad_norm().reshape(()), unreadable)

    def parts(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """A checkpoint's tensors, copied to rank 0's host memory one part at a time."""
        for name, shards in self._state().items():
            yield name, self._shards.gather(shards) | ({} if name in _MOMENTS else self._untrained())

    def ema_weights(self) -> dict[str, Tensor]:
        return self._shards.gather(self._ema.settled(), everywhere=True) | self._untrained()

    def is_finite(self) -> bool:
        """This rank's state. A finite gradient can still overflow a weight, given an absurd learning rate."""
        shards = (shard.detach() for shards in self._state().values() for shard in shards)
        return all(torch.stack(shard.aminmax()).isfinite().all() for shard in shards)

    def restore(self, checkpoint: Bundle, updates: int) -> None:
        for name, shards in self._state().items():
            self._shards.scatter(checkpoint.read(name), shards)
        self._shards.refresh_network()
        self._set_updates(updates)

    def start_from(self, weights: dict[str, Tensor]) -> None:
        """Into the masters, since weights loaded into a bf16 network would be rounded for good."""
        self._shards.scatter(weights, self._shards.masters)
        self._shards.scatter(weights, self._ema.settled())
        self._shards.refresh_network()

    def close(self) -> None:
        self._ema.settled()
        stop_engine(self.engine)

    def _backward(self, batch: Batch) -> Tensor:
        x1, cond = training_pair(self.config, batch)
        loss = self._objective.loss(
            self.engine,
            x1,
            cond,
            seed=self.config.seed,
            step=batch.step,
            indices=batch.indices,
            batch_size=self.config.train.batch_size,
        ).mean()
        value = loss.detach()
        # The factor is exactly 1, or NaN if the loss is not finite. DeepSpeed checks only gradients, on all ranks.
        self.engine.backward(loss * (value - value + 1))
        return value

    def _untrained(self) -> dict[str, Tensor]:
        return self._own.untrained() if self._own else {}

    def _state(self) -> dict[str, list[Tensor]]:
        masters = self._shards.masters
        moments = {moment: [self._optimizer.state[master][moment] for master in masters] for moment in _MOMENTS}
        return {"weights": masters, "ema": self._ema.settled(), **moments}

    def _set_updates(self, updates: int) -> None:
        """Adam's bias correction counts updates: torch's in each tensor's state, apex's in each group."""
        self.updates = updates
        for master in self._shards.masters:
            self._optimizer.state[master]["step"] = torch.tensor(float(updates), device=master.device)
        for group in self._optimizer.param_groups:
            group["step"] = updates
