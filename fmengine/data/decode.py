"""One image file as a viewer shows it: upright, 8 bits, and on white where it is transparent.

Pillow takes all but plain JPEGs, which go to DALI. It also has the last word on what is unreadable, so that the
verdict on a file is the same with a GPU and without.
"""

import contextlib
import io
import os
import stat

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from fmengine.errors import FmengineError

MOST_PIXELS = 80_000_000
SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .png .webp .bmp .tif .tiff .gif .avif .jp2 .ppm .pgm .pbm .pnm".split())  # noqa: SIM905
UNSUPPORTED_SUFFIXES = frozenset(".heic .heif .jxl .exr .psd .svg .dng .cr2 .cr3 .nef .arw .raf .orf".split())  # noqa: SIM905
"""Images too, so they are named and counted rather than passed over."""

# Not Pillow's whole list: it would hand a PostScript file named .jpg to Ghostscript to run.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "JPEG2000", "PPM", "AVIF")
# By EXIF orientation. ImageOps.exif_transpose also rewrites the EXIF, which fails on many cameras' files.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(Exception):
    """The fault is the file's own, so every rank and every later run will find it too."""


def read_file(path: str, most_bytes: int = -1) -> bytes:
    """The whole file, or `most_bytes` from its middle."""
    if os.path.splitext(path)[1].lower() in UNSUPPORTED_SUFFIXES:
        raise Unreadable("this format is not supported; convert it to JPEG or PNG")
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("not a regular file")
        with open(path, "rb", buffering=0) as file:
            if 0 <= most_bytes < status.st_size:
                file.seek((status.st_size - most_bytes) // 2)
            return file.read(most_bytes)
    except OSError as error:
        if isinstance(error, PermissionError | FileNotFoundError) or os.path.islink(path) and not os.path.exists(path):
            raise Unreadable(str(error.strerror).lower()) from None
        # A failing disk or network is no property of the file: skipping it would make the run unrepeatable.
        raise FmengineError(f"Cannot read {path}: {error.strerror}. Check the disk, then run again.") from None


def open_image(data: bytes) -> Image.Image:
    """Reads the header only."""
    too_large = Unreadable(f"it has more than {MOST_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise Unreadable("not an image, or its header is damaged" if data else "the file is empty") from None
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # Pillow's parsers raise many kinds
        raise Unreadable(str(error)) from None
    if image.width * image.height > MOST_PIXELS:
        raise too_large
    return image


def is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def decode(image: Image.Image) -> np.ndarray:
    """uint8 HWC, grey or RGB. Of an animation or a document, the first frame."""
    try:
        image.load()  # first, since it turns a TIFF upright by itself, and a PNG may keep its EXIF at the end
        if (turn := orientation(image)) != 1:
            image = image.transpose(_TRANSPOSES[turn])
        return np.atleast_3d(np.array(_on_white(_from_inks(_to_8_bits(image)))))
    except (Unreadable, MemoryError):
        raise
    except Exception as error:
        raise Unreadable(str(error)) from None


def orientation(image: Image.Image) -> int:
    """A viewer shows a picture with damaged EXIF as it is stored."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return value if value in _TRANSPOSES else 1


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
    mode = "L" if is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
