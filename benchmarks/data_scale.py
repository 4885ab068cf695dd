"""Time and peak memory of reading the same JPEGs from a folder, a zip, tar shards and parquet, each in a fresh process.

`epoch` is what training does: open, fingerprint, and read every image once in shuffled order. `start` stops after the
first batch, on a large folder; --slow gives it ImageNet's 1,281,167 files. Each case begins with an empty fmengine
cache. The sources repeat a few JPEGs and are made under the temporary folder, so they come from the page cache.
"""

import io
import itertools
import json
import multiprocessing
import os
import re
import shutil
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import harness
import jpegs
from fmengine.data import open_dataset, prepare, training_batches

SIZE = 128
BATCH = 50
FILES_A_CLASS = 1282
IMAGES_A_SHARD = 1000

Files = list[tuple[str, Path]]
"""Each image's name, under its class folder, and the original that it repeats."""


def class_of(number: int) -> str:
    return f"n{number // FILES_A_CLASS:08d}"


def name_files(originals: list[Path], count: int) -> Files:
    return [(f"{class_of(i)}/{class_of(i)}_{i:07}.JPEG", originals[i % len(originals)]) for i in range(count)]


def shards(files: Files) -> Iterator[tuple[int, list[tuple[int, Path]]]]:
    numbered = [(number, original) for number, (_, original) in enumerate(files)]
    return enumerate(numbered[first : first + IMAGES_A_SHARD] for first in range(0, len(files), IMAGES_A_SHARD))


def link_folder(folder: Path, files: Files) -> Path:
    for number, (name, original) in enumerate(files):
        if number % FILES_A_CLASS == 0:
            (folder / class_of(number)).mkdir()
        os.link(original, f"{folder}/{name}")
    return folder


def write_zip(compression: int, folder: Path, files: Files) -> Path:
    with zipfile.ZipFile(folder / "images.zip", "w", compression, compresslevel=1) as archive:
        for name, original in files:
            archive.writestr(name, original.read_bytes())
    return folder / "images.zip"


def write_tars(folder: Path, files: Files) -> Path:
    """As WebDataset's writer does, whose fractional times give each member a second header."""
    for shard, images in shards(files):
        with tarfile.open(folder / f"train-{shard:06}.tar", "w") as archive:
            for number, original in images:
                for field, data in (("cls", b"%d" % (number // FILES_A_CLASS)), ("jpg", original.read_bytes())):
                    member = tarfile.TarInfo(f"{number:08}.{field}")
                    member.size, member.mtime = len(data), time.time()
                    archive.addfile(member, io.BytesIO(data))
    return folder


def write_parquet(folder: Path, files: Files) -> Path:
    """With Hugging Face's schema and 100 rows a group. A dictionary would store the repeated images only once."""
    import pyarrow
    from pyarrow import parquet

    names = [class_of(number) for number in range(0, len(files), FILES_A_CLASS)]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})}
    for shard, images in shards(files):
        columns = {
            "image": [{"bytes": original.read_bytes(), "path": original.name} for _, original in images],
            "label": [number // FILES_A_CLASS for number, _ in images],
        }
        table = pyarrow.table(columns, metadata=metadata)
        parquet.write_table(table, folder / f"train-{shard:05}.parquet", row_group_size=100, use_dictionary=False)
    return folder


SOURCES: dict[str, Callable[[Path, Files], Path]] = {
    "folder": link_folder,
    "zip": partial(write_zip, zipfile.ZIP_STORED),
    "deflated zip": partial(write_zip, zipfile.ZIP_DEFLATED),
    "tar": write_tars,
    "parquet": write_parquet,
}


def train_on(source: Path, _: Path, most_batches: int | None = None) -> None:
    dataset = open_dataset(source, SIZE)
    assert dataset.fingerprint
    with training_batches(dataset, seed=0, batch_size=BATCH, flip=True, device=harness.DEVICE) as batches:
        for _batch in itertools.islice(batches, most_batches or max(len(dataset) // BATCH, 1)):
            pass


def run_prepare(source: Path, scratch: Path) -> None:
    prepare(source, scratch / "prepared", SIZE)


TASKS: dict[str, Callable[[Path, Path], None]] = {
    "start": partial(train_on, most_batches=1),
    "epoch": train_on,
    "prepare": run_prepare,
}


def measure(task: str, source: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FMENGINE_CACHE"] = scratch
        began, cpu_began = time.perf_counter(), time.process_time()
        TASKS[task](source, Path(scratch))
        seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    # Unlike ru_maxrss, this peak is not inherited from the parent.
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_mb": int(peak_kib) * 1024 / 1e6}


def compare(report: harness.Report, task: str, count: int, sources: dict[str, Path], together: bool) -> None:
    """The first source is the folder."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(sources) if together else 1, spawn, max_tasks_per_child=1) as processes:
        results = list(processes.map(partial(measure, task), sources.values()))
    for kind, result in zip(sources, results, strict=True):
        clock = "cpu_seconds" if together else "seconds"
        report.add(task=task, source=kind, files=count, **result, speed_vs_folder=results[0][clock] / result[clock])


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--counts", type=int, nargs="+", default=[2000, 20_000], help="of images in each source")
    flags.add_argument(
        "--together", action="store_true", help="on a busy machine: read all sources at once, and compare CPU time"
    )
    arguments = flags.parse_args()
    report = harness.Report(arguments.json, arguments.budget)
    cases = [([*SOURCES], count, ["epoch", "prepare"]) for count in arguments.counts]
    cases += [(["folder"], count, ["start"]) for count in (64, 1_281_167 if arguments.slow else 128_000)]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        copies = shutil.copytree(jpegs.find_or_make(scratch)[0], scratch / "originals", copy_function=shutil.copyfile)
        originals = sorted(file for file in copies.rglob("*") if file.is_file())
        for kinds, count, tasks in [(["folder"], 16, ["prepare"])] if arguments.rehearse else cases:
            if report.seconds_left <= 0:
                break
            with tempfile.TemporaryDirectory(dir=scratch) as case:
                files = name_files(originals, count)
                sources = {kind: SOURCES[kind](Path(tempfile.mkdtemp(dir=case)), files) for kind in kinds}
                for task in tasks:
                    compare(report, task, count, sources, arguments.together)
    print(harness.table(report.rows))


if __name__ == "__main__":
    main()
