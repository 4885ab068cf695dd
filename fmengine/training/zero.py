"""Everything that knows DeepSpeed: its settings, its step, and where it keeps each weight.

The optimiser's moments and the EMA are laid out as the master weights are, so one map of fragments serves all four.
"""

import io
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor, nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.ranks import Ranks, environment
from fmengine.training.sizing import Layout

Settings = dict[str, Any]
Groups = list[dict[str, Any]]

_BUCKET_ELEMENTS = 25_000_000  # 100 MB in float32: large enough to fill a link, small enough to overlap
# Whoever sets one of these gets DeepSpeed's own reduction, which reads them.
_REDUCTION_KEYS = {
    "communication_data_type",
    "gradient_allreduce_op",
    "gradient_predivide_factor",
    "prescale_gradients",
}
_PASSED_THROUGH = {"torch", "pydantic", *sys.stdlib_module_names}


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


class Zero:
    """A module under ZeRO. Every rank makes every call."""

    def __init__(
        self,
        config: Config,
        module: nn.Module,
        groups: Groups,
        optimizer_for: Callable[[Groups], torch.optim.Optimizer],
        layout: Layout,
        ranks: Ranks,
    ) -> None:
        self._theirs, self._layout, self._ranks = config.deepspeed, layout, ranks
        self._parameters = {name: one for name, one in module.named_parameters() if one.requires_grad}
        # Read now: DeepSpeed empties the groups, and stage 3 every parameter.
        self._shapes = {name: one.shape for name, one in self._parameters.items()}
        members = [list(group["params"]) for group in groups]
        local_rank = ranks.device.index if ranks.device.type == "cuda" else ranks.local_rank
        with ExitStack() as stack:
            stack.enter_context(environment({"DS_ACCELERATOR": ranks.device.type, "LOCAL_RANK": str(local_rank)}))
            settings = _settings(config, layout)
            self.engine = _start(settings, self._theirs, _WithLoss(module), groups, optimizer_for)
            stack.callback(self._stop)
            self.optimizer: torch.optim.Optimizer = self.engine.basic_optimizer
            self.masters: list[Tensor]
            if layout.stage == 3:
                self.masters = self.engine.optimizer.fp32_partitioned_groups_flat
                self._fragments = list(self._slices_of_every_parameter())
            else:
                self.masters = [group["params"][0] for group in self.optimizer.param_groups]
                self._fragments = list(self._slice_of_all_parameters(members))
            everyones = [fragment for theirs in ranks.gather(self._fragments) for fragment in theirs]
            self._cut = {one.name: one.shard for one in everyones if one.length < self._shapes[one.name].numel()}
            self._check_fragments(everyones)
            self._sums = None
            if hasattr(self.engine.optimizer, "get_grads_for_reduction") and not _REDUCTION_KEYS & self._theirs.keys():
                size = self.engine.zero_reduce_bucket_size()
                self._sums = _GradientSums(self.engine.optimizer, list(self._parameters.values()), members, size, ranks)
                stack.callback(self._sums.close)
            self.close = stack.pop_all().close

    def backward(self, loss_of: Callable[[nn.Module], Tensor], micro_step: int) -> Tensor:
        """Add the gradient of `loss_of(module)`, and give its value. `micro_step` counts from 0 in each step."""
        with _blaming(self._theirs), ExitStack() as stack:
            if self._sums:
                stack.enter_context(self.engine.no_sync())
                stack.enter_context(self._sums.adding(micro_step == 0, micro_step == self._layout.accumulation - 1))
            loss = self.engine(loss_of)
            value = loss.detach().float()
            # The factor is exactly 1, or NaN if the loss is not finite. DeepSpeed checks only gradients, on all ranks.
            self.engine.backward(loss * (value - value + 1))
        return value

    def step(self) -> Tensor | None:
        """Call after each `backward`. After a step's last it gives the gradient's norm, if finite and so applied."""
        with _blaming(self._theirs):
            self.engine.step()
        return self.engine.get_global_grad_norm().reshape(()) if self.engine.was_step_applied() else None

    def gather(self, shards: list[Tensor], everywhere: bool = False) -> dict[str, Tensor]:
        """Whole tensors on rank 0, or on every rank. They share no memory with `shards`."""
        flat = self._assemble(self._shapes, dict(enumerate(shards)), everywhere)
        if everywhere:
            return _by_name(flat, self._shapes)
        return _by_name(flat.cpu(), self._shapes) if self._ranks.is_first else {}

    def scatter(self, tensors: Mapping[str, Tensor], shards: list[Tensor]) -> None:
        for fragment in self._fragments:
            fragment.in_shard(shards[fragment.shard]).copy_(fragment.in_parameter(tensors[fragment.name].contiguous()))

    def completed(self, master: Tensor, values: Tensor) -> Iterator[tuple[Fragment, Tensor]]:
        """For `values` laid out as `master`: each fragment, with its whole tensor.

        Only parameters that are cut between ranks travel: at stages 1 and 2, fewer than there are ranks.
        """
        shard = next(index for index, candidate in enumerate(self.masters) if candidate is master)
        cut = {name: self._shapes[name] for name, home in self._cut.items() if home == shard}
        fetched = _by_name(self._assemble(cut, {shard: values}, everywhere=True), cut) if cut else {}
        for fragment in self._fragments:
            if fragment.shard == shard:
                name = fragment.name
                whole = fetched[name] if name in cut else fragment.in_shard(values).view(self._shapes[name])
                yield fragment, whole.to(self._ranks.device)

    def refresh_module(self) -> None:
        """Bring the weights that the module computes with up to date with the masters."""
        zero = self.engine.optimizer
        if self._layout.stage < 3:
            zero.update_lp_params()
            return
        zero.checkpoint_event_prologue()  # drops the gathered copies
        for compute, master in zip(zero.fp16_partitioned_groups_flat, self.masters, strict=True):
            compute.detach().copy_(master.detach())
        zero.checkpoint_event_epilogue()

    def _stop(self) -> None:
        with redirect_stdout(io.StringIO()):
            self.engine.destroy()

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

    def _slice_of_all_parameters(self, members: list[list[nn.Parameter]]) -> Iterator[Fragment]:
        """Stages 1 and 2 join a group's parameters, in an order of their own, and cut. Each is a view of the whole."""
        names = {parameter: name for name, parameter in self._parameters.items()}
        for shard, (master, parameters) in enumerate(zip(self.masters, members, strict=True)):
            first = self._ranks.rank * len(master)
            for parameter in parameters:
                offset = int(parameter.storage_offset())
                start, end = max(offset, first), min(offset + parameter.numel(), first + len(master))
                if start < end:
                    yield Fragment(names[parameter], shard, start - first, start - offset, end - start)

    def _slices_of_every_parameter(self) -> Iterator[Fragment]:
        """Stage 3 pads each parameter to a multiple of the ranks, cuts it, then joins."""
        names = {parameter: name for name, parameter in self._parameters.items()}
        for shard, parameters in enumerate(self.engine.optimizer.fp16_groups):
            shard_start = 0
            for parameter in parameters:
                size = parameter.partition_numel()
                start = size * self._ranks.rank
                if (length := min(size, self._shapes[names[parameter]].numel() - start)) > 0:
                    yield Fragment(names[parameter], shard, shard_start, start, length)
                shard_start += size

    def _check_fragments(self, everyones: list[Fragment]) -> None:
        """A wrong map would leave the losses right and scramble every checkpoint.

        Many weights start as zeros or ones, which agree under any map, so the masters hold noise for the test.
        """
        reached = dict.fromkeys(self._shapes, 0)
        for fragment in sorted(everyones, key=lambda one: one.parameter_start):
            follows = reached[fragment.name] == fragment.parameter_start
            reached[fragment.name] = fragment.parameter_start + fragment.length if follows else -1
        wrong = [name for name, shape in self._shapes.items() if reached[name] != shape.numel()]
        if not wrong:
            wrong = self._unlike_their_fragments()
            weights = [master.detach().clone() for master in self.masters]
            with torch.random.fork_rng([self._ranks.device] if self._ranks.device.type == "cuda" else []):
                for master in self.masters:
                    master.detach().uniform_(-1, 1 + self._ranks.rank)  # ranks may share a seed
            self.refresh_module()
            wrong += self._unlike_their_fragments()
            for master, before in zip(self.masters, weights, strict=True):
                master.detach().copy_(before)
            self.refresh_module()
        if wrong := [name for theirs in self._ranks.gather(wrong) for name in theirs]:
            cure = f"Remove {' or '.join(_keys(self._theirs))}, or install" if self._theirs else "Install"
            raise FmengineError(
                f"DeepSpeed does not keep {wrong[0]} where fmengine looks for it, so checkpoints would be wrong. "
                f"{cure} the DeepSpeed release that fmengine requires."
            )

    def _unlike_their_fragments(self) -> list[str]:
        import deepspeed

        mine, unlike = {fragment.name: fragment for fragment in self._fragments}, []
        for name, parameter in self._parameters.items():
            with deepspeed.zero.GatheredParameters([parameter], enabled=self._layout.stage == 3):
                if fragment := mine.get(name):
                    part = fragment.in_parameter(parameter.detach())
                    if not torch.equal(fragment.in_shard(self.masters[fragment.shard]).to(part), part):
                        unlike.append(name)
        return unlike


