"""A data set of encoded images, wherever they are kept: what depth and shape it has, and how a batch is decoded."""

import contextlib
import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmengine.data import dali
from fmengine.data.arrays import shape_asked
from fmengine.data.dataset import PIXELS, Dataset, Reader, ReadRequest, Rows, are_few, put_rows, spread, upload
from fmengine.data.decode import (
    TIFF_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    Decoded,
    Frame,
    Header,
    ImageFile,
    Unreadable,
    tiff_frames,
    to_srgb,
)
from fmengine.data.folder import FILES_HASHED, ImageFiles
from fmengine.errors import FmengineError
from fmengine.resize import can_convert, fit

log = logging.getLogger(__name__)

_FILES_PROBED = 256
_STACKS_HASHED = 8
_LEAD_THAT_ENDS_THE_PROBE = 16
_DEEP_FILES_A_STRAY = 10
_REFUSALS_BEFORE_BLAMING_DALI = 16


class _Storage(NamedTuple):
    """What the files have in common, when they are not 8-bit pictures."""

    dtype: np.dtype
    channels: int


class _ForDali(NamedTuple):
    jpeg: dali.Jpeg
    to_srgb: Callable[[np.ndarray], np.ndarray] | None


class ImageDataset(Dataset):
    costly = True

    def __init__(self, files: ImageFiles, request: ReadRequest) -> None:
        self._files, self._request = files, request
        self._decoders: dict[torch.device, dali.JpegDecoder | None] = {}
        self._dark: frozenset[int] = frozenset()
        self.threads = min(2 * len(os.sched_getaffinity(0)), 16)  # each spends part of its time waiting
        self._stacks: dict[int, list[Frame]] = {}
        self._broken: dict[int, str] = {}
        self._ends: np.ndarray | None = None
        labels = files.labels
        if not request.as_version_1 and (counts := self._find_stacks()) is not None:
            self._ends = np.cumsum(counts)
            labels = labels._replace(numbers=None if labels.numbers is None else labels.numbers.repeat(counts))
        self._storage = None if request.as_version_1 else self._probe()
        dtype = self._storage.dtype if self._storage else PIXELS
        super().__init__((), labels, dtype, deep=bool(request.deep))
        self.sample_shape = self._shape()
        self.axes = "HW" if self._storage and self.sample_shape[0] == 1 else "HWC"

    def __len__(self) -> int:
        return len(self._files.names) if self._ends is None else int(self._ends[-1])

    @property
    def has_file_names(self) -> bool:
        return self._files.has_file_names

    def name(self, position: int) -> str:
        entry, number = self._locate(position)
        return self._files.names[entry] + (f"#{number}" if len(self._stacks.get(entry, ())) > 1 else "")

    def source_files(self) -> Iterable[str]:
        return self._files.paths()

    def release(self, position: int) -> None:
        self._files.release(self._locate(position)[0])

    def reader(self, device: torch.device) -> Reader:
        # A DALI pipeline is costly to build, so it is kept. Keeping the reader would make a cycle, and leave the
        # pipeline's GPU memory and the source's copies to the garbage collector.
        if device not in self._decoders:
            self._decoders[device] = self._jpeg_decoder(device)
        return _ImageReader(self, device, self._decoders[device]).read

    def _jpeg_decoder(self, device: torch.device) -> dali.JpegDecoder | None:
        if self.deep or self.sample_shape[0] not in (1, 3):
            return None
        if dali.is_installed():
            return dali.JpegDecoder(self.sample_shape, device, self.threads)
        if device.type == "cuda":
            log.warning("DALI is not installed, so Pillow decodes the images on the CPU.")
        return None

    def _content(self) -> Iterator[bytes]:
        if self.dtype != PIXELS:
            yield self.dtype.name.encode()
        with ThreadPoolExecutor(self.threads) as pool:
            yield from self._files.content(pool)
        for entry in list(self._stacks)[:_STACKS_HASHED]:  # one piece would say little of a set that is one file
            yield from self._files.pieces(entry, FILES_HASHED // _STACKS_HASHED, often=True)

    def _locate(self, position: int) -> tuple[int, int]:
        """Which file, and which of its samples."""
        if self._ends is None:
            return position, 0
        entry = int(np.searchsorted(self._ends, position, side="right"))
        return entry, int(position - (self._ends[entry - 1] if entry else 0))

    def _find_stacks(self) -> np.ndarray | None:
        """How many samples each file holds, if any has several pages."""
        for entry in self._files.names.ending_in(TIFF_SUFFIXES):
            try:
                with self._files.open(entry) as file:
                    if frames := tiff_frames(file, self._files.names[entry], self._request):
                        self._stacks[entry] = frames
            except Unreadable as reason:
                self._broken[entry] = str(reason)
        if not self._stacks:
            return None
        counts = np.ones(len(self._files.names), np.int64)
        counts[list(self._stacks)] = [len(frames) for frames in self._stacks.values()]
        return counts

    def _header(self, position: int) -> Header:
        entry, frame = self._entry_and_frame(position)
        with self._files.open(entry, often=frame is not None) as file:
            return ImageFile(file, frame, self._request.as_version_1).header()

    def _entry_and_frame(self, position: int) -> tuple[int, Frame | None]:
        entry, number = self._locate(position)
        if entry in self._broken:
            raise Unreadable(self._broken[entry])
        if os.path.splitext(self._files.names[entry])[1].lower() in UNSUPPORTED_SUFFIXES:
            raise Unreadable("this format is not supported; convert it to JPEG or PNG")
        return entry, self._stacks[entry][number] if entry in self._stacks else None

    def _probe(self) -> _Storage | None:
        """From some of the headers. 16-bit files can join 8-bit pictures, so they prevail only over a few strays."""
        positions = spread(len(self), _FILES_PROBED)
        deep: list[_Storage] = []
        pictures = 0
        for position in np.random.default_rng(0).permutation(positions).tolist():
            with contextlib.suppress(Unreadable):
                _, channels, dtype = self._header(position)
                if dtype is not None and (dtype == PIXELS or self._request.deep is not False):
                    deep.append(_Storage(dtype, channels))
                elif (pictures := pictures + 1) >= len(deep) + _LEAD_THAT_ENDS_THE_PROBE:
                    return None
        are_strays = _DEEP_FILES_A_STRAY * pictures <= len(deep)
        are_strays = are_strays and are_few(pictures * len(self) / len(positions), len(self))
        unable_to_join = sum(bool(self._request.deep) or not _can_be_picture(*storage) for storage in deep)
        if not deep or not (are_strays or unable_to_join > pictures):
            return None
        usual = Counter(deep).most_common(1)[0][0]
        alike = [
            other
            for other in deep
            if other.dtype.kind == usual.dtype.kind == "f" or other.dtype == usual.dtype
            if can_convert(other.channels, usual.channels, usual.dtype)
        ]
        return _Storage(np.result_type(*{other.dtype for other in alike}), max(other.channels for other in alike))

    def _shape(self) -> tuple[int, ...]:
        request = self._request.for_deep_data() if self.deep or self._storage else self._request
        sides, all_grey = request.sides, False
        if sides is None:
            sides, all_grey = self._shared_sides(fallback=self._request.sides)
        channels = self._storage.channels if self._storage else 1 if all_grey else 3
        return shape_asked((*sides, channels), self.dtype, request, self._files.root)

    def _shared_sides(self, fallback: tuple[int, int] | None) -> tuple[tuple[int, int], bool]:
        """The height and width that every image has, and whether all are grey."""
        first: tuple[int, tuple[int, int]] | None = None
        all_grey = True
        for position in range(len(self)):
            try:
                header = self._header(position)
                self._check_belongs(header)
            except Unreadable as reason:
                self._skip(position, reason)
                continue
            first, all_grey = first or (position, header.sides), all_grey and header.channels < 3
            if header.sides != first[1] or (self._request.as_version_1 and len({*header.sides}) > 1):
                if fallback:
                    return fallback, False
                sizes = [f"{self.name(place)!r} is {w}×{h}" for place, (h, w) in (first, (position, header.sides))]
                raise FmengineError(
                    f"The images in {self._files.root} are not all one size: {' and '.join(dict.fromkeys(sizes))}. "
                    "Choose a size with --size N, or --size HxW."
                )
        assert first is not None  # skip() raises when no file is left
        return first[1], all_grey

    def _check_belongs(self, header: Header) -> None:
        """A file that is stored unlike the rest has no known scale beside them."""
        _, channels, dtype = header
        if self._storage is None:
            fits, rest = dtype is None or _can_be_picture(dtype, channels), "8-bit pictures"
        else:
            usual = self._storage
            fits = dtype is not None and (dtype == usual.dtype or dtype.kind == usual.dtype.kind == "f")
            fits = fits and can_convert(channels, usual.channels, usual.dtype)
            rest = _in_words(usual.dtype, usual.channels)
        if not fits:
            own = "an 8-bit picture" if dtype is None else _in_words(dtype, channels)
            raise Unreadable(f"it is {own}, and this set is read as {rest}; keep each kind in a set of its own")

    def _skip(self, position: int, reason: Unreadable) -> None:
        if not self._files.root.exists():
            raise FmengineError(f"{self._files.root} has gone. Mount it or put it back, then run again.")
        self.skip(self.name(position), str(reason))

    def load(self, position: int, dali_may: bool) -> _ForDali | np.ndarray | None:
        """A JPEG for DALI, or a finished image [1, H, W, C], or None if the file is unreadable."""
        try:
            entry, frame = self._entry_and_frame(position)
            if frame is not None:
                with self._files.open(entry, often=True) as stack:
                    return self._finish(ImageFile(stack, frame), position)
            data = self._files.read(entry)
            if dali_may and (jpeg := dali.plain_jpeg(data)):
                convert = to_srgb(jpeg.profile, jpeg.channels) if self._request.convert_profiles else None
                if convert is None or jpeg.channels <= self.sample_shape[0]:  # else DALI would drop the colour too soon
                    return _ForDali(jpeg, convert)
            return self._finish(ImageFile(io.BytesIO(data), None, self._request.as_version_1), position)
        except Unreadable as reason:
            self._skip(position, reason)
            return None

    def _finish(self, file: ImageFile, position: int) -> np.ndarray:
        if self._storage is None and file.dtype is None:
            decoded = file.shown()
        else:
            self._check_belongs(file.header())
            decoded = file.stored() if self._storage else self._among_pictures(file, position)
        image = finished(decoded, self.sample_shape, self._request.convert_profiles)
        return self.for_batch(image.astype(self.dtype, copy=False), [position])

    def _among_pictures(self, file: ImageFile, position: int) -> Decoded:
        """A 16-bit file in 8 bits, as a viewer shows it. A sensor's unscaled 12 or 14 bits would come out black."""
        values, _ = file.stored()
        if 0 < (peak := int(values[..., : 1 if values.shape[2] < 3 else 3].max())) < 2**14:
            fault = f"The 16-bit values of {self.name(position)!r} stop at {peak}, so in 8 bits it is nearly black."
            cure = "If it is 12- or 14-bit data, train on the 16-bit files alone, at full depth, or rescale them."
            if not are_few(len(self._dark | {position}), len(self)):
                raise FmengineError(f"{fault} Too many of the files are like it. {cure}")
            if position not in self._dark:
                self._dark = self._dark | {position}
                log.warning("%s %s", fault, cure)
        return file.shown()


def finished(decoded: Decoded, shape: tuple[int, ...], convert_profile: bool) -> np.ndarray:
    """[1, H, W, C]. The colours are converted once the image is small, as they must be after DALI."""
    values, profile = decoded
    channels = values.shape[2]
    if convert_profile and values.dtype in (np.uint8, np.uint16) and (convert := to_srgb(profile, channels)):
        values = convert(fit(values[None], (channels, *shape[1:]))[0])
    return fit(values[None], shape)


def _can_be_picture(dtype: np.dtype, channels: int) -> bool:
    return dtype == np.uint16 and channels <= 4


def _in_words(dtype: np.dtype, channels: int) -> str:
    return f"{dtype} with {channels} channel{'s' * (channels > 1)}"


class _ImageReader:
    def __init__(self, dataset: ImageDataset, device: torch.device, jpegs: dali.JpegDecoder | None) -> None:
        self._dataset, self._device, self._jpegs = dataset, device, jpegs
        self._refused_by_dali: set[int] = set()
        self._decoded_by_dali = 0
        self._dtype = torch.from_numpy(dataset.for_batch(np.zeros(1, dataset.dtype), [0])).dtype

    def read(self, positions: np.ndarray) -> Rows:
        channels, height, width = self._dataset.sample_shape
        x = torch.empty((len(positions), height, width, channels), dtype=self._dtype, device=self._device)
        readable = np.zeros(len(positions), bool)
        for rows, images in self._decode(dict(enumerate(positions.tolist()))):
            put_rows(x, np.array(rows), images)
            readable[rows] = True
        return Rows(x, readable)

    def _decode(self, positions: dict[int, int]) -> Iterator[tuple[list[int], Tensor]]:
        """Some rows and their images at a time. `positions` maps each row to its place in the data set."""
        decoded: dict[int, np.ndarray] = {}
        waiting: dict[int, _ForDali] = {}
        pixels = 0
        for row, position in positions.items():
            item = self._dataset.load(position, self._jpegs is not None and position not in self._refused_by_dali)
            if isinstance(item, np.ndarray):
                decoded[row] = item
            elif item is not None and self._jpegs is not None:
                waiting[row], pixels = item, pixels + item.jpeg.width * item.jpeg.height
                if len(waiting) == self._jpegs.most_images or pixels >= self._jpegs.most_pixels:
                    yield from self._decode_jpegs(waiting, positions)
                    waiting, pixels = {}, 0
        if waiting:
            yield from self._decode_jpegs(waiting, positions)
        if decoded:
            yield list(decoded), upload(np.concatenate(list(decoded.values())), self._device)

    def _decode_jpegs(
        self, items: dict[int, _ForDali], positions: dict[int, int]
    ) -> Iterator[tuple[list[int], Tensor]]:
        assert self._jpegs is not None
        try:
            images = self._jpegs.decode([item.jpeg for item in items.values()])
        except dali.DecodeFailed as failure:
            if len(items) > 1:  # find the culprit, so that the others come out as in any other batch
                for row, item in items.items():
                    yield from self._decode_jpegs({row: item}, positions)
                return
            (row,) = items
            self._refused_by_dali.add(positions[row])
            if len(self._refused_by_dali) > self._decoded_by_dali + _REFUSALS_BEFORE_BLAMING_DALI:
                raise dali.broken(failure) from None
            yield from self._decode({row: positions[row]})
            return
        self._decoded_by_dali += len(items)
        if converts := {place: item.to_srgb for place, item in enumerate(items.values()) if item.to_srgb}:
            places = np.array(list(converts))
            small = images[upload(places, self._device)].cpu().numpy()  # only this worker thread waits for it
            converted = [convert(image) for convert, image in zip(converts.values(), small, strict=True)]
            put_rows(images, places, upload(np.stack(converted), self._device))
        yield list(items), images
