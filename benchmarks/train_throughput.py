"""Training speed: fmengine's own loop, beside torchcfm's U-Net in a plain one.

ours          `train` on images in an array: batches, noise, DeepSpeed, Adam, the EMA and the log
fp8           the same with precision=fp8
stage1 to 3   the same at that ZeRO stage
accumulated   the same at the paper's whole batch
stock         torchcfm's network as shipped, under autocast, with torch's default Adam and no EMA
eager         the same in channels-last memory, with SDPA and fused Adam
tuned         `eager` under torch.compile: block by block, or whole with --slow
muon          `ours` with Muon
dit           diffusers' DiT of a transformer preset's size, under autocast, compiled block by block, with fused Adam
warm start    `fmengine train` on JPEG files, from its launch to the end of its first step, with kernels compiled
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import harness
from harness import DEVICE, ON_GPU, ROOT, Report, Row

# isort: split
import ahead
import baselines
import jpegs
from fmengine.config import Config, load_config
from fmengine.training import train
from fmengine.training.plan import make_plan
from workers import Listing, measure_all

PAPER_BATCH_A_GPU = {"in128": 48, "in64": 128, "in32": 256, "cifar10": 128}
BASELINES = {"stock": "torchcfm", "eager": "torchcfm", "tuned": "torchcfm", "dit": "diffusers"}
STAGES = {f"stage{stage}": [f"deepspeed.zero_optimization.stage={stage}"] for stage in (1, 2, 3)}
OVERRIDES = {"fp8": ["precision=fp8"], "muon": ["train.optimizer=muon"], **STAGES}
TIMED_SECONDS = 3.0
MOST_START_SECONDS = 120
PROFILED_PRESETS, PROFILE_LENGTH = ("in128", "tiny", "in256-transformer"), 25
# What cuDNN and cuBLAS say when it is they, and not torch's allocator, that find the memory full.
NO_MEMORY = ("unable to find an engine", "ALLOC_FAILED", "out of memory")


@dataclass(frozen=True)
class Case:
    preset: str
    contender: str
    batch: int
    scratch: Path
    rehearse: bool = False
    compile_whole: bool = False

    def __str__(self) -> str:
        return f"{self.preset} {self.contender}"

    @property
    def figure(self) -> str:
        if self.contender == "warm start":
            return f"{self.preset}_start_up_s"
        return f"{self.preset.replace('-', '_')}_train_img_s_{self.contender}"

    @property
    def needs(self) -> list[str]:
        return [BASELINES.get(self.contender, "deepspeed")]

    @property
    def overrides(self) -> list[str]:
        chosen = [
            *OVERRIDES.get(self.contender, []),
            *harness.TOY_NETWORK * self.rehearse,
            f"train.batch_size={self.batch}",
        ]
        if self.contender != "accumulated":
            chosen.append(f"train.micro_batch_size={self.batch}")
        if self.contender != "warm start":
            chosen.append("eval.held_out_images=0")
        never = [f"{key}=1000000" for key in ("train.steps", "train.checkpoint_every", "eval.every")]
        return [*chosen, *never, f"output_dir={self.scratch / str(self)}"]

    @property
    def config(self) -> Config:
        return load_config(self.preset, self.overrides)

    @property
    def setting(self) -> baselines.Setting:
        backend = "eager" if self.rehearse else "inductor"
        return baselines.Setting(self.config, "train", "bf16" if ON_GPU else "fp32", backend)

    @property
    def timed_seconds(self) -> float:
        return 0 if self.rehearse else TIMED_SECONDS

    def ahead(self) -> list[Listing]:
        if self.contender in ("ours", "fp8"):
            check = partial(ahead.check_jobs, self.config, "fp8" if self.contender == "fp8" else "bf16")
            return [partial(ahead.kernel_jobs, self.config, "train", self.batch, torch.bfloat16), check]
        if self.contender == "warm start":  # only this run is set to evaluate, which it would do in float32
            return [partial(ahead.check_jobs, self.config, "fp32")]
        if self.contender == "tuned" and not self.compile_whole:
            return [partial(ahead.block_jobs, self.setting, self.batch)]
        return []

    def measure(self) -> list[Row]:
        if self.contender == "warm start":
            return [time_start(self)]
        row = time_baseline(self) if self.contender in BASELINES else time_ours(self)
        if ON_GPU:
            row["share_of_h100_floor"] = row["img_s"] / make_plan(self.config).h100_images_per_second_ceiling
        return [row]


def groups_of_cases(part: str, scratch: Path, rehearse: bool, slow: bool) -> list[list[Case]]:
    """The most wanted first, since the budget may end the list early."""
    toy = rehearse or not ON_GPU
    batches = {"tiny": 2 if rehearse else 64} if toy else PAPER_BATCH_A_GPU
    first, *others = batches

    def cases(preset: str, *contenders: str, batch: int | None = None) -> list[Case]:
        return [Case(preset, name, batch or batches[preset], scratch, rehearse, slow) for name in contenders]

    preset, batch = ("tiny-transformer", batches[first]) if toy else ("in256-transformer", 128)
    transformer = cases(preset, "ours", "dit", *["muon"] * (not rehearse), batch=batch)
    if part == "transformer":
        return [transformer]
    if part == "headline":
        fp8 = ["fp8"] if not toy and torch.cuda.get_device_capability() >= (9, 0) else []
        return [[*cases(first, "ours", "tuned", "stock", *fp8), transformer[0], *cases(first, "warm start", *STAGES)]]
    whole_batch = cases(first, "accumulated", batch=2 * batches[first] if toy else load_config(first).train.batch_size)
    return [whole_batch, *(cases(preset, "ours", "tuned", "stock") for preset in others), cases(first, "eager")]


class _Timed(Exception):
    """Ends a run before it writes a checkpoint of gigabytes."""


class _Stopwatch:
    """A callback for `train`. A row of the log waits for the device; the first pays for every warm-up."""

    def __init__(self, case: Case) -> None:
        self.figures: Row = {}
        self._case = case
        self._start: tuple[int, float] | None = None
        self._profiler: Any = None

    def __call__(self, row: Row) -> None:
        step, now = row["step"], time.perf_counter()
        if "skipped_steps" in row:
            raise RuntimeError("the loss is not finite, so the optimiser did not run")
        if self._start is None:
            if ON_GPU:
                torch.cuda.reset_peak_memory_stats()  # cuDNN's trials take what workspace they can get
            self._start = step, now
            return
        steps, seconds = step - self._start[0], now - self._start[1]
        if self._profiler:
            self._profiler.stop()
            self.figures |= _by_kernel(self._profiler, steps, self._case.batch / self.figures["img_s"])
            raise _Timed
        if seconds >= self._case.timed_seconds:
            self.figures = {"img_s": steps * self._case.batch / seconds, "loss": row["loss"], **_peak_memory()}
            if self._case.contender not in ("ours", "fp8") or self._case.preset not in PROFILED_PRESETS:
                raise _Timed
            activities = torch.profiler.ProfilerActivity
            self._profiler = torch.profiler.profile(activities=[activities.CUDA if ON_GPU else activities.CPU])
            self._profiler.start()
            self._start = step, now


def time_ours(case: Case) -> Row:
    channels, height, width = case.config.sample_shape
    images = case.scratch / f"{case}.npy"
    pixels = np.random.default_rng(0).integers(256, size=(2048, height, width, channels), dtype=np.uint8)
    if classes := case.config.model.num_classes:
        np.savez(images := images.with_suffix(".npz"), images=pixels, labels=np.arange(len(pixels)) % classes)
    else:
        np.save(images, pixels)
    steps_a_row = 1 if case.rehearse or case.contender == "accumulated" else 4
    config = load_config(case.preset, [*case.overrides, f"data.path={images}", f"train.log_every={steps_a_row}"])
    stopwatch = _Stopwatch(case)
    try:
        train(config, callbacks=[stopwatch])
    except _Timed:
        pass
    except Exception as error:
        if not stopwatch.figures:
            raise
        stopwatch.figures["note"] = f"no profile ({error!r:.100})"  # not every machine lets a GPU be profiled
    return stopwatch.figures


def _by_kernel(profiler: Any, steps: int, step_seconds: float) -> Row:
    """A step by kernel, or on a CPU by op. A device that is not busy throughout is waiting for the host."""
    kernels = [
        {"name": event.key[:120], "calls": event.count / steps, "ms": microseconds / 1e3 / steps}
        for event in profiler.key_averages()
        if (microseconds := event.self_device_time_total if ON_GPU else event.self_cpu_time_total)
    ]
    kernels.sort(key=lambda kernel: -kernel["ms"])
    busy = {"device_busy": sum(kernel["ms"] for kernel in kernels) / 1e3 / step_seconds} if ON_GPU else {}
    return busy | {"profile": kernels[:PROFILE_LENGTH]}


def time_start(case: Case) -> Row:
    """All that a user waits for: imports, listing the files, the kernel check, DeepSpeed and cuDNN's trials."""
    folder, about = jpegs.find_or_make(case.scratch)
    command = [sys.executable, str(ROOT / "fmengine" / "train.py"), "--config", case.preset]
    for override in (*case.overrides, f"data.path={folder}", "train.log_every=1", "train.steps=100"):
        command += ["--set", override]
    log = Path(case.config.output_dir) / "metrics.jsonl"
    began = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}) as process:
        try:
            while not (log.is_file() and log.stat().st_size):
                if process.poll() is not None:
                    raise RuntimeError(f"fmengine train ended with status {process.returncode}")
                if time.perf_counter() - began > MOST_START_SECONDS:
                    raise TimeoutError(f"no step within {MOST_START_SECONDS} s")
                time.sleep(0.05)
            return {"seconds": time.perf_counter() - began, "note": about}
        finally:
            process.kill()


