"""Samples on disk: a picture, an .npz as ADM's evaluator reads it, or a folder with a file for each."""

import itertools
import json
import math
import re
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from fmengine.errors import FmengineError
from fmengine.evaluation.sampler import Drawn, Sampler
from fmengine.files import is_taken, refuse_existing, replacing
from fmengine.flow import Space

_MOST_DRAWN_VALUES = 3 * 2**26


def check_output(out: Path, space: Space, count: int, overwrite: bool) -> None:
    """Before any sampling, so that a refusal costs nothing."""
    suffix = out.suffix.lower()
    if suffix in (".png", ".npz"):
        if out.is_dir():
            raise FmengineError(f"{out} is a folder. Choose another name.")
        refuse_existing(out, overwrite)
    elif suffix[1:2].isalpha() and not out.is_dir():
        raise FmengineError(f"Cannot write {suffix} files. --out takes X.png, X.npz or a folder.")
    elif not space.file_suffix:
        raise FmengineError(f"This model draws {space.name}, not images. --out takes X.png or X.npz.")
    elif is_taken(out):
        # Old files left among the new ones would be scored with them, so not even --overwrite allows it.
        raise FmengineError(f"{out} exists. A folder of samples must be new or empty.")
    if suffix == ".png" and count * math.prod(space.decoded_shape) > _MOST_DRAWN_VALUES:
        raise FmengineError(f"{count:,} samples are too many for one picture. Write an .npz or a folder.")


def write_samples(chunks: Iterable[Drawn], out: Path, sampler: Sampler) -> None:
    """`out` appears only when it is whole."""
    write = {".png": _write_picture, ".npz": _write_npz}.get(out.suffix.lower(), _write_folder)
    with replacing(out) as draft:
        write(chunks, draft, sampler)


def _class_names(chunk: Drawn, sampler: Sampler) -> list[str]:
    return [] if chunk.labels is None else [*map(sampler.field.condition.name, chunk.labels.tolist())]


def _write_picture(chunks: Iterable[Drawn], file: Path, sampler: Sampler) -> None:
    chunks = list(chunks)
    captions = [name for chunk in chunks for name in _class_names(chunk, sampler)]
    sampler.field.space.draw(torch.cat([chunk.x for chunk in chunks]), file, captions)


def _write_npz(chunks: Iterable[Drawn], file: Path, sampler: Sampler) -> None:
    """The array's header needs the final count, so the values wait in a temporary file and not in memory."""
    count, labels, densities = 0, [], []
    with tempfile.TemporaryFile(dir=file.parent) as spool, zipfile.ZipFile(file, "w") as archive:
        for chunk in chunks:
            values = sampler.field.space.as_saved(chunk.x)
            spool.write(values.tobytes())
            count += len(values)
            labels += [] if chunk.labels is None else chunk.labels.tolist()
            densities += [] if chunk.log_prob is None else chunk.log_prob.tolist()
        header = {"descr": values.dtype.str, "fortran_order": False, "shape": (count, *values.shape[1:])}
        with archive.open("arr_0.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            spool.seek(0)
            shutil.copyfileobj(spool, member)
        condition = sampler.field.condition
        beside = {"arr_1": np.array(labels, np.int64)} if labels else {}
        beside |= {"log_prob": np.array(densities)} if densities else {}
        if any(name != str(label) for name, label in condition.classes.items()):
            beside["class_names"] = np.array([*map(condition.name, range(max(condition.turns(None)) + 1))])
        for key, array in beside.items():
            with archive.open(f"{key}.npy", "w") as member:
                np.save(member, array)


def _write_folder(chunks: Iterable[Drawn], folder: Path, sampler: Sampler) -> None:
    """Files are named after their conditions' files. Classes go into dataset.json, as in EDM's data sets."""
    space, given, labels = sampler.field.space, sampler.given, []
    tries: Counter[Path] = Counter()
    folder.mkdir()
    for chunk in chunks:
        for index, one, name in itertools.zip_longest(chunk.indices.tolist(), chunk.x, _class_names(chunk, sampler)):
            source = given.name(index % len(given)) if given else None
            file = _unused(folder / _inside(source or f"{index:06d}"), str(space.file_suffix), tries)
            file.parent.mkdir(parents=True, exist_ok=True)
            space.save(one, file)
            labels += [] if name is None else [[file.name, int(name) if name.isdecimal() else name]]
    if labels:
        (folder / "dataset.json").write_text(json.dumps({"made_by": "fmengine", "labels": labels}))


def _inside(name: str) -> Path:
    """An archive's member may be called /a.png or ../a.png, and a row or a page a.tif#7."""
    name = re.sub(r"(\.\w+)#(\d+)$", lambda found: f"-{int(found[2]):06d}{found[1]}", name)
    return Path(*(part for part in name.split("/") if part != ".."))


def _unused(source: Path, suffix: str, tries: Counter[Path]) -> Path:
    """a.jpg and a.png both want to be a.png, as does each further sample of theirs. `tries` has the last number."""
    file = wanted = source.with_suffix(suffix)
    while file.exists():
        tries[wanted] += 1
        file = wanted.with_stem(f"{wanted.stem}-{tries[wanted] + 1}")
    return file
