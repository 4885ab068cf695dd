"""Runs a solver's work eagerly until it is known to be safe to capture, and from then on as CUDA graphs."""

import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fmengine.errors import FmengineError
from fmengine.ode.field import is_capturable, modules_of

Work = Callable[[], None]  # reads and writes static buffers, and leaves nothing else behind

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class Recorder(Protocol):
    def warm_up(self, work: Work) -> None:
        """Run the work, so that what it sets up on first use is not set up during capture."""

    def capture(self, work: Work) -> Work:
        """Record the work without running it, and return its replay."""

    def crowded(self) -> bool:
        """Whether an eager run might not fit in memory beside the graphs."""


class CudaRecorder:
    """All graphs share one memory pool. Any order of replay is safe, since none keeps a result in it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _capture_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> None:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                work()
        finally:
            current.wait_stream(self._stream)

    def capture(self, work: Work) -> Work:
        # Destroying any graph frees its stream's cuBLAS workspace, though other graphs still use it (PyTorch #193402).
        # Freed now, it is allocated again during the capture, in our pool, which lasts as long as our graphs.
        self._record_and_discard()
        try:
            return self._record(work, self._pool).replay
        except Exception:
            self._record_and_discard()  # the random generator leaves capture mode only when a capture succeeds
            raise

    def crowded(self) -> bool:
        free, _ = torch.cuda.mem_get_info(self._device)
        return free < torch.cuda.memory_reserved(self._device)

    def _record_and_discard(self) -> None:
        self._record(lambda: torch.zeros(1, device=self._device), None).reset()

    def _record(self, work: Callable[[], object], pool: "torch.cuda._POOL_HANDLE | None") -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph restores the current stream only on success, and waits only for the current device.
        # "thread_local" lets a data loader's threads go on using the GPU meanwhile.
        with (
            _collector_paused(),
            torch.cuda.device(self._device),
            torch.cuda.stream(torch.cuda.current_stream(self._device)),
            torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            work()
        return graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold a graph or a DALI pipeline, whose destructor makes CUDA calls that would void a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process: cuBLAS keeps a workspace for every stream that it has seen.

    torch deals out 32 streams of each priority in turn. At the usual one, a data loader's thread could be dealt ours.
    """
    return torch.cuda.Stream(device, priority=-1)


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class Graphs:
    """The captured graphs of one field on one set of buffers.

    Warm-ups and the audit are real steps of the solve, so no evaluation is thrown away.
    """

    def __init__(self, field: object, device: torch.device, wanted: bool | None, obstacle: str | None = None) -> None:
        self._field = field
        self._device = device
        self._wanted = wanted
        self._obstacle = "graphs=False" if wanted is False else obstacle
        if wanted is None and not is_capturable(field):
            self._obstacle = obstacle or "fmengine did not build this field's network. Pass graphs=True to capture it"
        self._state: object = None
        self.captures = 0
        self.replays = 0
        self._reset()

    def _drop_graphs(self) -> None:
        self._graphs: dict[Hashable, Work] = {}
        # A new pool: torch cannot reuse one whose graphs are all gone.
        self._recorder = None if self._obstacle else recorder_for(self._device)

    def _reset(self) -> None:
        self._drop_graphs()
        self._warm: set[Hashable] = set()
        self._audited = False
        # The first run may compile or fill a cache, which an audit would hold against the field. Another's field is
        # watched in its first run, and so compiles in its second.
        self._runs_before_audit = 1 if is_capturable(self._field) else 2
        self.eager_reason: str | None = None
        if self._recorder is None:
            self._give_up(self._obstacle or f"the samples are on {self._device}")

    @property
    def settled(self) -> bool:
        """Whether all work that has run will be replayed from now on, or else never."""
        return self._recorder is None or self._graphs.keys() >= self._warm

    def forget_if_stale(self) -> None:
        """A graph holds addresses and Python values as they were at capture. Call this when they may have changed."""
        if self._recorder is not None and self._audited and self._snapshot() != self._state:
            self._reset()

    def _snapshot(self) -> object:
        autocast = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        precision = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        return _fingerprint(self._field), autocast, precision

    def run(self, key: Hashable, work: Work) -> None:
        """`key` must tell apart all work that differs in its buffers or shapes."""
        if self._recorder is None:
            work()
        elif key in self._graphs:
            self._graphs[key]()
            self.replays += 1
        elif self._audited and key in self._warm:
            self._capture(self._recorder, key, work)
            self.run(key, work)
        else:
            self._warm_up(self._recorder, key, work)

    def _warm_up(self, recorder: Recorder, key: Hashable, work: Work) -> None:
        if self._graphs and recorder.crowded():
            self._drop_graphs()  # eager work cannot borrow their pool. Those still needed will be captured again
        audit = not self._runs_before_audit and not self._audited
        recorder.warm_up(functools.partial(self._audit, work) if audit else work)
        self._runs_before_audit = max(self._runs_before_audit - 1, 0)
        self._warm.add(key)

    def _audit(self, work: Work) -> None:
        self._state = self._snapshot()
        with _Audit(self._device) as audit:
            work()
        self._audited = True
        if audit.obstacle:
            self._give_up(audit.obstacle)
        elif self._snapshot() != self._state:
            self._give_up("calling the field changes its variables, which a replay would not do")

    def _capture(self, recorder: Recorder, key: Hashable, work: Work) -> None:
        try:
            self._graphs[key] = recorder.capture(work)
            self.captures += 1
        except Exception as error:  # a fault of the field's own will come again when the work runs eagerly
            self._give_up(f"capture failed: {error}")

    def _give_up(self, reason: str) -> None:
        if self._wanted:
            self._audited = False
            raise FmengineError(f"graphs=True, but no CUDA graph can be used: {reason}. Leave it out to run eagerly.")
        self._recorder, self._graphs, self.eager_reason = None, {}, reason