def time_baseline(case: Case) -> Row:
    """At the largest micro-batch, by halves, that it has the memory for."""
    stock, setting = case.contender == "stock", case.setting
    torch.backends.cudnn.benchmark = True  # as in our training
    with DEVICE:
        network = baselines.Dit(case.config) if case.contender == "dit" else setting.unet(tuned=not stock)
    if isinstance(network, baselines.Dit):
        for block in network.blocks:  # as diffusers' own compile_repeated_blocks does
            block.compile(dynamic=False, fullgraph=True, backend=setting.backend)
    elif case.contender == "tuned" and case.compile_whole:
        torch.compiler.reset()  # or a second preset would be compiled for dynamic shapes, which is slower
        network.compile(dynamic=False, backend=setting.backend)
    elif case.contender == "tuned":
        baselines.compile_blocks(*baselines.blocks_of(network).values(), backend=setting.backend)
    adam = torch.optim.Adam(network.parameters(), lr=1e-4, fused=None if stock else True)
    images = torch.rand(case.batch, *case.config.sample_shape, device=DEVICE) * 2 - 1
    images = images if stock else images.contiguous(memory_format=torch.channels_last)
    micro_batch = case.batch

    def step() -> None:
        adam.zero_grad()
        for x1 in images.split(micro_batch):
            x0, t = torch.randn_like(x1), torch.rand(len(x1), device=DEVICE)
            with setting.autocast():
                velocity = network(t, torch.lerp(x0, x1, t.view(-1, 1, 1, 1)))
            ((velocity.float() - (x1 - x0)).square().mean() * (micro_batch / case.batch)).backward()
        adam.step()

    with setting.arithmetic():
        while not _fits(step) and micro_batch % 2 == 0:
            micro_batch //= 2
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        # Back to back, as in training, so that the host may run ahead of the device.
        repeats = max(1, round(case.timed_seconds / harness.wall_seconds(step)))
        seconds = harness.wall_seconds(partial(_repeat, step, repeats)) / repeats
    torch.compiler.reset()
    note = (
        {"note": "compiled whole" if case.compile_whole else "compiled by block"} if case.contender == "tuned" else {}
    )
    return {"img_s": case.batch / seconds, "micro_batch": micro_batch, **_peak_memory(), **note}