class _WithLoss(nn.Module):
    """The engine divides any gradient of its output by the number of micro-batches, one that a loss takes too."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, loss_of: Callable[[nn.Module], Tensor]) -> Tensor:
        return loss_of(self.network)


@dataclass
class _Bucket:
    """Neighbouring parameters, each with its float32 sum, and all those sums as one tensor."""

    sums: dict[Tensor, Tensor]
    flat: Tensor


class _GradientSums:
    """Stage 1 in bf16: fills DeepSpeed's float32 gradient, and averages it over the ranks, a bucket at a time.

    Left to itself DeepSpeed casts, adds and measures each parameter's gradient apart, 1,650 ops for in128, and
    starts to reduce only when the backward pass is over. Here a bucket travels while the next is computed.
    """

    def __init__(
        self, zero: Any, in_order: list[nn.Parameter], members: list[list[nn.Parameter]], size: int, ranks: Ranks
    ) -> None:
        self._world_size = ranks.world_size
        self._flats: list[Tensor] = zero.get_grads_for_reduction()[0]
        self._buckets = [one for pair in zip(self._flats, members, strict=True) for one in _buckets(*pair, size)]
        self._sums = [total for bucket in self._buckets for total in bucket.sums.values()]
        # All ranks must send in one order. A backward pass ends a bucket with the parameter that comes first.
        places: dict[Tensor, int] = {parameter: place for place, parameter in enumerate(in_order)}
        self._buckets.sort(key=lambda bucket: min(places[parameter] for parameter in bucket.sums))
        self._homes = {parameter: home for home, bucket in enumerate(self._buckets) for parameter in bucket.sums}
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._take) for parameter in self._homes]
        zero.get_grads_for_norm = self._for_norm
        zero.clear_hp_grads = lambda: None  # a step's first micro-batch overwrites them

    @contextmanager
    def adding(self, first: bool, last: bool) -> Iterator[None]:
        """Around the backward pass of one of a step's micro-batches."""
        self._first, self._last = first, last
        self._open = len(self._buckets)
        self._arrived: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)
        self._sent: list[dist.Work] = []
        yield
        while self._open:  # those with a parameter that the loss did not use
            self._finish_bucket()
        for work in self._sent:
            work.wait()
        for flat in self._flats if self._sent else ():
            flat.mul_(1 / self._world_size)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _take(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        home = self._homes[parameter]
        if home >= self._open or parameter in self._arrived[home]:  # its bucket may have left
            raise FmengineError(
                "The loss gives a weight its gradient in several backward passes. Call torch's checkpoint with "
                "use_reentrant=False, and take any inner derivative with torch.autograd.grad, not backward()."
            )
        self._arrived[home][parameter], parameter.grad = parameter.grad, None
        while self._open and len(self._arrived[self._open - 1]) == len(self._buckets[self._open - 1].sums):
            self._finish_bucket()

    @torch.no_grad()
    def _finish_bucket(self) -> None:
        self._open -= 1
        bucket, gradients = self._buckets[self._open], self._arrived.pop(self._open, {})
        sums = [bucket.sums[parameter] for parameter in gradients]
        if self._first and len(sums) < len(bucket.sums):
            bucket.flat.zero_()
        if self._first and sums:
            torch._foreach_copy_(sums, list(gradients.values()))
        else:  # on a GPU, no op adds a list of bf16 tensors to float32 ones in one launch
            for total, gradient in zip(sums, gradients.values(), strict=True):
                total.add_(gradient)
        if self._last and self._world_size > 1:
            self._sent.append(dist.all_reduce(bucket.flat, async_op=True))

    def _for_norm(self, for_clipping: bool = False) -> Any:
        """What DeepSpeed scales when it clips; or takes the norm of, which is the norm itself."""
        if for_clipping:
            return self._flats
        return [torch.stack(torch._foreach_norm(self._sums)).square().sum().sqrt()], {}


def free_host_bytes() -> int:
    """Within the job's cgroup limit, which under Slurm may be far below the node's memory."""
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    return CPU_Accelerator().available_memory()


def _buckets(flat: Tensor, parameters: list[nn.Parameter], size: int) -> Iterator[_Bucket]:
    """`flat` is laid out as the buffer that `parameters` are views of."""
    sums: dict[Tensor, Tensor] = {}
    start = 0
    for parameter in parameters:
        end = int(parameter.storage_offset()) + parameter.numel()
        sums[parameter] = flat[parameter.storage_offset() : end].view_as(parameter)
        if end - start >= size or parameter is parameters[-1]:
            yield _Bucket(sums, flat[start:end])
            sums, start = {}, end


def _by_name(flat: Tensor, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    pieces = flat.split([shape.numel() for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def _settings(config: Config, layout: Layout) -> Settings:
    """Every risky default, set on purpose."""
    in_bf16 = layout.dtype == torch.bfloat16
    return {
        "log_level": "error",
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.accumulation,
        "gradient_clipping": config.train.max_gradient_norm or 0.0,  # DeepSpeed's default is 1
        "bf16": {
            "enabled": in_bf16 and not layout.autocast,
            "check_grad_overflow": True,
            "immediate_grad_update": False,
        },
        # bf16 mode casts every parameter and no input, which only our networks are written for.
        "torch_autocast": {
            "enabled": in_bf16 and layout.autocast,
            "dtype": "bfloat16",
            "lower_precision_safe_modules": [],
        },
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},  # it waits for the device at every micro-batch
        "zero_allow_untested_optimizer": True,  # our Muon
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": layout.stage,
            "reduce_bucket_size": _BUCKET_ELEMENTS,
            # Stage 1 reduces once a step; staging its gradients would only copy them.
            "overlap_comm": layout.stage > 1,
            "contiguous_gradients": layout.stage > 1,
        },
    }


def _start(
    ours: Settings,
    theirs: Settings,
    module: nn.Module,
    groups: Groups,
    optimizer_for: Callable[[Groups], torch.optim.Optimizer],
) -> Any:
    import deepspeed

    # Its first start on a CPU would spend 40 s compiling a shared-memory collective that only inference uses.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    # Stage 3 calls collectives by names that torch has deprecated, and would be told so at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    settings = _Watched(_merged(ours, theirs))
    with redirect_stdout(io.StringIO()):  # it prints memory reports whatever its log level
        _check_settings(ours, theirs)
        with _blaming(theirs):
            engine, *_ = deepspeed.initialize(
                model=module, model_parameters=groups, optimizer=optimizer_for, config=settings
            )
        if unread := theirs.keys() - settings.read:
            engine.destroy()
            raise FmengineError(f"Bad config: DeepSpeed does not read deepspeed.{min(unread)}. Correct or remove it.")
    return engine


class _Watched(Settings):
    """Notes which keys are looked up, since DeepSpeed passes over a top-level key that it does not know."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def _check_settings(ours: Settings, theirs: Settings) -> None:
    """DeepSpeed's own errors seldom name a key, so the culprits are found by leaving each out in turn."""
    from deepspeed import DeepSpeedConfig

    def refusal(leaves: dict[tuple[str, ...], Any]) -> str | None:
        nested = (reduce(lambda inner, key: {key: inner}, reversed(path), value) for path, value in leaves.items())
        try:
            DeepSpeedConfig(reduce(_merged, nested, ours))
        except Exception as error:  # it raises every kind, assertions too
            return _reason(error)
        return None

    leaves = _leaves(theirs)
    for path, value in leaves.items():
        if value == "auto" and path != ("data_types", "keep_in_fp32_modules"):
            raise FmengineError(
                f'Bad config: {_key(path)} is "auto", which only Hugging Face\'s Trainer fills in. '
                "Give a value, or remove the key."
            )
    if refusal(leaves) is None:
        return
    for path in list(leaves):
        if refusal(rest := {other: value for other, value in leaves.items() if other != path}) is not None:
            leaves = rest
    keys = " with ".join(map(_key, leaves)) or "fmengine's own settings"
    raise FmengineError(f"Bad config: DeepSpeed refuses {keys}. Change or remove that. Its reason: {refusal(leaves)}")


@contextmanager
def _blaming(theirs: Settings) -> Iterator[None]:
    """Many a bad value gets past DeepSpeed's parser, and fails where it is first used."""
    try:
        yield
    except (dist.DistError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # An error from the network or the loss passes through DeepSpeed too, but begins above it.
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        origin = next(name for name in reversed(modules) if name.split(".")[0] not in _PASSED_THROUGH)
        if not theirs or not origin.startswith("deepspeed") or "gloo" in str(error).lower():
            raise
        raise FmengineError(
            f"DeepSpeed failed with the settings {', '.join(_keys(theirs))}. Change or remove them. "
            f"Its reason: {_reason(error)}"
        ) from error


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return error.errors()[0]["msg"]
    return str(error).strip() or type(error).__name__


def _merged(ours: Settings, theirs: Settings) -> Settings:
    result = ours | theirs
    for key in ours.keys() & theirs.keys():
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            result[key] = _merged(ours[key], theirs[key])
    return result


def _leaves(settings: Settings, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    leaves: dict[tuple[str, ...], Any] = {}
    for key, value in settings.items():
        leaves |= _leaves(value, (*path, key)) if value and isinstance(value, dict) else {(*path, key): value}
    return leaves


def _key(path: tuple[str, ...]) -> str:
    return ".".join(["deepspeed", *path])


def _keys(settings: Settings) -> list[str]:
    return [_key(path) for path in _leaves(settings)]
