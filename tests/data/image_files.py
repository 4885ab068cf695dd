"""Pictures and folders for the data tests, and Pillow's crop and resize as their oracle."""

import importlib.util
import io
import itertools
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from fmengine.data import read_batches, training_batches

needs_dali = pytest.mark.skipif(
    not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")), reason="needs DALI"
)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def picture(seed=0, width=61, height=40):
    """Smooth enough to survive JPEG, with no symmetry to hide a turn or a flip."""
    return Image.fromarray(noise(5, 6, 3, seed=seed)).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **({"quality": 95} if format.upper() == "JPEG" else {}) | options)
    return buffer.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def photographs(folder, count, classes=2):
    return write(folder, {f"class{i * classes // count}/{i:04}.jpg": encoded(picture(i)) for i in range(count)})


def pillow_fit(image, size, mode="RGB"):
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = image.convert(mode).crop((left, top, left + side, top + side))
    return np.atleast_3d(square.resize((size, size), Image.Resampling.BICUBIC))


def error(first, second):
    """Mean difference in grey levels."""
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()


def read_all(dataset, batch_size=32, device="cpu"):
    return (
        torch.cat([batch.x for batch in read_batches(dataset, range(len(dataset)), batch_size, device)]).cpu().numpy()
    )


def global_batches(dataset, steps, batch_size, world_size=1, micro_batch=None, **options):
    """Each step's images, labels and skipped names, put together from every rank's micro-batches."""
    options = {"seed": 3, "batch_size": batch_size, "micro_batch": micro_batch, "world_size": world_size} | options
    count = steps * batch_size // world_size // (micro_batch or batch_size // world_size)
    parts = []
    for rank in range(world_size):
        with training_batches(dataset, rank=rank, **options) as batches:
            parts += itertools.islice(batches, count)
    parts.sort(key=lambda part: (part.step, int(part.indices[0])))
    assert torch.cat([part.indices for part in parts]).tolist() == [*range(batch_size)] * steps
    labels = None if parts[0].labels is None else torch.cat([part.labels for part in parts]).tolist()
    skipped = [(part.step, name) for part in parts for name in part.skipped]
    return torch.cat([part.x for part in parts]).cpu().numpy(), labels, skipped


def png_16(values):
    """Written from the PNG specification, since Pillow cannot save 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()