def _repeat(step: Callable[[], None], times: int) -> None:
    for _ in range(times):
        step()


def _fits(step: Callable[[], None]) -> bool:
    try:
        step()
        step()  # the first with Adam's state in memory
        return True
    except RuntimeError as error:
        if not any(words in str(error) for words in NO_MEMORY):
            raise
    harness.release_memory()
    return False


def _peak_memory() -> Row:
    return {"peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9} if ON_GPU else {}


def main() -> int:
    parser = harness.parser(__doc__)
    parts = ("headline", "transformer", "others")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="in128; in256-transformer; the rest")
    parser.add_argument("--contenders", nargs="+", metavar="NAME", help="only these")
    args = parser.parse_args()
    report = Report(args.json, args.budget)
    with tempfile.TemporaryDirectory() as scratch:
        groups = [
            [case for case in group if not args.contenders or case.contender in args.contenders]
            for part in args.parts
            for group in groups_of_cases(part, Path(scratch), args.rehearse, args.slow)
        ]
        if not any(groups):
            parser.error(f"no case here is one of {args.contenders}; see --help")
        for case, (row,) in measure_all(report, groups, args.slow):
            report.headline[case.figure] = row.get("img_s") or row["seconds"]
            report.add(preset=case.preset, contender=case.contender, batch=case.batch, **row)
    print(harness.table([{key: value for key, value in row.items() if key != "profile"} for row in report.rows]))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
