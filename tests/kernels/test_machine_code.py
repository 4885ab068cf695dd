"""Compile, with no GPU, every kernel that a step of a preset launches, and inspect the machine code."""

import functools
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fmkernels
from fmengine.config import load_config, presets
from fmengine.models.cost import trace_step
from fmkernels.fp8_conv.rounding import E4M3
from fmkernels.ode import StageSums, row_dot
from fmkernels.runtime import KERNEL_DTYPES, record_launches
from fmkernels.tuning import Table, trying

OLDEST_TRITON = Path(sys.prefix) / "triton-3.6"  # installed by `make test`
KERNEL_FOLDER = Path(fmkernels.__file__).parent
SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_80 code also runs on cards with less than an A100


def network_launches(precision, dtype, step):
    names = (name for name in presets() if load_config(name).model.kind == "unet")
    configs = (load_config(name, [f"precision={precision}"]) for name in names)
    networks = {(str(each.model), each.sample_shape): each for each in configs}
    for config in networks.values():
        yield from trace_step(config, step=step, batch=48, dtype=dtype).launches


def solver_launches(*shapes):
    with record_launches() as launches:
        # The empty shape is that of the likelihood's log-volume.
        for shape in shapes or {(), *(load_config(name).sample_shape for name in presets())}:
            slopes, x = torch.empty(7, 48, *shape, device="meta"), torch.empty(48, *shape, device="meta")
            StageSums(slopes, x.new_empty(1, 7), "triton").add_to(0, x)
            adaptive = StageSums(slopes, x.new_empty(7, 7, 48), "triton")
            adaptive.error_norm(x, adaptive.add_to(5, x), 1e-5, 1e-5)
            row_dot(x, x, "triton")
    return launches


def specialisation(launch):
    """All of a launch that the compiler can see, such as which optional tensors it has."""
    values = (*launch.args, *launch.kwargs.values())
    return launch.name, *((x.dtype, x.data_ptr() % 16) if torch.is_tensor(x) else x for x in values)


def setting(launch):
    """The kernel and its launch setting. A norm that writes FP8 or peaks differs little, so one of each will do."""
    if launch.name.startswith("norm_") and any(getattr(x, "dtype", None) in (E4M3, torch.int32) for x in launch.args):
        return launch.name
    return launch.name, *(value for value in launch.kwargs.values() if isinstance(value, int))


@functools.cache
def recorded(dtype, key):
    """For each value of `key`, the launch with the most tensors, which is the likeliest to spill."""
    with trying(Table()):
        if dtype == torch.bfloat16:
            runs, launches = [("bf16", "train"), ("fp8", "train")], solver_launches()
        else:  # for sampling and likelihood at tight tolerances
            runs, launches = [("fp32", "train"), ("fp32", "likelihood")], []
        for precision, step in runs:
            launches += network_launches(precision, dtype, step)
    launches.sort(key=lambda launch: sum(map(torch.is_tensor, launch.args)))
    distinct = {key(each): each for each in launches}.values()
    return [(each.kernel.fn.__module__, each.name, each.args, each.kwargs) for each in distinct]


