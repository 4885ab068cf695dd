"""Time each kernel, forward plus backward, at every shape of the presets and beside its baselines.

With --sweep, first try every launch setting and store the best for this model of GPU. With no GPU, toy sizes run in
Triton's interpreter: that checks this script and says nothing about speed.
"""

import os
import sys
from contextlib import nullcontext

import torch

import harness
from harness import DEVICE, FAILED, ON_GPU, Report, Row

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from fmkernels.fp8_conv import has_fp8
from fmkernels.runtime import record_launches
from fmkernels.tuning import Table, table_path, trying
from microbench import cases, shapes, sweep
from microbench.measure import ceilings, device_seconds, relative_error
from microbench.shapes import Shape

# torch.compile takes several seconds a shape, so without --slow it gets a large, a middling and a small one.
COMPILED_SHAPES = (
    Shape("group_norm", 128, 256, 32),
    Shape("group_norm", 32, 512, 32),
    Shape("group_norm", 8, 1024, 32),
)
COLUMNS = ("op", "shape", "ours_us", "gb_s", "tflop_s", "share_of_ceiling", "best_baseline", "speedup", "error")


def time_ours(case: cases.Case, ceiling: dict[str, float]) -> Row:
    step = case.step(case.ours)
    with record_launches() as launches:
        results = step()
    flops, moved = sum(each.flops for each in launches), sum(each.bytes_moved for each in launches)
    error = relative_error(results, case.step(next(iter(case.baselines.values())))())
    seconds = device_seconds(step)
    row = {"batch": len(case.inputs[0]), "ours_us": seconds * 1e6, "error": error}
    if flops:
        rate = flops / seconds / 1e12
        return row | {"tflop_s": rate, "share_of_ceiling": rate / ceiling["matmul_tflop_s"]}
    rate, passes = moved / seconds / 1e9, moved / case.inputs[0].nbytes
    return row | {"gb_s": rate, "share_of_ceiling": rate / ceiling["copy_gb_s"], "passes": passes}


def time_baselines(case: cases.Case, ours_us: float, compile_too: bool) -> Row:
    times, failures = {}, {}
    for name, baseline in case.baselines.items():
        if name != "compiled" or compile_too:
            try:
                times[name] = device_seconds(case.step(baseline)) * 1e6
            except Exception as error:  # a baseline that refuses this shape must not cost the other figures
                failures[name] = repr(error)[:200]
    best = min(times, key=times.__getitem__)
    return {
        "baselines_us": times,
        "baseline_failures": failures,
        "best_baseline": best,
        "speedup": times[best] / ours_us,
    }


def headline(rows: list[Row]) -> dict[str, float]:
    """Each figure is that of the worst preset shape timed, or the total over in128's shapes."""
    rows = [row for row in rows if row["presets"]]
    speedups: dict[str, list[float]] = {}
    for row in rows:
        if row["op"] == "attention":
            speedups.setdefault(f"attention_{row['pixels']}_speedup", []).append(row["speedup"])
        elif row["op"] == "fp8_conv":
            speedups.setdefault("fp8_conv_speedup", []).append(row["speedup"])
        elif compiled_us := row["baselines_us"].get("compiled"):
            speedups.setdefault("group_norm_speedup_compiled", []).append(compiled_us / row["ours_us"])
    figures = {name: min(values) for name, values in speedups.items()}
    if norms := [row for row in rows if row["op"] == "group_norm" and "in128" in row["presets"]]:
        copy_us = sum(row["ours_us"] * row["share_of_ceiling"] for row in norms)
        figures["group_norm_time_over_copy"] = sum(row["ours_us"] for row in norms) / copy_us
    return figures


def run_sweep(todo: list[Shape], report: Report) -> Table:
    """Saved after every shape, so a sweep that is cut short still counts."""
    path = table_path()
    table = Table.read(path) if path.exists() else Table()
    done: set[str] = set()
    report.expect(f"sweep of {shape.op} {shape}" for shape in todo)
    for shape in todo:
        if report.seconds_left < 0:
            break
        case = cases.build(shape)
        sweep.tune(case, table, done)
        if shape.op == "attention":
            sweep.race_attention(shape, case, table)
        table.write(path)
        del report.left_out[f"sweep of {shape.op} {shape}"]
        report.save()
    print(f"Swept {len(done)} problems; {len(table.settings)} differ from their defaults. Saved in {path}")
    return table


def run_timings(users: dict[Shape, list[str]], report: Report, compile_all: bool) -> None:
    ceiling = ceilings()
    for shape, presets in users.items():
        if report.seconds_left < 0:
            break
        row: Row = {"op": shape.op, "shape": str(shape), "pixels": shape.tokens, "presets": presets}
        try:
            case = cases.build(shape)
            row |= time_ours(case, ceiling)
            row |= time_baselines(case, row["ours_us"], compile_all or shape in COMPILED_SHAPES)
        except Exception as error:  # recorded, and the exit status says so
            report.left_out[f"{shape.op} {shape}"] = f"{FAILED} ({error!r:.200})"
            report.save()
            continue
        del report.left_out[f"{shape.op} {shape}"]
        report.headline = ceiling | headline([*report.rows, row])
        report.add(**row)


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--sweep", action="store_true", help="tune the launch settings first, and store them")
    parser.add_argument("--ops", nargs="+", choices=cases.BUILDERS, default=cases.BUILDERS, help="only these ops")
    args = parser.parse_args()
    report = Report(args.json, args.budget)
    torch.backends.cudnn.benchmark = True  # as in training, so that the FP8 convolution meets cuDNN's best
    toy = args.rehearse or not ON_GPU
    users = {shape: ["toy"] for shape in shapes.TOY} if toy else shapes.all_shapes()
    ops = {op for op in args.ops if op != "fp8_conv" or has_fp8(DEVICE)}
    users = {shape: presets for shape, presets in users.items() if shape.op in ops}
    report.expect(f"{shape.op} {shape}" for shape in users)
    with trying(run_sweep(list(users), report)) if args.sweep else nullcontext():
        run_timings(users, report, compile_all=args.slow or toy)
    print(harness.table(report.rows, COLUMNS))
    if not ON_GPU:
        print("No GPU: ours ran in Triton's interpreter, so these times say nothing about the kernels.")
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
