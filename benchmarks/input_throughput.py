"""Images a second from JPEG files to a batch on the device: our DALI pipeline beside torchvision's DataLoader.

Every loader shuffles, decodes, crops the centre square, resizes it by antialiased bicubic and flips half.
"""

import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, io
from torchvision.transforms import v2

import harness
import jpegs
from fmengine.data import dali, open_dataset, prepare, training_batches

CORES = len(os.sched_getaffinity(0))
BICUBIC = v2.InterpolationMode.BICUBIC

Batches = Generator[Tensor, None, None]


def ours(path: Path, size: int, batch_size: int) -> Batches:
    dataset = open_dataset(path, size)
    with training_batches(dataset, seed=0, batch_size=batch_size, flip=True, device=harness.DEVICE) as batches:
        yield from (batch.x for batch in batches)


def load_with_pillow(size: int, path: str) -> Tensor:
    image = Image.open(path).convert("RGB")
    return v2.functional.pil_to_tensor(_crop_and_resize(image, min(image.size), size))


def load_with_torchvision(size: int, path: str) -> Tensor:
    """The quickest way: no Pillow, and uint8 channels-last throughout, for the SIMD resize."""
    image = io.decode_image(path, io.ImageReadMode.RGB)
    return _crop_and_resize(image, min(image.shape[1:]), size)


def _crop_and_resize(image: Any, side: int, size: int) -> Any:
    return v2.functional.resize(v2.functional.center_crop(image, [side, side]), [size, size], BICUBIC, antialias=True)


def dataloader(load: Callable[[int, str], Tensor], workers: int, path: Path, size: int, batch_size: int) -> Batches:
    dataset = datasets.ImageFolder(path, v2.RandomHorizontalFlip(), loader=partial(load, size))
    endless = RandomSampler(dataset, num_samples=2**40)  # no pause between epochs
    pin = harness.DEVICE.type == "cuda"
    for images, _ in DataLoader(dataset, batch_size, sampler=endless, num_workers=workers, pin_memory=pin):
        yield images.to(harness.DEVICE, non_blocking=True)


PEERS = (
    ("decode_image", load_with_torchvision, min(CORES, 16)),
    ("decode_image, twice the workers", load_with_torchvision, min(2 * CORES, 32)),
    ("Pillow", load_with_pillow, min(CORES, 16)),
)


def images_per_second(batches: Batches, seconds: float, burst: int) -> float:
    """Workers finish about together, so both the warm-up and the timed part are whole bursts of batches."""
    count = 0

    def consume(seconds: float) -> None:
        nonlocal count
        count, end = 0, time.perf_counter() + seconds
        while not count or time.perf_counter() < end:
            count += sum(len(next(batches)) for _ in range(burst))

    with closing(batches):
        consume(0)
        consume(seconds / 4)  # empties the queue that filled during the start
        elapsed = harness.wall_seconds(partial(consume, seconds))
    return count / elapsed


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--data", type=Path, help="JPEGs in class folders; by default some are found or made")
    flags.add_argument("--size", type=int, default=128)
    arguments = flags.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    report = harness.Report(arguments.json, arguments.budget)
    rounds, seconds, batch_size = (1, 0.1, 4) if arguments.rehearse else (3, 1.2, 64)
    with tempfile.TemporaryDirectory() as scratch:
        folder, about = (arguments.data, "your files") if arguments.data else jpegs.find_or_make(Path(scratch))
        loaders: dict[str, tuple[Callable[[int, int], Batches], int]] = {
            "fmengine": (partial(ours, folder), open_dataset(folder, arguments.size).threads),
        }
        for name, load, workers in PEERS[: 1 if arguments.rehearse else None]:
            loaders[f"DataLoader, {name}"] = (partial(dataloader, load, workers, folder), workers)
        if not arguments.data:  # a copy of the user's own set could be very large
            prepared = prepare(folder, Path(scratch) / "prepared", arguments.size).out
            loaders["fmengine, prepared"] = (partial(ours, prepared), 1)
        rates: dict[str, list[float]] = {name: [] for name in loaders}
        for _ in range(rounds):  # in turns, so that a busy moment harms all alike
            for name, (loader, threads) in loaders.items():
                if report.seconds_left > 4 * seconds or not report.rows:
                    rates[name].append(images_per_second(loader(arguments.size, batch_size), seconds, threads))
            record(report, rates, {name: threads for name, (_, threads) in loaders.items()})
    decoder = "DALI" if dali.is_installed() else "Pillow, as DALI is not installed"
    print(f"{about} to {arguments.size} px on {harness.DEVICE}, {CORES} cores; ours decodes with {decoder}")
    print(harness.table(report.rows))


def record(report: harness.Report, rates: dict[str, list[float]], workers: dict[str, int]) -> None:
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best_peer = max(rate for name, rate in medians.items() if name.startswith("DataLoader"))
    report.rows = [
        {"loader": name, "workers": workers[name], "img_s": rate, "vs_best_dataloader": rate / best_peer}
        for name, rate in medians.items()
    ]
    report.headline = {"input_img_s_ours": medians["fmengine"], "input_img_s_dataloader": best_peer}
    report.save()


if __name__ == "__main__":
    main()
