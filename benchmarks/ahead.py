"""Compilation cut into jobs for idle cores: our Triton kernels one by one, and the tuned baseline block by block."""

import functools
from collections import defaultdict
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from baselines import Setting, blocks_of, compile_blocks
from fmengine.config import Config
from fmengine.models import DTYPES, network_of
from fmengine.models.cost import Step, trace_step
from harness import DEVICE, ON_GPU
from workers import Job

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def kernel_jobs(config: Config, step: Step, batch: int, dtype: torch.dtype) -> list[Job]:
    """A job for each set of a step's launches with the same types and settings, which mostly share one binary."""
    alike: dict[tuple[str, str, str], list[Arguments]] = defaultdict(list)
    for launch in trace_step(config, step, batch, dtype).launches:
        args, kwargs = tree_map_only(Tensor, Tensor.detach, (launch.args, launch.kwargs))
        kinds = [getattr(value, "dtype", None) for value in args]
        settings = tree_map_only(Tensor, lambda tensor: tensor.dtype, kwargs)
        alike[launch.kernel.fn.__module__, launch.name, repr((kinds, settings))].append((args, kwargs))
    return [functools.partial(_compile_kernel, module, name, calls) for (module, name, _), calls in alike.items()]


def _compile_kernel(module: str, name: str, calls: list[Arguments]) -> None:
    if ON_GPU:
        for args, kwargs in calls:
            getattr(import_module(module), name).warmup(*args, grid=(1,), **kwargs)


def check_jobs(config: Config, precision: str) -> list[Job]:
    """The check before a run. It launches what it compiles, and so builds Triton's launchers too."""
    network = network_of(config).for_inference(precision)
    return [functools.partial(network.check, DEVICE, DTYPES[precision])]


def block_jobs(setting: Setting, batch: int) -> list[Job]:
    """A job for each distinct block. An eager pass over two images shows the types and strides of its inputs."""
    with DEVICE:
        network = setting.unet(tuned=True)
    jobs: dict[str, Job] = {}

    def note(name: str, block: Any, inputs: tuple[Tensor, ...]) -> None:
        layouts = [((batch, *x.shape[1:]), x.stride(), x.dtype, x.requires_grad) for x in inputs]
        jobs.setdefault(repr((block, layouts)), functools.partial(_compile_block, setting, name, layouts))

    for name, block in blocks_of(network).items():
        block.register_forward_pre_hook(functools.partial(note, name))
    x = torch.zeros(2, *setting.config.sample_shape, device=DEVICE, requires_grad=setting.step == "likelihood")
    with torch.set_grad_enabled(setting.step != "sample"), setting.autocast():
        network(x.new_zeros(2), x.contiguous(memory_format=torch.channels_last))
    return list(jobs.values())


def _compile_block(setting: Setting, name: str, layouts: list[Any]) -> None:
    from torch._inductor import config as inductor

    with torch.device("meta"):
        block = setting.unet(tuned=True).get_submodule(name)
    block.to_empty(device=DEVICE)
    compile_blocks(block, backend=setting.backend)
    inputs = [
        torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE).normal_().requires_grad_(differentiated)
        for shape, strides, dtype, differentiated in layouts
    ]
    with inductor.patch(compile_threads=1), setting.arithmetic():  # the other cores are busy with other blocks
        with torch.set_grad_enabled(setting.step != "sample"), setting.autocast():
            out = block(*inputs)
        if out.requires_grad:
            out.backward(out.detach())
