"""FLOPs, bytes, launches and saved activations of a step in bf16: ours beside torchcfm's, compiled and stock.

networks    each op of ours and of the stock network, traced on the meta device
compiled    the kernels that torch.compile would run on an H100; a few minutes for in128
optimiser   all else in a training step, at each ZeRO stage, on one rank and on two
host        for a transformer: the ops outside its blocks, and the time of a step that has no arithmetic

For a transformer, `compiled` is of the blocks alone, ours beside those of diffusers' DiT.
These are counts, and need no GPU. The only timings are of what the host does.
"""

import os
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

import harness
from harness import Report, Row

# isort: split
from baselines import Setting, stock_unet
from counting import optimiser
from fmengine.config import Config, load_config
from fmengine.models import network_of
from fmengine.models.cost import BATCH, Step, trace_network, trace_step
from fmengine.models.counting import Op, Trace
from fmkernels import fused_norm

STEPS = ["train", "sample", "likelihood"]
PARTS = ["networks", "compiled", "optimiser", "host"]
SHOWN_OPS = 12
COLUMNS = ["step", "network", "non_matmul_gb", "with_optimiser_gb", "matmul_gb", "saved_gb", "gflop", "launches"]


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


def by_op(counted: Trace, batch: int) -> list[Row]:
    """The ops that move most come first."""
    groups = defaultdict(list)
    for op in counted.ops:
        groups[op.name].append(op)
    ranked = sorted(groups.items(), key=lambda group: -sum(op.bytes_moved for op in group[1]))
    return [{"op": name, **totals(ops, batch)} for name, ops in ranked]


def count_traced(config: Config, step: Step, batch: int, with_stock: bool) -> list[Row]:
    traces = {"ours": trace_step(config, step, batch)}
    if config.model.kind == "unet" and config.precision != "fp8" and step != "likelihood":
        traces["fp8"] = trace_step(config.model_copy(update={"precision": "fp8"}), step, batch)
    if with_stock:
        traces["stock"] = trace_network(Stock(config), config, step, batch)
    return [
        {"step": step, "network": network, **totals(counted.ops, batch), "by_op": by_op(counted, batch)}
        for network, counted in traces.items()
    ]


def count_compiled(config: Config, step: Step, batch: int) -> Row:
    from counting.compiled import scheduled_kernels

    kernels, saved = scheduled_kernels(Setting(config, step, "bf16"), batch)
    moved = {
        "non_matmul_gb": sum(kernel.bytes_moved for kernel in kernels if not kernel.is_matmul),
        "matmul_gb": sum(kernel.bytes_moved for kernel in kernels if kernel.is_matmul),
        "saved_gb": saved,
    }
    gigabytes = {name: count / batch / 1e9 for name, count in moved.items()}
    return {"step": step, "network": "compiled", "launches": len(kernels), **gigabytes}


def count_optimisers(config: Config, batch: int, world_sizes: tuple[int, ...]) -> list[Row]:
    """The first is our default on one rank, and the last two are the compiled and the stock baseline's."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for the ranks
    rows = [row for world_size in world_sizes for row in optimiser.count_stages(config, world_size)]
    for kind in ("fused", "foreach"):
        rows.append({"optimiser": f"torch's {kind} Adam, no EMA", **optimiser.count_adam(config, **{kind: True})})
    parameters = sum(parameter.numel() for parameter in network_of(config).skeleton().parameters())
    return [row | {"gb_an_image": row["bytes_a_parameter"] * parameters / batch / 1e9} for row in rows]


def record(report: Report, preset: str, rows: list[Row], optimisers: list[Row]) -> None:
    for row in rows:
        if optimisers and row["step"] == "train":
            its_own = optimisers[{"compiled": -2, "stock": -1}.get(row["network"], 0)]
            row["with_optimiser_gb"] = row["non_matmul_gb"] + its_own["gb_an_image"]
        figures = row.keys() & COLUMNS[2:]
        report.headline |= {f"{preset}_{row['step']}_{name}_{row['network']}": row[name] for name in sorted(figures)}
        report.add(preset=preset, **row)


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
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--by-op", action="store_true", help="also print the ops that move most")
    args = parser.parse_args()
    preset = args.config or ("tiny" if args.rehearse else "in128")
    config, report = load_config(preset, harness.TOY_NETWORK * args.rehearse + args.set), Report(args.json)
    has_baseline = config.model.kind == "unet" and harness.installed("torchcfm")
    is_transformer = config.model.kind == "transformer"
    if not has_baseline and not is_transformer:
        report.left_out["compiled and stock"] = "needs torchcfm and a U-Net"
    optimisers = count_optimisers(config, args.batch, (1, 2)) if "optimiser" in args.parts else []
    for step in args.steps:
        if "compiled" in args.parts and has_baseline:
            record(report, preset, [count_compiled(config, step, args.batch)], optimisers)
        if "compiled" in args.parts and is_transformer and step == "train":
            from counting.transformer import count_blocks

            record(report, preset, count_blocks(config, args.batch, harness.installed("diffusers")), [])
        if "networks" in args.parts:
            record(report, preset, count_traced(config, step, args.batch, has_baseline), optimisers)
    for row in report.rows if args.by_op else ():
        if "by_op" in row:
            print(f"{row['step']}, {row['network']}:\n{harness.table(row['by_op'][:SHOWN_OPS])}\n")
    if report.rows:
        print(f"{preset}, counted for one image of {args.batch}; launches are the step's:")
        print(harness.table(report.rows, COLUMNS), end="\n\n")
    if optimisers:
        print(f"Outside the network, for a rank and a step:\n{harness.table(optimisers)}\n")
    report.rows += optimisers
    if "host" in args.parts and is_transformer:
        from counting.transformer import count_host

        hosts = [count_host(config, optimizer, compile=not args.rehearse) for optimizer in ("adam", "muon")]
        print(f"The host in a step, at full depth and next to no width (ms are timed):\n{harness.table(hosts)}\n")
        report.rows += hosts
    report.headline["norm_host_us"] = microseconds = norm_host_microseconds(2 if args.rehearse else 200)
    print(f"Host time of one norm, forward and backward, without Triton's launches: {microseconds:.0f} µs (timed)")
    report.finish()


if __name__ == "__main__":
    main()
