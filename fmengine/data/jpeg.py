"""Telling a plain JPEG, on which all decoders agree, from one that needs care. A walk over its segments is enough."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from fmengine.data.decode import MOST_PIXELS, orientation

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # the others are stuffing and restarts within a scan
_TURNED_BY_XMP = re.compile(rb'tiff:Orientation(="|>)[2-8]')
_END, _METADATA, _ADOBE = 0xD9, 0xE1, 0xEE
_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive, all Huffman-coded
_HARMLESS = frozenset([0xC4, 0xDA, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)])  # tables, scans, comments, applications


class Jpeg(NamedTuple):
    data: bytes
    width: int
    height: int


def plain_jpeg(data: bytes) -> Jpeg | None:
    """The file and its size if it is a whole, upright, 8-bit JPEG in grey or YCbCr.

    Whole matters because some decoders paint a missing part grey where others fail.
    """
    if not data.startswith(b"\xff\xd8\xff"):
        return None
    size = None
    for code, body in _segments(data):
        if code == _END:
            return Jpeg(data, *size) if size else None
        if code in _FRAMES and size is None:
            if (size := _frame_size(body)) is None:
                return None
        elif code not in _HARMLESS or (code == _METADATA and _is_turned(body)) or (code == _ADOBE and _is_rgb(body)):
            return None
    return None


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    position = 2
    while marker := _MARKER.search(data, position):
        start = marker.end()
        position = start + int.from_bytes(data[start : start + 2], "big")
        yield marker[0][1], data[start + 2 : position]


def _frame_size(body: bytes) -> tuple[int, int] | None:
    if len(body) < 9:
        return None
    bits, height, width, components = struct.unpack_from(">BHHB", body)
    plain = bits == 8 and components in (1, 3) and body[6::3] != b"RGB" and 0 < width * height <= MOST_PIXELS
    return (width, height) if plain else None


def _is_turned(body: bytes) -> bool:
    if not body.startswith(b"Exif\0\0"):
        return _TURNED_BY_XMP.search(body) is not None
    carrier = Image.Image()
    carrier.info["exif"] = body
    return orientation(carrier) != 1


def _is_rgb(adobe: bytes) -> bool:
    """Adobe's colour transform is 0 for none and 1 for YCbCr."""
    return adobe[11:12] != b"\1"
