"""One image file, either as a viewer shows it (upright, 8 bits, sRGB, on white) or as the numbers that it stores.

Pillow shows all but plain JPEGs, which go to DALI. It also has the last word on what is unreadable, so that the
verdict on a file is the same with a GPU and without. It cuts 16-bit colour to 8 bits and drops extra channels, so
stored numbers come from tifffile and imagecodecs.
"""

import contextlib
import errno
import io
import logging
import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.ImageFile import ImageFile as PillowFile

from fmengine.data.arrays import axis_order, channels_last
from fmengine.data.dataset import PIXELS, ReadRequest
from fmengine.errors import FmengineError

MOST_PIXELS = 80_000_000
TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .png .webp .bmp .tif .tiff .gif .avif .jp2 .ppm .pgm .pbm .pnm".split())  # noqa: SIM905
UNSUPPORTED_SUFFIXES = frozenset(".heic .heif .jxl .exr .psd .svg .dng .cr2 .cr3 .nef .arw .raf .orf".split())  # noqa: SIM905
"""Images too, so they are named and counted rather than passed over."""

# Not Pillow's whole list: it would hand a PostScript file named .jpg to Ghostscript to run.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "JPEG2000", "PPM", "AVIF")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _GREY, _RGB = 0, 1, 2  # TIFF's photometric interpretations
_DEEP_PNG_CHANNELS = {"I;16B": 1, "LA;16B": 2, "RGB;16B": 3, "RGBA;16B": 4}
_16_BITS = np.dtype(np.uint16)
_16_BIT_JPEG_2000 = re.compile(rb"\xff\x4f\xff\x51.{38}\x0f", re.DOTALL)  # the SIZ segment, up to the first depth
_SRGB_WITHIN_LEVELS = 2  # the many published sRGB profiles differ by their rounding,
_CALLED_SRGB_WITHIN_LEVELS = 16  # and some that bear its name, such as Apple's, put a gamma of 2.2 for its curve

# libpng remarks on every interlaced file, which it then reads correctly.
logging.getLogger("imagecodecs").addFilter(lambda record: "Interlace handling" not in record.getMessage())


class Unreadable(Exception):
    """The fault is the file's own, so every rank and every later run will find it too."""


class Header(NamedTuple):
    sides: tuple[int, int]
    """Height and width, once upright."""
    channels: int
    dtype: np.dtype | None = None
    """None for a picture of 8 bits or fewer, which is read as a viewer shows it."""


class Decoded(NamedTuple):
    values: np.ndarray
    """HWC, upright."""
    profile: bytes | None


