"""A GPU for a machine without one: CPU tensors, with real values, that say they are on cuda:0 and act like it.

Mixing them with host tensors raises, as does handing NumPy one of them or NCCL a host tensor. Only torch, Triton and
DeepSpeed are patched, and for good, so `install` needs a process of its own. It shows nothing of streams or memory.
"""

import contextlib
import functools
import os
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import TensorBase
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ode.ode_recorder import Tape

GPU = torch.device("cuda", 0)
ON_GPU, ON_HOST = "cuda:0", "cpu"
ANYWHERE = None  # made inside C++, such as a gradient's zeros, on the device of some tensor that we cannot see

counts = Counter()
_is_meta = TensorBase.is_meta.__get__


def place_of(tensor):
    """It is kept on the storage, which views share."""
    return ANYWHERE if _is_meta(tensor) else getattr(tensor.untyped_storage(), "place", ON_HOST)


def _put(tensor, place):
    if not _is_meta(tensor):
        tensor.untyped_storage().place = place
    return tensor


def _names_gpu(device):
    return type(device) is int or (isinstance(device, str | torch.device) and torch.device(device).type == "cuda")


def _default_device():
    """That of the innermost `with torch.device(...)`."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class Devices(TorchDispatchMode):
    """Refuses the ops that CUDA would, and puts each result beside its inputs."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing here is compiled, and the guard against it costs more than a small op

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        inputs = [*_tensors(args), *_tensors(kwargs.values())]
        places = [place_of(tensor) for tensor in inputs]
        if ON_HOST in places and (ON_GPU in places or func.namespace == "c10d"):
            _refuse_a_mix(func, inputs, places)
        result = func(*args, **kwargs)
        place = ON_GPU if ON_GPU in places else ON_HOST if ON_HOST in places else ANYWHERE
        for output in _tensors([result]):
            is_new = not any(torch._C._is_alias_of(output, tensor) for tensor in inputs)
            if is_new or place_of(output) is ANYWHERE:
                _put(output, place)
        return result