def _fingerprint(field: object) -> list[object]:
    """Changes when a weight is written, moved, replaced or thawed, or an attribute of the field or a layer is set."""
    return [_mark(getattr(holder, "__dict__", None)) for holder in (field, *modules_of(field))]


def _mark(item: object, depth: int = 4) -> object:
    if isinstance(item, Tensor):
        has_memory = item.layout == torch.strided and type(item).__torch_dispatch__ is Tensor.__torch_dispatch__
        # A weight that leaves the GPU and returns may get its old address, but what was derived from it is freed.
        memory = (item.data_ptr(), weakref.ref(item.untyped_storage())) if has_memory else None
        return id(item), memory, item.requires_grad, 0 if item.is_inference() else item._version
    if isinstance(item, (dict, list, tuple)) and depth:
        return [_mark(each, depth - 1) for each in (item.values() if isinstance(item, dict) else item)]
    return item if isinstance(item, (str, int, float)) else id(item)


class _Audit(TorchDispatchMode):
    """Runs every op as usual, and keeps in `obstacle` the first reason why one could not be replayed.

    Asking first matters: some mistakes capture without complaint and replay wrongly, and a capture that does fail
    leaves CUDA's random generator and allocator in a doubtful state.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.obstacle: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or a compiled field would run uncompiled here, and the audit would pass judgement on other code."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.obstacle is None and (fault := self._fault(func, args, kwargs or {}, result)):
            self.obstacle = f"{func} {fault}"
        return result

    def _fault(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> str | None:
        if not isinstance(op, torch._ops.OpOverload):
            return "is control flow"
        name = op.overloadpacket.__name__
        if torch.Tag.data_dependent_output in op.tags or name == "_linalg_check_errors":
            return "reads a value on the host"
        if _selects_by_mask(args[1]) if name in _INDEXING else torch.Tag.dynamic_output_shape in op.tags:
            return "has a shape that depends on the data"
        if torch.Tag.nondeterministic_seeded in op.tags and _dropout(op, args, kwargs) != 0:
            return "draws random numbers"
        if self._moves_data(name, [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]):
            return "copies data to or from the host"
        return None

    def _moves_data(self, name: str, tensors: list[Tensor]) -> bool:
        elsewhere = [tensor for tensor in tensors if tensor.device != self._device]
        if len(elsewhere) == len(tensors) or any(tensor.is_meta for tensor in elsewhere):
            return False
        # `lift_fresh` is all that shows of torch.tensor(..., device=...).
        if name == "lift_fresh":
            return True
        # A scalar on the host reaches any other op by value.
        return any(name in ("copy_", "_to_copy") or (tensor.ndim > 0 and tensor.numel() > 0) for tensor in elsewhere)


def _selects_by_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _dropout(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> float | None:
    """Attention is tagged as random even when it drops nothing. None for an op with no such argument."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.name == "dropout_p":
            return args[position] if position < len(args) else kwargs.get("dropout_p", 0.0)
    return None
