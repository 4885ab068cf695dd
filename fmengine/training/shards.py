"""Between this rank's flat float32 shards and whole tensors by parameter name, for every ZeRO stage.

This is the only module that knows how DeepSpeed lays out its master weights. The optimiser's moments and the EMA
have the same layout, so one map serves all four.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fmengine.ranks import Ranks


@dataclass(frozen=True)
class Fragment:
    """A run of one parameter's elements that this rank owns."""

    name: str
    shard: int
    shard_start: int
    parameter_start: int
    length: int

    def in_shard(self, shard: Tensor) -> Tensor:
        return shard.detach().narrow(0, self.shard_start, self.length)

    def in_parameter(self, whole: Tensor) -> Tensor:
        return whole.view(-1).narrow(0, self.parameter_start, self.length)


class Shards:
    def __init__(self, engine: Any, shapes: dict[str, torch.Size], ranks: Ranks) -> None:
        self._engine = engine
        self._shapes = shapes
        self._ranks = ranks
        self._stage_3 = engine.zero_optimization_stage() == 3
        self.masters: list[Tensor]
        if self._stage_3:
            self.masters = engine.optimizer.fp32_partitioned_groups_flat
            self._fragments = list(self._slices_of_every_parameter())
        else:
            self.masters = [group["params"][0] for group in engine.basic_optimizer.param_groups]
            self._fragments = list(self._slice_of_all_parameters())

    def gather(self, shards: list[Tensor], everywhere: bool = False) -> dict[str, Tensor]:
        """Whole tensors on rank 0, or on every rank. They share no memory with `shards`. Every rank calls this."""
        flat = self._assemble(self._shapes, dict(enumerate(shards)), everywhere)
        if everywhere:
            return _by_name(flat, self._shapes)
        return _by_name(flat.cpu(), self._shapes) if self._ranks.is_first else {}

    def scatter(self, tensors: dict[str, Tensor], shards: list[Tensor]) -> None:
        for fragment in self._fragments:
            fragment.in_shard(shards[fragment.shard]).copy_(fragment.in_parameter(tensors[fragment.name]))

    def completed(self, master: Tensor, values: Tensor) -> Iterator[tuple[Fragment, Tensor]]:
        """For `values` laid out as `master`: each fragment, with its whole tensor. Every rank calls this.

        Only parameters that are cut between ranks travel: at stages 1 and 2, fewer than there are ranks.
        """
        shard = next(index for index, candidate in enumerate(self.masters) if candidate is master)
        cut = {name: self._shapes[name] for name, home in self._cut_parameters.items() if home == shard}
        fetched = _by_name(self._assemble(cut, {shard: values}, everywhere=True), cut) if cut else {}
        for fragment in self._fragments:
            if fragment.shard == shard:
                name = fragment.name
                whole = fetched[name] if name in cut else fragment.in_shard(values).view(self._shapes[name])
                yield fragment, whole.to(self._ranks.device)

    def refresh_network(self) -> None:
        """Bring the weights that the network computes with up to date with the masters."""
        zero = self._engine.optimizer
        if not self._stage_3:
            zero.update_lp_params()
            return
        zero.checkpoint_event_prologue()  # drops the gathered copies
        for compute, master in zip(zero.fp16_partitioned_groups_flat, self.masters, strict=True):
            compute.detach().copy_(master.detach())
        zero.checkpoint_event_epilogue()

    @cached_property
    def _cut_parameters(self) -> dict[str, int]:
        """Their shards' numbers, in the same order on every rank."""
        mine = [(part.name, part.shard) for part in self._fragments if part.length < self._shapes[part.name].numel()]
        return {name: shard for theirs in self._ranks.gather(mine) for name, shard in theirs}

    def _assemble(self, shapes: dict[str, torch.Size], shards: dict[int, Tensor], everywhere: bool) -> Tensor:
        flat = torch.zeros(sum(shape.numel() for shape in shapes.values()), device=self._ranks.device)
        tensors = _by_name(flat, shapes)
        for fragment in self._fragments:
            if fragment.name in shapes:
                fragment.in_parameter(tensors[fragment.name]).copy_(fragment.in_shard(shards[fragment.shard]))
        # Each element has one owner and is zero elsewhere, so a sum of the bit patterns is an exact gather.
        if everywhere:
            dist.all_reduce(flat.view(torch.int32))
        else:
            dist.reduce(flat.view(torch.int32), dst=0)
        return flat

    def _slice_of_all_parameters(self) -> Iterator[Fragment]:
        """Stages 1 and 2 join the parameters, then cut."""
        for name, parameter in self._engine.module.named_parameters():
            if mapping := getattr(parameter, "_hp_mapping", None):
                shard, part = mapping.hp_fragment_address, mapping.lp_fragment_address
                yield Fragment(name, mapping.param_group_index, shard.start, part.start, part.numel)

    def _slices_of_every_parameter(self) -> Iterator[Fragment]:
        """Stage 3 pads each parameter to a multiple of the ranks, cuts it, then joins."""
        for shard, parameters in enumerate(self._engine.optimizer.fp16_groups):
            shard_start = 0
            for parameter in parameters:
                size = parameter.partition_numel()
                start = size * self._ranks.rank
                if (length := min(size, parameter.ds_numel - start)) > 0:
                    yield Fragment(self._engine.param_names[parameter], shard, shard_start, start, length)
                shard_start += size


def _by_name(flat: Tensor, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    pieces = flat.split([shape.numel() for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
