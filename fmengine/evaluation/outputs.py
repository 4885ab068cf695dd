"""Samples on disk: a grid picture, an .npz as ADM's evaluator reads it, or a folder of PNGs."""

import itertools
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fmengine.config import Config
from fmengine.data import Dataset
from fmengine.errors import FmengineError
from fmengine.evaluation.sampling import Drawn
from fmengine.files import is_taken, refuse_existing, replacing

_GAP = 2
_MOST_GRID_PIXELS = 2**26
_SMALLEST_GRID_SIDE = 512


def check_output(out: Path, config: Config, count: int, overwrite: bool) -> None:
    """Before any sampling, so that a refusal costs nothing."""
    suffix = out.suffix.lower()
    if suffix in (".png", ".npz"):
        if out.is_dir():
            raise FmengineError(f"{out} is a folder. Choose another name.")
        refuse_existing(out, overwrite)
    elif suffix[1:2].isalpha() and not out.is_dir():
        raise FmengineError(f"Cannot write {suffix} files. --out takes X.png, X.npz or a folder.")
    elif config.data.kind == "checkerboard":
        raise FmengineError("This model draws points, not images. --out takes X.png or X.npz.")
    elif is_taken(out):
        # Old files left among the new ones would be scored with them, so not even --overwrite allows it.
        raise FmengineError(f"{out} exists. A folder of samples must be new or empty.")
    if suffix == ".png" and count * math.prod(config.sample_shape[1:]) > _MOST_GRID_PIXELS:
        raise FmengineError(f"{count:,} samples are too many for one picture. Write an .npz or a folder.")


def write_samples(
    chunks: Iterable[Drawn], out: Path, named_after: Dataset | None = None, columns: int | None = None
) -> None:
    """`out` appears only when it is whole."""
    if out.suffix.lower() not in (".png", ".npz"):
        _write_folder(chunks, out, named_after)
        return
    with replacing(out) as draft:
        if out.suffix.lower() == ".npz":
            _write_npz(chunks, draft)
        elif (x := torch.cat([chunk.x for chunk in chunks])).ndim == 4:
            grid(x, columns).save(draft, format="PNG")
        else:
            from fmengine.evaluation.plots import plot_points

            plot_points(x, draft)


def grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """uint8 NHWC images side by side. A small grid is enlarged by a whole factor, so that it can be seen."""
    count, height, width, channels = images.shape
    columns = min(count, columns or math.ceil(math.sqrt(count)))
    rows, zoom = math.ceil(count / columns), max(1, min(4, _SMALLEST_GRID_SIDE // (columns * width)))
    down, across = height * zoom + _GAP, width * zoom + _GAP
    sheet = np.full((rows * down + _GAP, columns * across + _GAP, channels), 255, np.uint8)
    for place, image in enumerate(images.numpy()):
        top, left = place // columns * down + _GAP, place % columns * across + _GAP
        sheet[top : top + down - _GAP, left : left + across - _GAP] = image.repeat(zoom, 0).repeat(zoom, 1)
    return _picture(sheet)


def grid_columns(config: Config, count: int) -> int | None:
    """A column for each class, where that makes a sensible picture."""
    classes = config.model.num_classes
    return classes if classes and classes <= count <= 2 * classes**2 and classes <= 20 else None


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _write_npz(chunks: Iterable[Drawn], file: Path) -> None:
    """The array's header needs the final count, so the pixels wait in a temporary file and not in memory."""
    count, labels = 0, []
    with tempfile.TemporaryFile(dir=file.parent) as spool, zipfile.ZipFile(file, "w") as archive:
        for chunk in chunks:
            spool.write(chunk.x.numpy().tobytes())
            count += len(chunk.x)
            labels += [] if chunk.labels is None else chunk.labels.tolist()
        header = np.lib.format.header_data_from_array_1_0(chunk.x.numpy()) | {"shape": (count, *chunk.x.shape[1:])}
        with archive.open("arr_0.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            spool.seek(0)
            shutil.copyfileobj(spool, member)
        if labels:
            with archive.open("arr_1.npy", "w") as member:
                np.save(member, np.array(labels, np.int64))


def _write_folder(chunks: Iterable[Drawn], out: Path, named_after: Dataset | None) -> None:
    with replacing(out.resolve()) as draft:
        draft.mkdir()
        for chunk in chunks:
            for index, image in zip(chunk.indices.tolist(), chunk.x.numpy(), strict=True):
                source = named_after.name(index) if named_after else None
                file = _unused(draft / (source or f"{index:06d}.png"))
                file.parent.mkdir(parents=True, exist_ok=True)
                _picture(image).save(file, format="PNG")


def _unused(source: Path) -> Path:
    """a.jpg and a.png both want to be a.png."""
    numbered = (source.with_name(f"{source.stem}-{number}.png") for number in itertools.count(2))
    return next(file for file in itertools.chain([source.with_suffix(".png")], numbered) if not file.exists())
