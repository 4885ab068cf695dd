"""Plain JPEGs through DALI: nvJPEG and its GPU resize on a GPU, libjpeg-turbo on a CPU."""

import ctypes
import importlib.util
import io
import os
import queue
import re
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmengine.data.decode import MOST_PIXELS, ImageFile, orientation, profile_of
from fmengine.errors import FmengineError
from fmengine.resize import centre_crop, fit

_building = threading.Lock()  # the first build imports DALI and loads its codecs
# A forked child, such as a DataLoader's worker, lacks a pipeline's threads, and would wait for ever if it freed one.
_pipelines: weakref.WeakSet[Any] = weakref.WeakSet()
_kept_by_child: list[Any] = []
os.register_at_fork(before=lambda: _kept_by_child.extend(_pipelines), after_in_parent=_kept_by_child.clear)

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # the others are stuffing and restarts within a scan
_END = 0xD9
_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive, all Huffman-coded
_USUAL_MARKERS = frozenset([*_FRAMES, 0xC4, 0xDA, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)])  # tables, scans, remarks
_METADATA = (0xE1, 0xE2, 0xEE)  # EXIF and XMP, a colour profile, and Adobe's colour transform
_FRAME = struct.Struct(">2xBHHB9s")  # depth, height, width, and the components, each of which begins with its name


class Jpeg(NamedTuple):
    data: bytes
    width: int
    height: int
    channels: int
    profile: bytes | None = None


def plain_jpeg(data: bytes) -> Jpeg | None:
    """The file if all decoders agree on it: a whole, upright, 8-bit JPEG in grey or YCbCr.

    Pillow reads a header slowly and with the GIL held, so it is asked only about metadata, which most files lack.
    """
    segments = _segments(data)
    frames = [data[start : start + _FRAME.size] for marker, start in segments if marker in _FRAMES]
    if len(frames) != 1 or len(frames[0]) < _FRAME.size:
        return None
    bits, height, width, channels, components = _FRAME.unpack(frames[0])
    if bits != 8 or channels not in (1, 3) or components[::3] == b"RGB" or not 0 < width * height <= MOST_PIXELS:
        return None
    if not any(marker in _METADATA for marker, _ in segments):
        return Jpeg(data, width, height, channels)
    header = ImageFile(io.BytesIO(data)).image
    is_plain = orientation(header) == 1 and header.info.get("adobe_transform", 1) == 1  # Adobe's 1 is YCbCr
    return Jpeg(data, width, height, channels, profile_of(header)) if is_plain else None


def _segments(data: bytes) -> list[tuple[int, int]]:
    """Each one's marker and where it begins, or nothing unless this is a whole JPEG of the usual kind.

    Some decoders paint a missing or garbled part grey where others fail. Pillow stops reading at the first scan, and
    no library tells what follows short of decoding it.
    """
    if not data.startswith(b"\xff\xd8\xff"):
        return []
    segments, position = [], 2
    while (marker := _MARKER.search(data, position)) and marker[0][1] in _USUAL_MARKERS:
        segments.append((marker[0][1], start := marker.end()))
        position = start + int.from_bytes(data[start : start + 2], "big")
    return segments if marker and marker[0][1] == _END else []


def is_installed() -> bool:
    return importlib.util.find_spec("nvidia") is not None and importlib.util.find_spec("nvidia.dali") is not None


def broken(error: Exception) -> FmengineError:
    return FmengineError(
        f"DALI does not work here: {' '.join(str(error).split())[-400:]}\nInstall the build for this driver's CUDA "
        "(nvidia-dali-cuda120 or nvidia-dali-cuda130), or uninstall it to decode with Pillow."
    )


class DecodeFailed(Exception):
    """DALI fails a whole batch for one file, and does not say which."""


class JpegDecoder:
    """Decodes only the centre crop of each file. Safe to call from `threads` threads at once."""

    def __init__(self, shape: tuple[int, ...], device: torch.device, threads: int) -> None:
        self._shape, self._device = shape, device
        on_gpu = device.type == "cuda"
        # A GPU has one pipeline with large batches. On a CPU each thread has its own, with batches that stay in
        # cache until they are resized.
        self.most_images, self.most_pixels = (256, 2**27) if on_gpu else (32, 2**22)
        self._threads_each = min(threads, 8) if on_gpu else 1
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(1 if on_gpu else threads):
            self._idle.put(None)  # built when first needed
        # DALI's CPU resize takes as long as the decoding; torch's, with the same filter, a fifth of that.
        self.resizes_in_dali = on_gpu

    def decode(self, jpegs: Sequence[Jpeg]) -> Tensor:
        """uint8 NHWC on the device, ready in the order of the current stream."""
        boxes = np.array([centre_crop(jpeg.width, jpeg.height, self._shape[1:]) for jpeg in jpegs], np.int32)
        pipeline = self._idle.get()
        try:
            pipeline = pipeline or self._build()
            try:
                # This waits for DALI's own streams, in a worker thread and with the GIL released.
                (images,) = pipeline.run(
                    encoded=[np.frombuffer(jpeg.data, np.uint8) for jpeg in jpegs],
                    corner=np.ascontiguousarray(boxes[:, :2]),
                    extent=np.ascontiguousarray(boxes[:, 2:]),
                )
            except (RuntimeError, ValueError, IndexError) as error:
                pipeline = None  # an error leaves it unusable
                raise DecodeFailed(str(error)) from None
            if self.resizes_in_dali:
                return self._copy_out(images)
            return torch.from_numpy(np.concatenate([fit(np.asarray(image)[None], self._shape) for image in images]))
        finally:
            self._idle.put(pipeline)

    def _build(self) -> Any:
        try:
            with _building:
                return self._define()
        except (ImportError, RuntimeError) as error:
            raise broken(error) from None

    def _define(self) -> Any:
        from nvidia.dali import Pipeline, fn, types

        on_gpu = self._device.type == "cuda"
        channels, *size = self._shape
        gpu = self._device.index if on_gpu else None
        pipeline = Pipeline(self.most_images, self._threads_each, gpu, prefetch_queue_depth=1)
        with pipeline:
            images = fn.decoders.image_slice(
                fn.external_source(name="encoded", dtype=types.UINT8, ndim=1),
                start=fn.external_source(name="corner", dtype=types.INT32, ndim=1),
                shape=fn.external_source(name="extent", dtype=types.INT32, ndim=1),
                axis_names="WH",
                device="mixed" if on_gpu else "cpu",
                output_type=types.RGB if channels == 3 else types.GRAY,
                adjust_orientation=False,
                jpeg_fancy_upsampling=True,  # the CPU decoders' chroma filter
                affine=False,  # or the ranks of one machine would pin their threads to the same cores
            )
            if self.resizes_in_dali:
                images = fn.resize(images, size=size, interp_type=types.INTERP_CUBIC, antialias=True)
            pipeline.set_outputs(images)
        pipeline.build()
        _pipelines.add(pipeline)
        return pipeline

    def _copy_out(self, images: Any) -> Tensor:
        channels, height, width = self._shape
        x = torch.empty((len(images), height, width, channels), dtype=torch.uint8, device=self._device)
        target = ctypes.c_void_p(x.data_ptr())
        if x.is_cuda:
            # On the stream that allocated x, and finished before DALI may use its buffer again.
            stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
            images.copy_to_external(target, stream, non_blocking=False)
        else:
            images.copy_to_external(target)
        return x
