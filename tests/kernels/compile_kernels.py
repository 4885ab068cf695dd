"""Compile recorded launches with no GPU, and report what is in the machine code.

    python compile_kernels.py LAUNCHES.pt REPORT.json

It is a script because a process holds one version of Triton, either interpreting or compiling.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

ARCHITECTURES = (80, 90)


class AbsentGpu:
    """Enough of a driver for Triton's own launch path to specialise and compile, exactly as before a real launch."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0


def cuobjdump(compiled, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def round_trips(sass):
    """How often the code waits for 128-bit loads: at each first use of a register that one is still filling."""
    pending, waits = set(), 0
    for opcode, operands in re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]+) ([^;]*);", sass):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if opcode.startswith("LDG") and ".128" in opcode:
            pending.update(range(registers[0], registers[0] + 4))
        elif pending.intersection(registers if opcode.startswith("ST") else registers[1:]):
            pending, waits = set(), waits + 1
    return waits


def machine_code(compiled):
    usage = dict(re.findall(r"(REG|STACK):(\d+)", cuobjdump(compiled, "-res-usage")))
    ptx = compiled.asm["ptx"]
    # Disassembly costs as much as compiling, so it is kept for the kernels whose code is judged.
    sass = cuobjdump(compiled, "-sass") if "mma" in ptx or compiled.name == "norm_forward" else ""
    return {
        "registers": int(usage["REG"]),
        "stack_bytes": int(usage["STACK"]),  # where spills go
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)|cp\.async\.cg", ptx)),
        "round_trips": round_trips(sass),
        "instructions": sorted(set(re.findall(r"\s([HQ]G?MMA)\.", sass))),
    }


def compile_launches(launches, architecture):
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    rows = {}
    for module, name, args, kwargs in launches:
        dtypes = sorted({str(x.dtype) for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)})
        kernel = getattr(importlib.import_module(module), name)
        remakes = name == "norm_backward_sums" and args[kernel.arg_names.index("out_ptr")] is not None
        if architecture < 89 and ("torch.float8_e4m3fn" in dtypes or remakes):
            continue
        compiled = kernel.warmup(*args, grid=(1,), **kwargs)
        if compiled.hash not in rows:
            rows[compiled.hash] = {
                "name": name,
                "architecture": architecture,
                "dtypes": dtypes,
                "settings": {key: value for key, value in kwargs.items() if isinstance(value, int | str)},
                "shared_bytes": compiled.metadata.shared,
                **(machine_code(compiled) if architecture == 90 else {}),
            }
    return list(rows.values())


if __name__ == "__main__":
    recorded = torch.load(sys.argv[1])
    kernels = [row for architecture in ARCHITECTURES for row in compile_launches(recorded, architecture)]
    Path(sys.argv[2]).write_text(json.dumps({"triton": triton.__version__, "kernels": kernels}))
