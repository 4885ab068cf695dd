"""The kernels that torch.compile would run for the tuned baseline on an H100, read off Inductor's own schedule.

The whole network is traced on the meta device, since autograd cannot run for an absent GPU. Its graphs are then handed
to Inductor with CUDA's name on them, and stopped once fused, before any code is generated. This leans on internals.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import MultiOutput
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from baselines import Setting

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block_optin=227 * 1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    gcnArchName="",
)
_MATMULS = ("convolution", "mm", "attention")  # in the names of the library calls that Inductor leaves alone


class Kernel(NamedTuple):
    is_matmul: bool
    bytes_moved: int


def scheduled_kernels(setting: Setting, batch: int) -> tuple[list[Kernel], int]:
    """Every launch, and the bytes of activations that are saved for the backward pass."""
    with torch.device("meta"):
        network = setting.unet(tuned=True)
    x = torch.empty(batch, *setting.config.sample_shape, device="meta", memory_format=torch.channels_last)
    return scheduled(network, x.requires_grad_(setting.step == "likelihood"), setting.dtype)


def scheduled(network: nn.Module, x: Tensor, dtype: torch.dtype) -> tuple[list[Kernel], int]:
    """The same for any module on the meta device that is called as `network(t, x)`."""
    with _absent_h100():
        graphs, saved = _trace(network, x, dtype)
        inference = len(graphs) == 1
        return [each for graph in graphs for each in _schedule(graph, inference, graph is not graphs[0])], saved


@contextmanager
def _absent_h100() -> Iterator[None]:
    convolutions = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
    answers = {"get_device_properties": H100, "get_device_capability": (9, 0), "current_device": 0}
    properties = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
    with ExitStack() as stack:
        for owner, name, answer in (
            *((torch.cuda, name, answer) for name, answer in answers.items()),
            (DeviceProperties, "create", properties),
            (torch.utils._triton, "has_triton", True),
            (scheduler, "has_triton", True),
            (scheduler.BaseSchedulerNode, "get_estimated_runtime", 0.0),
        ):
            stack.enter_context(patch.object(owner, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(patch.dict(fake_impls.op_implementations_dict, dict.fromkeys(convolutions, _as_cudnn)))
        # Both would run something on the device, and both concern matmuls alone.
        stack.enter_context(config.patch(shape_padding=False, pattern_matcher=False))
        yield


def _as_cudnn(mode: FakeTensorMode, op: Any, *args: Any, **kwargs: Any) -> Any:
    """cuDNN answers channels-last weights in kind, which the meta device does not."""

    def laid_out(out: Tensor) -> Tensor:
        return out.contiguous(memory_format=torch.channels_last) if out.dim() == 4 else out

    with in_kernel_invocation_manager(mode):
        outputs = tree_map_only(Tensor, laid_out, op(*args, **kwargs))
    return tree_map_only(Tensor, lambda out: FakeTensor(mode, out, args[0].fake_device), outputs)


class _AsOnCuda(TorchFunctionMode):
    """Autocast's casts and SDPA's choice of kernel, neither of which is made on the meta device."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return torch.ops.aten._scaled_dot_product_flash_attention(*args[:3])[0]
        if func in (F.conv2d, F.linear):
            args = tree_map_only(Tensor, lambda tensor: tensor.to(self.dtype), args)
        return func(*args, **kwargs or {})


class _Traced(Exception):
    """Carries the graphs out before anything tries to compile them."""


def _trace(network: nn.Module, x: Tensor, dtype: torch.dtype) -> tuple[list[GraphModule], int]:
    """The forward graph, and the backward one if anything needs a gradient, split as torch.compile splits them."""

    def forward(weights: dict[str, Tensor], t: Tensor, x: Tensor) -> Tensor:
        with _AsOnCuda(dtype):
            return torch.func.functional_call(network, weights, (t, x))

    def keep(gm: GraphModule, example_inputs: object) -> Callable[..., Any]:
        raise _Traced(gm)

    def split(joint: GraphModule, inputs: Any, **options: Any) -> Any:
        raise _Traced(*min_cut_rematerialization_partition(joint, inputs, compiler="inductor", **options))

    mode = FakeTensorMode()
    inputs = tree_map_only(Tensor, mode.from_tensor, (dict(network.named_parameters()), x.new_empty(len(x)), x))
    try:
        with mode:
            aot_function(forward, keep, partition_fn=split, decompositions=select_decomp_table())(*inputs)
    except _Traced as traced:
        graphs = list(traced.args)
    return graphs, _saved_bytes(*graphs) if len(graphs) == 2 else 0


def _saved_bytes(forward: GraphModule, backward: GraphModule) -> int:
    """Of what depends on t or x, the last two inputs: weights and their 16-bit copies are no activations."""
    activations = set(forward.graph.find_nodes(op="placeholder")[-2:])
    for node in forward.graph.nodes:
        if activations.intersection(node.all_input_nodes):
            activations.add(node)
    kept = {node.name for node in backward.graph.find_nodes(op="placeholder")}
    storages = (node.meta["val"].untyped_storage() for node in activations if node.name in kept)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def _schedule(graph: GraphModule, inference: bool, backward: bool) -> list[Kernel]:
    for node in graph.graph.nodes:
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", GPU)
    view_to_reshape(graph)
    graph.recompile()
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with torch.no_grad():
        with mode:
            traced = (node.meta["val"] for node in graph.graph.find_nodes(op="placeholder"))
            inputs = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=GPU) for each in traced]
        compile_fx.fake_tensor_prop(graph, inputs)
        with V.set_fake_mode(mode), DebugContext():
            compile_fx._recursive_post_grad_passes(graph, is_inference=inference)
            lowering = GraphLowering(graph, example_inputs=inputs, is_inference=inference, is_backward=backward)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
                lowering.init_wrapper_code()
                lowering._update_scheduler()
                return [_kernel(node) for node in lowering.scheduler.nodes if _launches(node)]


def _launches(node: Any) -> bool:
    return not (isinstance(node, scheduler.NopKernelSchedulerNode) or isinstance(node.node, MultiOutput))


def _kernel(node: Any) -> Kernel:
    is_matmul = node.is_extern() and any(word in node.node.python_kernel_name for word in _MATMULS)
    return Kernel(is_matmul, node.get_read_write_buffers_sizes())
