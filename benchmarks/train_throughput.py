"""Training speed: the step that `fmengine train` takes, beside torchcfm's U-Net in a plain loop.

ours    DeepSpeed, the loss and its noise, Adam and the EMA, on uint8 images already on the device
stock   torchcfm's network as shipped, under autocast, with torch's default Adam and no EMA
eager   the same in channels-last memory, with SDPA and fused Adam
tuned   `eager` under torch.compile; for in128, and on a CPU, only with --slow
"""

import gc
import itertools
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec

import psutil
import torch

import harness
import peers
from fmengine.config import Config, load_config
from fmengine.data import Batch
from fmengine.ranks import Ranks
from fmengine.training import Stepper, choose_layout, connected, count_workload
from fmengine.training.engine import tuned_backends
from fmengine.training.plan import make_plan
from fmengine.training.run import initial_network
from harness import DEVICE, Report, Row

ON_GPU = DEVICE.type == "cuda"
PAPER_BATCH_A_GPU = {"in128": 48, "in64": 128, "in32": 256, "cifar10": 128}
TIMED_SECONDS = 3.0
PROFILE_LENGTH = 20

Step = Callable[[], object]


@dataclass(frozen=True)
class Case:
    preset: str
    contender: str
    batch: int

    @property
    def config(self) -> Config:
        precision = "fp8" if self.contender == "fp8" else "auto"
        return load_config(self.preset, [f"train.batch_size={self.batch}", f"precision={precision}"])


def cases(rehearse: bool, slow: bool) -> list[Case]:
    """The most wanted first, since the budget may end the list early."""
    if rehearse or not ON_GPU:
        contenders = ["ours", "stock", "eager", *["tuned"] * slow]
        return [Case("tiny", contender, 2 if rehearse else 64) for contender in contenders]
    smaller = list(PAPER_BATCH_A_GPU)[1:]
    hopper = torch.cuda.get_device_capability() >= (9, 0)
    order = [("in128", name) for name in ["ours", "stock", "eager", *["fp8"] * hopper, *["tuned"] * slow]]
    order += itertools.product(smaller, ["ours", "stock"])
    compared = [Case(preset, contender, PAPER_BATCH_A_GPU[preset]) for preset, contender in order]
    compiled = [Case(preset, "tuned", PAPER_BATCH_A_GPU[preset]) for preset in reversed(smaller)]
    return [*compared, Case("in128", "accumulated", 1536), *compiled]


@contextmanager
def our_step(case: Case, ranks: Ranks) -> Iterator[tuple[Step, int]]:
    config = case.config
    layout = choose_layout(config, count_workload(config, DEVICE), ranks)
    channels, height, width = config.sample_shape
    images = torch.randint(256, (layout.micro_batch, height, width, channels), dtype=torch.uint8, device=DEVICE)
    places = torch.arange(case.batch, device=DEVICE).split(layout.micro_batch)
    steps = itertools.count()

    def step() -> None:
        number = next(steps)
        if not stepper((Batch(images, None, indices, number) for indices in places), number).applied:
            raise RuntimeError("the loss is not finite, so the optimiser did not run")

    with closing(Stepper(config, initial_network(config), layout, ranks)) as stepper:
        yield step, layout.micro_batch


@contextmanager
def peer_step(case: Case, ranks: Ranks) -> Iterator[tuple[Step, int]]:
    """At the largest micro-batch, by halves, that it has the memory for."""
    stock = case.contender == "stock"
    with DEVICE:
        network = (peers.stock_unet if stock else peers.tuned_unet)(case.config)
    forward: Callable[..., torch.Tensor] = network
    if case.contender == "tuned":
        # Dynamo takes every preset for the same code. It would compile the second for dynamic shapes, which is slower.
        torch.compiler.reset()
        forward = torch.compile(network, dynamic=False)
    adam = torch.optim.Adam(network.parameters(), lr=1e-4, fused=None if stock else True)
    images = torch.rand(case.batch, *case.config.sample_shape, device=DEVICE) * 2 - 1
    images = images if stock else images.contiguous(memory_format=torch.channels_last)
    micro_batch = case.batch

    def step() -> None:
        adam.zero_grad()
        for x1 in images.split(micro_batch):
            x0, t = torch.randn_like(x1), torch.rand(len(x1), device=DEVICE)
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                velocity = forward(t, torch.lerp(x0, x1, t.view(-1, 1, 1, 1)))
            ((velocity.float() - (x1 - x0)).square().mean() * (micro_batch / case.batch)).backward()
        adam.step()

    while ON_GPU and micro_batch % 2 == 0 and not _fits(step):
        micro_batch //= 2
    yield step, micro_batch