def _refuse_a_mix(op, inputs, places):
    name = op.overloadpacket.__name__
    if op.namespace == "c10d":
        raise RuntimeError(f"No backend type associated with device type cpu, in {op}")
    if name in ("copy_", "set_", "_foreach_copy_"):
        return
    if name in ("index", "index_put", "index_put_", "_index_put_impl_") and places[0] == ON_GPU:
        # Indices may be on the host, though the values that are written may not.
        inputs, places = (inputs[-1:], places[-1:]) if "put" in name else ([], [])
    elif name.endswith("_") and places[0] == ON_HOST:
        inputs = [inputs[0].reshape(-1)]  # the only host tensor that an op accepts is a scalar that it reads
    is_list_op = name in ("cat", "stack") or name.startswith("_fused")
    if any(place == ON_HOST and (tensor.ndim or is_list_op) for tensor, place in zip(inputs, places, strict=False)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {places[:8]}")


def _placing(make, follows_first=False):
    """A constructor that takes a GPU as its `device`. Without one, some follow the tensor that they are given."""

    @functools.wraps(make)
    def placed(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        device, source = kwargs.get("device"), args[0] if args and isinstance(args[0], Tensor) else None
        if device is None and follows_first and source is not None:
            place = place_of(source)
        else:
            device = _default_device() if device is None else device
            place = ON_GPU if _names_gpu(device) else ON_HOST
        if _names_gpu(device):
            kwargs["device"] = "cpu"
        if (generator := kwargs.get("generator")) and getattr(generator, "place", ON_HOST) != place:
            raise RuntimeError(f"Expected a generator on {place}")
        made = make(*args, **kwargs)
        shares_memory = make.__name__ in ("as_tensor", "asarray") and place_of(made) != place
        return _put(made.clone() if shares_memory else made, place)

    return placed


def _to(self, *args, **kwargs):
    target = args[0] if args else kwargs.get("device")
    if isinstance(target, Tensor):
        place = place_of(target)
    elif isinstance(target, str | int | torch.device):
        place = ON_GPU if _names_gpu(target) else ON_HOST
    else:
        return TensorBase.to(self, *args, **kwargs)
    if _names_gpu(target):
        args, kwargs = (("cpu", *args[1:]), kwargs) if args else (args, kwargs | {"device": "cpu"})
    moved = TensorBase.to(self, *args, **kwargs)
    if place == place_of(self):
        return moved
    return _put(_Move.apply(self, place) if moved is self else moved, place)


class _Move(torch.autograd.Function):
    """A copy whose gradient goes back to where its source was."""

    @staticmethod
    def forward(context, tensor, place):
        context.place = place_of(tensor)
        return _put(tensor.clone(), place)

    @staticmethod
    def backward(context, gradient):
        return _put(gradient.clone(), context.place), None


def _host_only(method):
    def checked(self, *args, **kwargs):
        if place_of(self) == ON_GPU and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return method(self, *args, **kwargs)

    return checked


def _pin(self):
    if place_of(self) == ON_GPU:
        raise RuntimeError("only dense CPU tensors can be pinned")
    return self.clone()


def _patch_tensors():
    _device_constructors()  # it caches torch's own functions, which `with torch.device(...)` must go on knowing
    random = ["rand", "randn", "randint"]
    filled = ["empty", "zeros", "ones", "full"]
    for name in [*filled, *random, "randperm", "arange", "linspace", "eye", "tensor", "empty_strided"]:
        setattr(torch, name, _placing(getattr(torch, name)))
    for name in ["as_tensor", "asarray", *(f"{name}_like" for name in filled + random)]:
        setattr(torch, name, _placing(getattr(torch, name), follows_first=True))
    for name in [f"new_{name}" for name in (*filled, "tensor")]:
        setattr(Tensor, name, _placing(getattr(TensorBase, name), follows_first=True))
    Tensor.to, Tensor.numpy, Tensor.pin_memory = _to, _host_only(TensorBase.numpy), _pin
    Tensor.cpu = lambda self, **options: self.to("cpu", **options)
    Tensor.cuda = lambda self, *_, **__: self.to(GPU)
    Tensor.record_stream = lambda self, stream: None
    Tensor.device = property(lambda self: GPU if place_of(self) == ON_GPU else TensorBase.device.__get__(self))
    Tensor.is_cuda = property(lambda self: place_of(self) == ON_GPU)
    Tensor.is_cpu = property(lambda self: place_of(self) != ON_GPU and not _is_meta(self))
    Tensor.get_device = lambda self: 0 if self.is_cuda else -1

    copy, autocast = Tensor.__deepcopy__, torch.autocast.__init__
    Tensor.__deepcopy__ = lambda self, memo: _put(copy(self, memo), place_of(self))
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: autocast(self, "cpu", *args, **kwargs)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        generator.place = ON_GPU if _names_gpu(device) else ON_HOST
        return generator


class _Queue:
    """A stream or an event. All work is done by the time it is asked for."""

    device = GPU

    def __init__(self, *_, **__):
        pass

    def record_event(self):
        return self

    def query(self):
        return True

    def wait(self, *_):
        pass

    wait_stream = wait_event = record = synchronize = wait


class _Graph:
    being_captured = None

    def replay(self):
        counts["graph replays"] += 1
        with _disable_current_modes():  # its ops were checked when they were captured
            self.tape.replay()

    def reset(self):
        del self.tape


@contextlib.contextmanager
def _capturing(graph, **_):
    _Graph.being_captured = graph.tape = Tape()
    try:
        with graph.tape:
            yield
    finally:
        _Graph.being_captured = None
        graph.tape.undo()


def _patch_triton():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        if ON_HOST in map(place_of, _tensors([*args, *kwargs.values()])):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        counts["Triton launches"] += 1
        if _Graph.being_captured:
            _Graph.being_captured.calls.append((interpret, (executor, *args), kwargs, None))
            return
        with _disable_current_modes():
            interpret(executor, *args, **kwargs)

    GridExecutor.__call__ = launch


def _patch_cuda():
    name, memory = "Pretend H100", 80 * 2**30
    properties = SimpleNamespace(
        name=name, major=9, minor=0, total_memory=memory, multi_processor_count=132, shared_memory_per_block_optin=2**17
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": name,
        "get_device_capability": (9, 0),
        "get_device_properties": properties,
        "mem_get_info": (memory, memory),
        "memory_stats": {},
        **dict.fromkeys(["current_stream", "default_stream"], _Queue()),
        **dict.fromkeys(["stream", "device"], contextlib.nullcontext()),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
        **dict.fromkeys(["graph_pool_handle", "manual_seed_all"]),
    }
    for function, answer in answers.items():
        setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
    torch.cuda.is_current_stream_capturing = lambda: _Graph.being_captured is not None
    # Random ops really draw from the CPU's generator.
    torch.cuda.default_generators = (torch.default_generator,)
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    torch.cuda.Stream = torch.cuda.Event = _Queue
    torch.cuda.CUDAGraph, torch.cuda.graph, torch.Generator = _Graph, _capturing, _Generator
    torch.accelerator.current_accelerator = lambda *_, **__: None  # or optimisers ask the real driver about captures


def _patch_collectives():
    connect, gather = dist.init_process_group, dist.all_gather_object

    def gather_objects(*args, **kwargs):
        with _disable_current_modes():  # torch stages objects on whichever device the back end needs
            return gather(*args, **kwargs)

    dist.init_process_group = lambda backend, device_id=None, **options: connect("gloo", **options)
    dist.all_gather_object = gather_objects


def _patch_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cuda"
    import deepspeed

    sys.modules["deepspeed.comm.torch"]._needs_cpu_staging = lambda *_, **__: False  # NCCL takes a GPU's tensors
    accelerator = type(deepspeed.get_accelerator())
    accelerator.available_memory = lambda *_: torch.cuda.mem_get_info()[0]
    accelerator.pin_memory = lambda self, tensor, *_, **__: tensor
    for name, dtype in {"ByteTensor": torch.uint8, "FloatTensor": torch.float32}.items():
        setattr(accelerator, name, functools.partial(torch.tensor, dtype=dtype, device=GPU))


def install():
    _patch_triton()
    import torch._dynamo  # noqa: F401  (it lists torch's functions on import, so before they are replaced)

    sys.modules["nvidia.dali"] = None  # it would ask for the real thing
    _patch_tensors()
    _patch_cuda()
    _patch_collectives()
    _patch_deepspeed()
    start = threading.Thread._bootstrap_inner

    def start_checked(thread):
        with Devices():
            start(thread)

    threading.Thread._bootstrap_inner = start_checked
    Devices().__enter__()