def compile_in_subprocess(launches, folder, triton_folder):
    torch.save(launches, folder / "launches.pt")
    search_path = [str(path) for path in (triton_folder, KERNEL_FOLDER.parent) if path]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(search_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    subprocess.run([sys.executable, script, "launches.pt", "report.json"], cwd=folder, env=environment, check=True)
    return json.loads((folder / "report.json").read_bytes())


def faults(kernel):
    if kernel["shared_bytes"] > SHARED_MEMORY_BYTES[kernel["architecture"]]:
        yield "needs too much shared memory"
    if kernel["architecture"] != 90:
        return
    name, instructions = kernel["name"], set(kernel["instructions"])
    if kernel["stack_bytes"]:
        yield f"spills {kernel['stack_bytes']} bytes"
    if name.startswith(("norm_", "attention_", "fp8_")) and "parameter" not in name and not kernel["wide_loads"]:
        yield "has no 128-bit load"
    if name == "norm_forward" and not 1 <= kernel["round_trips"] <= 3:
        yield f"makes {kernel['round_trips']} trips to memory, one after another"
    if name.startswith("norm_") and kernel["registers"] * 32 * kernel["settings"]["num_warps"] > 2**15:
        # Only the backward tiles that no smaller block can hold may do so.
        tile = kernel["settings"].get("ROWS"), kernel["settings"]["LANES"]
        if name != "norm_backward" or tile[0] * tile[1] < (2**13 if kernel["dtypes"] == ["torch.float32"] else 2**14):
            yield "leaves no room for a second block on its multiprocessor"
    if name.startswith(("attention_forward", "attention_backward")):
        sixteen_bit = kernel["dtypes"] != ["torch.float32"]
        if not instructions & ({"HGMMA"} if sixteen_bit else {"HGMMA", "HMMA"}):
            yield "is not on the tensor cores"
    if name == "fp8_convolve" and "QGMMA" not in instructions:
        yield "is not on the FP8 tensor cores"


@pytest.mark.parametrize("triton_folder", [None, OLDEST_TRITON], ids=["installed", "oldest"])
@pytest.mark.parametrize(
    "dtype, key",
    [
        (torch.bfloat16, setting),
        *(pytest.param(dtype, specialisation, marks=pytest.mark.slow) for dtype in KERNEL_DTYPES),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_kernels_compile_to_sound_machine_code(dtype, key, triton_folder, tmp_path):
    if triton_folder and not triton_folder.is_dir():
        pytest.skip("Triton 3.6 is not installed")
    report = compile_in_subprocess(recorded(dtype, key), tmp_path, triton_folder)
    assert not triton_folder or report["triton"].startswith("3.6")
    names = {kernel["name"] for kernel in report["kernels"]}
    assert {"norm_forward", "norm_backward", "attention_forward", "attention_backward"} <= names
    assert dtype != torch.bfloat16 or {"fp8_convolve", "attention_backward_short", "stage_sum"} <= names
    found = [f"{each['name']} {each['settings']} {fault}" for each in report["kernels"] for fault in faults(each)]
    assert not found, "\n".join(found)


def test_huge_problems_fit_the_grid_and_the_declared_arguments():
    """The interpreter has neither limit. Triton's launcher cuts an argument declared `int` to 32 bits, silently."""
    launches = solver_launches((3, 4096, 4096), (3, 8192, 8192))
    launches += trace_step(load_config("tiny", ["precision=fp8"]), batch=2**19).launches
    for launch in launches:
        assert launch.grid[0] < 2**31 and all(size < 2**16 for size in launch.grid[1:]), launch.name
        for parameter, value in zip(inspect.signature(launch.kernel.fn).parameters.values(), launch.args, strict=False):
            assert parameter.annotation is not int or value < 2**31, (launch.name, parameter.name)


@pytest.mark.parametrize("triton_folder", [None, OLDEST_TRITON], ids=["installed", "oldest"])
@pytest.mark.slow
def test_sizes_of_one_compile(triton_folder, tmp_path):
    """Triton turns an argument that equals 1 into a constant, which its interpreter does not."""
    if triton_folder and not triton_folder.is_dir():
        pytest.skip("Triton 3.6 is not installed")

    def leaf(*shape):
        return torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True)

    with record_launches() as launches:
        outputs = [fmkernels.group_norm(leaf(1, 1, 1, 1), 1, leaf(1), leaf(1), backend="triton")]
        for queries, keys, head in [(1, 1, 64), (1, 70, 1), (70, 1, 8)]:
            q, k = leaf(1, 1, queries, head), leaf(1, 1, keys, head)
            outputs.append(fmkernels.attention(q, k, k, backend="triton"))
        torch.autograd.backward(outputs, [*map(torch.empty_like, outputs)])
    launches += solver_launches((), (3, 32, 32))
    described = [(each.kernel.fn.__module__, each.name, each.args, each.kwargs) for each in launches]
    report = compile_in_subprocess(described, tmp_path, triton_folder)
    assert {kernel["name"] for kernel in report["kernels"]} == {launch.name for launch in launches}