class Frame(NamedTuple):
    """One sample of a TIFF that has several pages."""

    pages: np.ndarray
    """A row for each of its pages: the page's number, and where in the file it is described."""
    axes: str = "HWC"
    """What stacking them gives, if there are several."""


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    """Parsers raise many kinds of error. Those of the disk, the memory and the installation are not the file's."""
    try:
        yield
    except (Unreadable, FmengineError, MemoryError, ImportError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise Unreadable(str(error) or "it is damaged") from None


class ImageFile:
    """Opening reads the header only. With `as_version_1`, Pillow alone reads it, and only its first page."""

    def __init__(self, file: IO[bytes], frame: Frame | None = None, as_version_1: bool = False) -> None:
        self._file, self._frame, self._as_version_1 = file, frame, as_version_1
        self._pages: list[Any] = []
        with _blaming_the_file():
            if not (magic := file.read(4)):
                raise Unreadable("the file is empty")
            if magic in _TIFF_MAGIC and not as_version_1:
                self._pages = _open_pages(file, frame)
            else:
                self.image = _open_with_pillow(file)

    def header(self) -> Header:
        with _blaming_the_file():
            if self._pages:
                return _tiff_header(self._pages, self._frame)
            image, dtype = self.image, self.dtype
            # Pillow would decode a whole PNG to look for EXIF at its end.
            turn = orientation(image) if image.format != "PNG" or "exif" in image.info else 1
            sides = image.size if turn > 4 and image.format != "TIFF" else image.size[::-1]
            if dtype and image.format == "PNG":
                return Header(sides, _DEEP_PNG_CHANNELS[str(image.tile[0].args)], dtype)
            return Header(sides, 1 if _is_grey(image) else 3, dtype)

    @property
    def dtype(self) -> np.dtype | None:
        """As in `Header`, at less cost."""
        if self._pages:
            return self.header().dtype
        image = self.image
        if self._as_version_1:
            return None
        if image.format == "PNG":
            return _16_BITS if image.tile and image.tile[0].args in _DEEP_PNG_CHANNELS else None
        if image.mode == "F":
            return np.dtype(np.float32)
        return _16_BITS if image.mode[0] == "I" or self._is_16_bit_colour() else None

    def _is_16_bit_colour(self) -> bool:
        """Of a PPM or a JPEG 2000, which Pillow calls plain RGB. It keeps no note of the second's depth."""
        if self.image.mode != "RGB" or self.image.format not in ("PPM", "JPEG2000"):
            return False
        if self.image.format == "PPM":
            return self.image.tile[0][::3] == ("ppm", ("RGB", 65535))
        self._file.seek(0)
        return _16_BIT_JPEG_2000.search(self._file.read(2**16)) is not None

    def stored(self) -> Decoded:
        """Every channel, at full depth."""
        import imagecodecs

        with _blaming_the_file():
            if self._pages:
                return _tiff_values(self._pages, self._frame)
            image, header = self.image, self.header()
            self._file.seek(0)
            if image.format == "PNG":
                # A colour marked as transparent comes as a further channel, which the file does not have.
                values = np.atleast_3d(imagecodecs.png_decode(self._file.read()))[..., : header.channels]
            elif image.mode != "RGB":
                values = np.atleast_3d(np.array(image, header.dtype))
            elif image.format == "PPM":
                values = np.ndarray((*header.sides, 3), ">u2", self._file.read(), image.tile[0].offset).astype(_16_BITS)
            else:
                values = imagecodecs.jpeg2k_decode(self._file.read())
            return Decoded(_upright(values, orientation(image) if "exif" in image.info else 1), profile_of(image))

    def shown(self) -> Decoded:
        """uint8, grey or RGB. Of an animation, the first frame."""
        with _blaming_the_file():
            if self._pages and self._frame and _is_plain(self._pages[0]):
                values, profile = self.stored()  # Pillow would walk through all the pages before it
                return Decoded(on_white(values), profile)
            image = _open_with_pillow(self._file) if self._pages else self.image
            if self._frame:
                image.seek(int(self._frame.pages[0, 0]))
            return _shown(image)


def from_pillow(image: Image.Image) -> Decoded:
    """Of an image that is already open: its numbers if it is deep, and else what a viewer shows."""
    with _blaming_the_file():
        return Decoded(np.atleast_3d(np.array(image)), None) if image.mode[0] in "IF" else _shown(image)


def _shown(image: Image.Image) -> Decoded:
    image.load()  # first, since it turns a TIFF upright by itself, and a PNG may keep its EXIF at the end
    pixels = np.atleast_3d(np.array(_on_white(_from_inks(_to_8_bits(image)))))
    return Decoded(_upright(pixels, orientation(image)), None if image.mode == "CMYK" else profile_of(image))


def _open_with_pillow(file: IO[bytes]) -> PillowFile:
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise Unreadable("not an image, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise _too_large() from None
    if image.width * image.height > MOST_PIXELS:
        raise _too_large()
    return image


def _too_large() -> Unreadable:
    return Unreadable(f"it has more than {MOST_PIXELS:,} pixels")


def orientation(image: Image.Image) -> int:
    """A viewer shows a picture with damaged EXIF as it is stored."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return int(value) if value and value in range(1, 9) else 1


def _upright(values: np.ndarray, turn: int) -> np.ndarray:
    """By EXIF orientation. ImageOps.exif_transpose also rewrites the EXIF, which fails on many cameras' files."""
    if turn == 1:
        return values
    values = values.swapaxes(0, 1) if turn > 4 else values
    return values[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1].copy()


def _is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep grey to white rather than scale it."""
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise Unreadable(
            "its pixels are floats or signed or 32-bit numbers of unknown range; save it with 8 or 16 bits"
        )
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _from_inks(image: Image.Image) -> Image.Image:
    """CMYK through its own profile, where it has a usable one: the plain formula is far too saturated."""
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    return image


def _on_white(image: Image.Image) -> Image.Image:
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def on_white(pixels: np.ndarray) -> np.ndarray:
    """uint8 HWC whose second or fourth channel, if it is the last, is opacity."""
    return pixels if pixels.shape[2] in (1, 3) else np.atleast_3d(np.array(_on_white(Image.fromarray(pixels))))


# TIFF pages


def tiff_frames(file: IO[bytes], name: str, request: ReadRequest) -> list[Frame]:
    """The samples of a TIFF that has several pages: one a page, unless its pages are channels. Else nothing."""
    import tifffile

    with _blaming_the_file():
        if file.read(4) not in _TIFF_MAGIC:
            return []
        file.seek(0)
        tiff = tifffile.TiffFile(file)
        pages = np.array([(page.index, page.offset) for page in tiff.pages if not _is_extra(page.aspage())])
        is_described = tiff.is_shaped or tiff.is_imagej or tiff.is_ome
        if len(pages) > 1 or is_described:
            tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
            if any(tiff.filehandle.read(tiff.tiff.offsetsize) or b"cut"):
                raise Unreadable("it is cut short, or its list of pages is damaged")
            if is_described and tiff.series[0].is_truncated:
                raise Unreadable("it describes only the first of its pages; save it as a BigTIFF or as .npy")
        if len(tiff.pages) == 1:
            return []
        if is_described and len(tiff.series) == 1 and tiff.pages.first.ndim == 2:
            series = tiff.series[0]
            leading, shape = series.axes[:-2], series.shape
            if math.prod(shape[:-2]) == len(pages) and ("C" in leading or leading == "QQ"):
                # tifffile calls the axes of a plain 4-D array QQYX.
                along = leading.find("C") if "C" in leading else 1
                order = "CHW" if "C" in leading else axis_order(shape, request, name)
                groups = np.moveaxis(pages.reshape(*shape[:-2], 2), along, -2).reshape(-1, shape[along], 2)
                return [Frame(group, order) for group in groups]
        return [Frame(page[None]) for page in pages]


def _is_extra(page: Any) -> bool:
    """A thumbnail, a pyramid's smaller level or a mask."""
    return page.index > 0 and (page.is_reduced or page.is_mask)


def _open_pages(file: IO[bytes], frame: Frame | None) -> list[Any]:
    import tifffile

    file.seek(0)
    tiff = tifffile.TiffFile(file)
    pages = [] if frame else [tiff.pages.first]
    for number, offset in frame.pages.tolist() if frame else ():
        tiff.filehandle.seek(offset)  # rather than follow the chain from the first page
        pages.append(tifffile.TiffPage(tiff, index=number))
    if not frame and any(not _is_extra(page.aspage()) for page in tiff.pages[1:]):
        raise Unreadable("it is a TIFF of several pages, which are read only from a whole file named .tif or .tiff")
    if len(pages) * pages[0].imagelength * pages[0].imagewidth > MOST_PIXELS * (4 if len(pages) > 1 else 1):
        raise _too_large()
    return pages


def _is_plain(page: Any) -> bool:
    return page.bitspersample == 8 and page.photometric in (_GREY, _RGB) and not page.extrasamples


def _tiff_header(pages: list[Any], frame: Frame | None) -> Header:
    page = pages[0]
    sides, channels = (page.imagelength, page.imagewidth), page.samplesperpixel
    if frame and len(pages) > 1:
        *stacked, channels = channels_last(np.broadcast_to(0, (len(pages), *sides)), frame.axes).shape
        return Header((stacked[0], stacked[1]), channels, page.dtype)
    sides = sides[::-1] if _tiff_orientation(page) > 4 else sides
    colours = 1 if page.photometric in (_WHITE_IS_ZERO, _GREY) else 3
    has_further_channels = channels > colours + 1 or 0 in page.extrasamples  # 0 is anything but opacity
    if page.photometric > _RGB or (page.dtype in (PIXELS, np.bool_) and not has_further_channels):
        return Header(sides, colours)
    return Header(sides, channels, page.dtype)


def _tiff_orientation(page: Any) -> int:
    value = page.tags.valueof(ExifTags.Base.Orientation)
    return int(value) if value in range(1, 9) else 1


def _tiff_values(pages: list[Any], frame: Frame | None) -> Decoded:
    page = pages[0]
    if frame and len(pages) > 1:
        return Decoded(channels_last(np.stack([page.asarray(maxworkers=1) for page in pages]), frame.axes), None)
    if page.imagedepth > 1:
        raise Unreadable("it is a volume; save one slice a page")
    values = page.asarray(maxworkers=1)
    values = np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values[..., None]
    return Decoded(_upright(values, _tiff_orientation(page)), page.iccprofile)


# Colour profiles


def profile_of(image: Image.Image) -> bytes | None:
    """A camera set to Adobe RGB embeds no profile, and says so by the code R03 in its EXIF."""
    if not (profile := image.info.get("icc_profile")) and b"R03\0" in image.info.get("exif", b""):
        with contextlib.suppress(Exception):  # as in `orientation`
            if image.getexif().get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03":
                return _adobe_rgb()
    return profile if isinstance(profile, bytes) else None


@lru_cache(maxsize=1)
def _adobe_rgb() -> bytes:
    import imagecodecs

    return imagecodecs.cms_profile("adobergb")


@lru_cache(maxsize=64)
def to_srgb(profile: bytes | None, channels: int) -> Callable[[np.ndarray], np.ndarray] | None:
    """What converts uint8 or uint16 HWC images that have this profile and so many channels.

    None if the profile acts as sRGB does, or if it is damaged or for other channels, when a viewer ignores it too.
    """
    if not profile or channels not in (1, 3):
        return None
    screen = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), screen, "L" if channels == 1 else "RGB", "RGB")
        is_called_srgb = "sRGB" in ImageCms.getProfileDescription(io.BytesIO(profile))
    except ImageCms.PyCMSError:
        return None

    def convert(values: np.ndarray) -> np.ndarray:
        source = np.ascontiguousarray(values[..., 0] if channels == 1 else values)
        if values.dtype == PIXELS:
            colours = np.array(transform.apply(Image.fromarray(source)))
        else:
            import imagecodecs

            space = "gray" if channels == 1 else "rgb"
            colours = imagecodecs.cms_transform(
                source, profile, screen.tobytes(), colorspace=space, outcolorspace="rgb"
            )
        return colours[..., [1] * values.shape[2]] if channels == 1 else colours

    levels = np.arange(0, 256, 1 if channels == 1 else 15, dtype=np.uint8)
    chart = np.stack(np.meshgrid(*[levels] * channels), -1).reshape(1, -1, channels)
    change = np.abs(convert(chart).astype(int) - chart).max()
    return None if change <= (_CALLED_SRGB_WITHIN_LEVELS if is_called_srgb else _SRGB_WITHIN_LEVELS) else convert
