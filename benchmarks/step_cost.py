"""FLOPs, bytes, launches and saved activations of a step, by op, ours beside torchcfm's.

These are counts on the meta device, not timings, and need no GPU. Both networks run in bf16. The one timing is of
the Python that our norm op costs the host.
"""

import importlib.util
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

import harness
from fmengine.config import Config, load_config
from fmengine.models.cost import BATCH, Step, trace_network, trace_step
from fmengine.models.counting import Op, Trace
from fmkernels import fused_norm
from peers import stock_unet

STEPS = ["train", "sample", "likelihood"]
SHOWN_OPS = 12


class Stock(nn.Module):
    """torchcfm's network as under autocast, in bf16 with float32 norms. It is charged for no weight cast or cond."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        with torch.device("meta"):
            network: Any = stock_unet(config).bfloat16()
        for module in network.modules():
            if isinstance(module, nn.GroupNorm):
                module.float()
        network.dtype = torch.bfloat16
        network.time_embed.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
        self.network = network

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        return self.network(t, x.bfloat16())


def totals(ops: list[Op], batch: int) -> dict[str, float]:
    """For each image, except launches, which are for the step."""
    return {
        "launches": len(ops),
        "gflop": sum(op.flops for op in ops) / batch / 1e9,
        "non_matmul_gb": sum(op.bytes_moved for op in ops if not op.flops) / batch / 1e9,
        "matmul_gb": sum(op.bytes_moved for op in ops if op.flops) / batch / 1e9,
        "saved_gb": sum(op.saved_bytes for op in ops) / batch / 1e9,
    }


def by_op(counted: Trace, batch: int) -> list[harness.Row]:
    """The ops that move most come first."""
    groups = defaultdict(list)
    for op in counted.ops:
        groups[op.name].append(op)
    ranked = sorted(groups.items(), key=lambda group: -sum(op.bytes_moved for op in group[1]))
    return [{"op": name, **totals(ops, batch)} for name, ops in ranked]


def count(report: harness.Report, preset: str, config: Config, step: Step, batch: int) -> None:
    traces = {"ours": trace_step(config, step, batch)}
    if config.model.kind == "unet" and importlib.util.find_spec("torchcfm"):
        traces["stock"] = trace_network(Stock(config), config, step, batch)
    for network, counted in traces.items():
        rows, total = by_op(counted, batch), totals(counted.ops, batch)
        report.headline |= {f"{preset}_{step}_{name}_{network}": value for name, value in total.items()}
        report.rows += [{"preset": preset, "step": step, "network": network, **row} for row in rows]
        report.save()
        print(f"\n{preset}, {step} step, {network}: counted for one image of {batch}; launches are the step's\n")
        print(harness.table([*rows[:SHOWN_OPS], {"op": f"all {len(rows)} kinds", **total}]))


def norm_host_microseconds(calls: int = 200) -> float:
    """A two-pass norm's forward and backward, less its five Triton launches, which the meta device skips."""
    x = torch.empty(BATCH, 256, 64, 64, device="meta", dtype=torch.bfloat16, memory_format=torch.channels_last)
    inputs = {name: x.new_empty(256) for name in ("weight", "bias", "x_bias")}
    inputs |= {name: x.new_empty(BATCH, 256) for name in ("scale", "shift")}
    leaves = [each.requires_grad_() for each in (x, *inputs.values())]
    arguments: dict[str, Any] = {"groups": 32, "activation": "silu", "backend": "triton", **inputs}

    def work() -> None:
        for _ in range(calls):
            torch.autograd.grad(fused_norm(x, **arguments).out, leaves, x.detach())

    return harness.median_seconds(work, warmup=1, repeats=3) / calls * 1e6


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--config", help="a preset or a file (default: in128)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--batch", type=int, default=BATCH)
    arguments = parser.parse_args()
    preset = arguments.config or ("tiny" if arguments.rehearse else "in128")
    config, report = load_config(preset, arguments.set), harness.Report(arguments.json)
    for step in arguments.steps:
        count(report, preset, config, step, arguments.batch)
    report.headline["norm_host_us"] = microseconds = norm_host_microseconds()
    report.save()
    print(f"\nHost time of one norm, forward and backward, without Triton's launches: {microseconds:.0f} µs (timed)")


if __name__ == "__main__":
    main()