def _fits(step: Step) -> bool:
    with suppress(torch.OutOfMemoryError):
        step()
        step()  # the first with Adam's state in memory
        return True
    _release_memory()
    return False


def _release_memory() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def measure(case: Case, ranks: Ranks, timed_seconds: float, began: float) -> Row:
    ours = case.contender in ("ours", "fp8", "accumulated")
    with tuned_backends(case.config), (our_step if ours else peer_step)(case, ranks) as (step, micro_batch):
        harness.wall_seconds(step)
        row: Row = {"micro_batch": micro_batch, "start_up_s": time.time() - began}
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()  # cuDNN's trials take what workspace they can get
        # Back to back, as in training, so that the host may run ahead of the device.
        repeats = max(1, round(timed_seconds / harness.wall_seconds(step)))
        seconds = harness.wall_seconds(lambda: [step() for _ in range(repeats)]) / repeats
        row["img_s"] = case.batch / seconds
        if ON_GPU:
            row["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
            row["share_of_h100_floor"] = row["img_s"] / make_plan(case.config).h100_images_per_second_ceiling
        if case.contender in ("ours", "fp8"):
            row |= profile(step, seconds)
    return row


def profile(step: Step, step_seconds: float) -> Row:
    """One step by kernel, or on a CPU by op. A device that is not busy throughout is waiting for the host."""
    activity = torch.profiler.ProfilerActivity.CUDA if ON_GPU else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        harness.wall_seconds(step)
    kernels = [
        {"name": event.key, "calls": event.count, "ms": microseconds / 1e3}
        for event in profiler.key_averages()
        if (microseconds := event.self_device_time_total if ON_GPU else event.self_cpu_time_total)
    ]
    kernels.sort(key=lambda kernel: -kernel["ms"])
    busy = {"device_busy": sum(kernel["ms"] for kernel in kernels) / 1e3 / step_seconds} if ON_GPU else {}
    return busy | {"profile": kernels[:PROFILE_LENGTH]}


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report = Report(args.json, args.budget)
    began = psutil.Process().create_time()  # the first case's start-up includes the imports, as a user's does
    with connected() as ranks:
        for case in cases(args.rehearse, args.slow):
            if report.seconds_left <= 0:
                row: Row = {"note": "out of time"}
            elif case.contender in ("stock", "eager", "tuned") and not find_spec("torchcfm"):
                row = {"note": "torchcfm is not installed"}
            else:
                row = _attempt(case, ranks, 0 if args.rehearse else TIMED_SECONDS, began)
            if "img_s" in row:
                report.headline[f"{case.preset}_train_img_s_{case.contender}"] = row["img_s"]
                if case.contender == "ours":
                    report.headline[f"{case.preset}_start_up_s"] = row["start_up_s"]
            report.add(**vars(case), **row)
            _release_memory()
            began = time.time()
    print(harness.table([{key: value for key, value in row.items() if key != "profile"} for row in report.rows]))
    if failed := sum("error" in row for row in report.rows):
        raise SystemExit(f"{failed} of {len(report.rows)} cases failed.")


def _attempt(case: Case, ranks: Ranks, timed_seconds: float, began: float) -> Row:
    try:
        return measure(case, ranks, timed_seconds, began)
    except Exception as error:  # one contender's failure must not cost the others their turn
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}


if __name__ == "__main__":
    main()
