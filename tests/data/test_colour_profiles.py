"""The oracle is the colour spaces' published arithmetic, which shares nothing with littleCMS."""

import struct

import numpy as np
import pytest
from image_files import encoded, error, needs_dali, picture, pillow_fit, read_all, tiff, write
from PIL import ExifTags, Image, ImageCms

from fmengine.data import dali, open_dataset, prepare

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Linear RGB to XYZ under D50, as in each space's ICC profile.
TO_XYZ = {
    "sRGB": [[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]],
    "P3": [[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]],
    "Adobe": [[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]],
}
TO_XYZ["Apple"] = TO_XYZ["sRGB"]
LEVELS = np.linspace(0, 1, 1024)
SRGB_CURVE = np.where(LEVELS <= 0.04045, LEVELS / 12.92, ((LEVELS + 0.055) / 1.055) ** 2.4)
CURVES = {"sRGB": SRGB_CURVE, "P3": SRGB_CURVE, "Adobe": LEVELS**2.2, "Apple": LEVELS**2.2, "grey": LEVELS**1.8}


def profile(space, name=b""):
    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(65536 * value) for value in values))

    white = xyz([0.9642, 1, 0.8249])
    curve = b"curv\0\0\0\0" + struct.pack(">I", 1024) + (CURVES[space] * 65535).round().astype(">u2").tobytes()
    tags = {b"wtpt": white} | ({b"kTRC": curve} if space == "grey" else {})
    for letter, primary in zip((b"r", b"g", b"b"), np.transpose(TO_XYZ.get(space, [])), strict=False):
        tags |= {letter + b"XYZ": xyz(primary), letter + b"TRC": curve}
    tags[b"desc"] = b"desc\0\0\0\0" + struct.pack(">I", 32) + name.ljust(112, b"\0")
    table, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table, body = table + name + struct.pack(">2I", 132 + 12 * len(tags) + len(body), len(data)), body + data
    kind = b"GRAY" if space == "grey" else b"RGB "
    header = struct.pack(">I4xI", 128 + len(table + body), 0x02100000) + b"mntr" + kind + b"XYZ " + bytes(12) + b"acsp"
    return (header.ljust(68, b"\0") + white[8:]).ljust(128, b"\0") + table + body


def in_srgb(values, space):
    linear = np.interp(np.asarray(values) / 255, LEVELS, CURVES[space])
    if space != "grey":
        linear = linear @ (np.linalg.inv(TO_XYZ["sRGB"]) @ TO_XYZ[space]).T
    return 255 * np.interp(linear, SRGB_CURVE, LEVELS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("installed", [pytest.param(True, marks=needs_dali), False])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("space", ["P3", "Adobe", "grey"])
def test_every_format_and_route_gives_srgb(tmp_path, monkeypatch, device, installed, mode, space):
    monkeypatch.setattr(dali, "is_installed", lambda: installed)
    image = picture().convert("L" if space == "grey" else "RGB")
    options = {"icc_profile": profile(space), "subsampling": 0, "lossless": True}
    formats = ("jpeg", "png", "tiff") if space == "grey" else ("jpeg", "png", "tiff", "webp")
    write(tmp_path, {f"x.{format}": encoded(image, format, **options) for format in formats})
    expected = pillow_fit(Image.fromarray(in_srgb(image, space).round().astype(np.uint8)), 32, mode)
    assert all(error(x, expected) < 1.5 for x in read_all(open_dataset(tmp_path, 32, len(mode)), device=device))
    for option in ({"colour_profiles": "ignore"}, {"format_version": 1}):
        images = read_all(open_dataset(tmp_path, 32, len(mode), **option), device=device)
        assert all(error(x, pillow_fit(image, 32, mode)) < 1 for x in images)
    assert mode == "L" or error(expected, pillow_fit(image, 32)) > 4


@needs_dali
def test_tagged_jpegs_stay_with_dali_and_srgb_ones_keep_their_pixels(tmp_path, monkeypatch):
    harmless = [None, SRGB, profile("sRGB"), profile("Apple", b"sRGB Profile"), b"damaged", profile("grey")]
    write(
        tmp_path,
        {
            f"{i}.jpg": encoded(picture(), icc_profile=icc)
            for i, icc in enumerate([*harmless, profile("P3", b"P3 with the sRGB curve")])
        },
    )
    monkeypatch.delattr("fmengine.data.decode.ImageFile.shown")
    *images, converted = read_all(open_dataset(tmp_path, 32))
    assert all(np.array_equal(image, images[0]) for image in images)
    assert error(converted, in_srgb(images[0], "P3")) < 0.5


def test_a_cameras_adobe_rgb_is_known_by_its_exif_alone(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    write(tmp_path, {"_DSC1.JPG": encoded(picture(), exif=exif, subsampling=0)})
    assert error(read_all(open_dataset(tmp_path))[0], in_srgb(picture(), "Adobe")) < 1.5


@pytest.mark.parametrize("space", ["Adobe", "grey"])
def test_16_bit_photographs_are_converted_at_full_depth(tmp_path, space):
    values = np.random.default_rng(0).integers(20_000, 45_000, (8, 8) if space == "grey" else (8, 8, 3), np.uint16)
    write(tmp_path, {"x.tif": tiff(values, iccprofile=profile(space))})
    assert error(read_all(open_dataset(tmp_path))[0], np.atleast_3d(257 * in_srgb(values / 257, space))) < 64


def test_prepare_does_not_take_one_choice_for_the_other(tmp_path):
    write(
        tmp_path / "set", {"x.png": encoded(Image.new("RGB", (4, 4), (97, 195, 82)), "PNG", icc_profile=profile("P3"))}
    )
    prepare(tmp_path / "set", tmp_path / "out", 4, colour_profiles="ignore")
    assert np.load(tmp_path / "out/images.npy")[0, 0, 0].tolist() == [97, 195, 82]
    with pytest.raises(ValueError, match="--overwrite"):
        prepare(tmp_path / "set", tmp_path / "out", 4)
    prepare(tmp_path / "set", tmp_path / "out", 4, overwrite=True)
    assert np.abs(np.load(tmp_path / "out/images.npy") - np.array([40, 200, 60])).max() <= 3
