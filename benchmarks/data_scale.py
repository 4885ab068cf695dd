"""Time and peak memory of starting on a large image folder, and of `prepare`, each in a fresh process.

The folders are hard links to a few JPEGs, made under the temporary folder and removed after, so their contents come
from the page cache. --slow uses ImageNet's 1,281,167 files.
"""

import multiprocessing
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import jpegs
from fmengine.data import open_dataset, prepare, training_batches

SIZE = 128
FILES_A_CLASS = 1282


def link_folder(folder: Path, originals: list[Path], count: int) -> None:
    for number in range(count):
        name = f"n{number // FILES_A_CLASS:08d}"
        if number % FILES_A_CLASS == 0:
            (folder / name).mkdir(parents=True)
        os.link(originals[number % len(originals)], f"{folder}/{name}/{name}_{number}.JPEG")


def start(folder: Path) -> None:
    """All that training does with the data before its first step."""
    dataset = open_dataset(folder, SIZE)
    assert dataset.fingerprint
    with training_batches(dataset, seed=0, batch_size=16, flip=True, device=harness.DEVICE) as batches:
        next(batches)


def run_prepare(folder: Path) -> None:
    prepare(folder, folder.with_name(f"{folder.name}-prepared"), SIZE)


def measure(work: Callable[[Path], None], folder: Path) -> dict[str, float]:
    began = time.perf_counter()
    work(folder)
    seconds = time.perf_counter() - began
    # Unlike ru_maxrss, this peak is not inherited from the parent.
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"seconds": seconds, "peak_mb": int(peak_kib) * 1024 / 1e6}


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    report = harness.Report(arguments.json, arguments.budget)
    cases = [(start, 64), (start, 1_281_167 if arguments.slow else 128_000), (run_prepare, 2000), (run_prepare, 20_000)]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        copies = shutil.copytree(jpegs.find_or_make(scratch)[0], scratch / "originals", copy_function=shutil.copyfile)
        originals = sorted(file for file in copies.rglob("*") if file.is_file())
        for work, count in [(run_prepare, 16)] if arguments.rehearse else cases:
            if report.seconds_left > 0:
                link_folder(scratch / str(count), originals, count)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    result = process.submit(measure, work, scratch / str(count)).result()
                report.add(task="start" if work is start else "prepare", files=count, **result)
    print(harness.table(report.rows))


if __name__ == "__main__":
    main()
