"""Floats, 16 bits, many channels, rectangles, TIFF stacks and tables."""

import json
import zipfile

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from image_files import encoded, error, global_batches, needs_dali, noise, picture, png_16, read_all, tiff, write
from PIL import Image, ImageOps

from fmengine.data import batches, dali, open_dataset, prepare, summarise
from fmengine.errors import FmengineError
from fmengine.resize import resize

RANDOM = np.random.default_rng(0)
FIELD = (RANDOM.normal(1, 1, (7, 12, 20, 5)) * np.logspace(-4, 5, 5)).astype(np.float32)
TWELVE_BITS = RANDOM.integers(0, 4096, (7, 12, 20, 4), np.uint16)


def stack(pages, **options):
    first, *others = (page if isinstance(page, Image.Image) else Image.fromarray(page) for page in pages)
    return encoded(first, "TIFF", save_all=True, append_images=others, **options)


@pytest.mark.parametrize("axes", ["HWC", "CHW"])
@pytest.mark.parametrize(
    ("dtype", "read_as"),
    [("f2", "f4"), ("f4", "f4"), (">f4", "f4"), ("f8", "f8"), ("i2", "f4"), ("i4", "f8"), ("?", "f4"), ("u1", "u1")],
)
def test_arrays_come_in_their_own_units_and_are_prepared_in_their_own_dtype(tmp_path, axes, dtype, read_as):
    values = (FIELD % 100 * (FIELD > 1)).astype(dtype)
    np.save(tmp_path / "x.npy", values if axes == "HWC" else values.transpose(0, 3, 1, 2))
    prepare(tmp_path / "x.npy", tmp_path / "out")
    assert json.loads((tmp_path / "out/manifest.json").read_bytes())["version"] == 2
    for dataset in (open_dataset(tmp_path / "x.npy"), open_dataset(tmp_path / "out")):
        assert (dataset.sample_shape, dataset.axes, dataset.dtype.name) == ((5, 12, 20), axes, values.dtype.name)
        np.testing.assert_array_equal(read_all(dataset), values.astype(read_as), strict=True)


@pytest.mark.parametrize("shape", [(8, 8, 8), (16, 8, 8), (10, 12, 11), (5, 4, 20), (3, 8, 3)])
def test_an_unclear_axis_order_is_asked_for(shape):
    values = RANDOM.normal(size=(2, *shape))
    with pytest.raises(FmengineError, match="data.axes=HWC"):
        open_dataset(values)
    assert np.array_equal(read_all(open_dataset(values, axes="HWC")), values)
    assert np.array_equal(read_all(open_dataset(values, axes="CHW")), values.transpose(0, 2, 3, 1))
    with pytest.raises(FmengineError, match=r"not \[N, H, W\]. Change data.axes"):
        open_dataset(values, axes="HW")


def test_tables_are_never_flipped_or_resized(tmp_path):
    table = RANDOM.normal(size=(3, 9)).T  # column by column in memory, as pandas gives it
    np.savez(tmp_path / "table.npz", x=table, y=np.arange(9))
    assert "9 rows of 3 float64 columns" in str(prepare(tmp_path / "table.npz", tmp_path / "out"))
    for dataset in (open_dataset(tmp_path / "table.npz", 32), open_dataset(tmp_path / "out")):
        x, labels, _ = global_batches(dataset, 2, 8, flip=True)
        assert (dataset.sample_shape, dataset.axes, np.array_equal(x, table[labels])) == ((3,), "D", True)
    assert np.array_equal(read_all(open_dataset(table[:, 0])), table[:, :1])


def test_what_is_asked_must_suit_the_data_unless_it_is_only_suggested():
    for values, options, message in [
        (FIELD, {"channels": 3}, "has 5 channels, but 3"),
        (FIELD[..., :1], {"channels": 3}, "has 1 channels, but 3"),
        (FIELD, {"deep": False}, "float32 values, where 8-bit"),
        (FIELD, {"format_version": 1}, "float32 values, where 8-bit"),
        (noise(4, 9), {"deep": False}, "table of 9 columns"),
    ]:
        with pytest.raises(FmengineError, match=message):
            open_dataset(values, **options)
    suggested = {"image_size": 8, "channels": 3, "suggested": ("image_size", "channels")}
    assert open_dataset(FIELD, **suggested).sample_shape == (5, 12, 20)
    assert open_dataset(noise(4, 12, 20), **suggested).sample_shape == (3, 8, 8)
    np.testing.assert_array_equal(read_all(open_dataset(noise(4, 9), deep=True)), noise(4, 9).astype("f4"), strict=True)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_names_its_sample(tmp_path, bad):
    values = FIELD.copy()
    values[4, 3, 9, 2] = bad
    files = write(tmp_path, {f"{i}.tif": tiff(x, planarconfig="contig") for i, x in enumerate(values)})
    for source, name in ((values, "Sample 4"), (list(values), "Sample 4"), (files, "'4.tif' of .*")):
        for read in (summarise, lambda dataset: global_batches(dataset, 1, 7)):
            with pytest.raises(FmengineError, match=f"{name} holds (NaN|inf) in channel 2"):
                read(open_dataset(source))


def test_the_summary_is_numpys_even_with_a_large_offset_and_a_constant(monkeypatch):
    table = RANDOM.normal(size=(200_000, 3)) * [1e-6, 1, 0] + [0, 1e9, 0.1]
    table[::2, 0] += 1e-5  # an evenly spaced choice of rows would see only these
    summary = summarise(open_dataset(table))
    np.testing.assert_allclose(summary.mean, table.mean(0), rtol=1e-9)
    np.testing.assert_allclose(summary.std[:2], table.std(0)[:2], rtol=1e-6)
    assert (summary.low, summary.high, summary.std[2]) == (tuple(table.min(0)), tuple(table.max(0)), 0)
    np.testing.assert_allclose(summarise(open_dataset(FIELD)).std, FIELD.std((0, 1, 2), np.float64))
    monkeypatch.setattr(batches, "_VALUES_SUMMARISED", 3 * 2000)
    some = summarise(open_dataset(table))
    assert summary != some == summarise(open_dataset(table))
    np.testing.assert_allclose(some.std, summary.std, rtol=0.1)


@pytest.mark.parametrize("installed", [pytest.param(True, marks=needs_dali), False])
@pytest.mark.parametrize(("sides", "box"), [((10, 20), (0, 5, 60, 35)), ((20, 10), (20, 0, 40, 40))])
def test_a_rectangle_is_cropped_to_its_aspect_then_resized(tmp_path, monkeypatch, installed, sides, box):
    monkeypatch.setattr(dali, "is_installed", lambda: installed)
    image = picture(0, 60, 40)
    write(tmp_path, {"a.jpg": encoded(image, subsampling=0), "b.png": encoded(image, "PNG")})
    expected = np.asarray(image.crop(box).resize(sides[::-1], Image.Resampling.BICUBIC))
    assert all(error(x, expected) < 1 for x in read_all(open_dataset(tmp_path, sides)))
    plane = RANDOM.normal(size=(40, 60)).astype(np.float32)
    expected = Image.fromarray(plane).crop(box).resize(sides[::-1], Image.Resampling.BICUBIC)
    np.testing.assert_allclose(read_all(open_dataset(plane[None], sides))[0, ..., 0], expected, atol=1e-5)
    np.testing.assert_allclose(
        resize(torch.from_numpy(plane)[None, ..., None], sides)[0, ..., 0],
        Image.fromarray(plane).resize(sides[::-1], Image.Resampling.BICUBIC),
        atol=1e-5,
    )


def test_resizing_neither_wraps_integers_nor_ripples_a_constant():
    edge = np.zeros((1, 8, 8), np.uint16)
    edge[..., 4:] = 65535
    assert (np.diff(read_all(open_dataset(edge, 20))[0, 0, :, 0]) >= 0).all()
    assert (read_all(open_dataset(np.full((1, 9, 9), 0.1), 7)) == 0.1).all()


def test_turned_photographs_count_by_their_upright_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = picture().transpose(Image.Transpose.ROTATE_90)
    write(tmp_path, {f"x.{format}": encoded(lying, format, exif=exif) for format in ("jpeg", "png", "tiff", "webp")})
    assert open_dataset(write(tmp_path, {"y.jpg": encoded(picture())})).sample_shape == (3, 40, 61)


DEEP_FILES = {
    **{f"{channels} channels.png": (TWELVE_BITS[..., :channels], png_16) for channels in (1, 2, 3, 4)},
    "grey.tif": (TWELVE_BITS[..., :1], lambda x: encoded(Image.fromarray(x[..., 0]), "TIFF", compression="tiff_lzw")),
    "grey.pgm": (TWELVE_BITS[..., :1], lambda x: b"P5 20 12 65535 " + x.astype(">u2").tobytes()),
    "rgb.ppm": (TWELVE_BITS[..., :3], lambda x: b"P6 20 12 65535 " + x.astype(">u2").tobytes()),
    "rgb.jp2": (TWELVE_BITS[..., :3], lambda x: imagecodecs.jpeg2k_encode(x, reversible=True, bitspersample=16)),
    "float.tif": (FIELD[..., :1], lambda x: encoded(Image.fromarray(x[..., 0]), "TIFF")),
    "rgb.tif": (TWELVE_BITS[..., :3], lambda x: tiff(x, byteorder=">")),
    "bands.tif": (FIELD, lambda x: tiff(x, planarconfig="contig", compression="zlib")),
    "8-bit bands.tif": (noise(7, 12, 20, 5), lambda x: tiff(x, planarconfig="contig")),
    "planes.tif": (FIELD, lambda x: tiff(x.transpose(2, 0, 1), planarconfig="separate")),
    "imagej.tif": (FIELD, lambda x: tiff(x.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})),
}


@pytest.mark.parametrize("name", DEEP_FILES)
def test_deep_files_keep_every_bit_and_channel(tmp_path, name):
    values, encode = DEEP_FILES[name]
    write(tmp_path / "set", {f"{i} {name}": encode(x) for i, x in enumerate(values)})
    prepare(tmp_path / "set", tmp_path / "out")
    for dataset in (open_dataset(tmp_path / "set"), open_dataset(tmp_path / "out")):
        assert (dataset.dtype, dataset.axes) == (values.dtype, "HW" if values.shape[3] == 1 else "HWC")
        assert np.array_equal(read_all(dataset), values)


@pytest.mark.parametrize("turn", range(1, 9))
def test_deep_files_are_turned_upright_too(tmp_path, turn):
    image = Image.fromarray(TWELVE_BITS[0, ..., 0])
    image.getexif()[0x0112] = turn
    write(tmp_path, {f"x.{format}": encoded(image, format, exif=image.getexif()) for format in ("png", "tiff")})
    assert np.array_equal(read_all(open_dataset(tmp_path))[..., 0], 2 * [ImageOps.exif_transpose(image)])


STACKS = {
    "16-bit": (TWELVE_BITS[..., :1], stack(TWELVE_BITS[..., 0])),
    "RGB": (noise(7, 12, 20, 3), stack(noise(7, 12, 20, 3), compression="tiff_lzw")),
    "1-bit": (255 * (noise(7, 12, 20, 1) > 99), stack(noise(7, 12, 20) > 99)),
    "float": (FIELD[..., :1], tiff(FIELD[..., 0])),
    "saved as NCHW": (FIELD, tiff(FIELD.transpose(0, 3, 1, 2))),
    "saved as NHWC": (FIELD, tiff(FIELD)),
    "OME": (FIELD, tiff(FIELD.transpose(3, 0, 1, 2), ome=True, metadata={"axes": "CZYX"})),
}


@pytest.mark.parametrize("kind", STACKS)
def test_every_page_is_a_sample_alone_in_a_folder_or_in_a_zip(tmp_path, kind):
    values, data = STACKS[kind]
    write(tmp_path, {"set/a/x.tif": data, "set/b/y.TIFF": data})
    assert np.array_equal(read_all(open_dataset(tmp_path / "set/a/x.tif")), values)
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/x.tif", data)
        archive.writestr("b/y.TIFF", data)
    for dataset in (open_dataset(tmp_path / "set"), open_dataset(tmp_path / "set.zip")):
        assert np.array_equal(read_all(dataset, 3), [*values, *values])
        assert (dataset.labels.tolist(), dataset.name(8)) == ([0] * 7 + [1] * 7, "b/y.TIFF#1")


def test_thumbnails_are_no_samples_and_no_page_is_lost_silently(tmp_path):
    with tifffile.TiffWriter(tmp_path / "photo.tif") as file:
        file.write(noise(12, 20, 3), metadata=None)
        file.write(noise(3, 5, 3), subfiletype=1, metadata=None)
    whole = tiff(noise(9, 12, 20))
    write(tmp_path, {"cut.tif": whole[:1500], "misnamed.png": whole, "one.tif": tiff(noise(9, 12, 20), truncate=True)})
    dataset = open_dataset(tmp_path)
    assert np.array_equal(read_all(dataset), [noise(12, 20, 3)])
    assert set(dataset.skipped) == {"cut.tif", "misnamed.png", "one.tif"}


def test_version_1_reads_the_first_page_and_the_high_byte(tmp_path):
    write(tmp_path, {"x.tif": STACKS["16-bit"][1]})
    assert np.array_equal(
        read_all(open_dataset(tmp_path, (12, 20), 1, format_version=1)), TWELVE_BITS[:1, ..., :1] >> 8
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_12_bits_among_8_bit_pictures_are_named_and_refused_unless_they_are_few(tmp_path, caplog, channels):
    values = TWELVE_BITS[0, ..., :channels]
    eight = encoded(Image.fromarray((values >> 4).astype(np.uint8).squeeze()), "PNG")
    write(
        tmp_path,
        {"8.png": eight, "12.png": png_16(values), "14.png": png_16(values << 2), "16.png": png_16(values << 4)},
    )
    assert np.array_equal(read_all(open_dataset(tmp_path)), [values >> 8, values >> 6, values >> 4, values >> 4])
    assert [name in caplog.text for name in ("12.png", "14.png", "16.png")] == [True, True, False]
    for name in ("8.png", "16.png"):
        (tmp_path / name).unlink()
    with pytest.raises(FmengineError, match="12- or 14-bit data"):
        read_all(open_dataset(tmp_path, deep=False))


def test_strays_among_deep_files_are_named_and_left_out(tmp_path):
    strays = {
        "preview.jpg": encoded(picture()),
        "float.tif": tiff(FIELD[0, ..., 0]),
        "two.png": png_16(TWELVE_BITS[0, ..., :2]),
    }
    write(tmp_path, {f"{i:02}.png": png_16(TWELVE_BITS[i % 7, ..., :1]) for i in range(14)} | strays)
    for dataset in (open_dataset(tmp_path), open_dataset(tmp_path, (12, 20))):
        assert np.array_equal(read_all(dataset), 2 * [*TWELVE_BITS[..., :1]])
        assert set(dataset.skipped) == set(strays)
    write(tmp_path, {"larger.png": png_16(np.ones((30, 30, 1)))})
    assert open_dataset(tmp_path, 8, 3, suggested=("image_size", "channels")).sample_shape == (1, 8, 8)


def test_a_few_floats_outweigh_their_preview(tmp_path):
    write(tmp_path, {f"{i}.tif": tiff(FIELD[i, ..., 0]) for i in range(2)} | {"preview.jpg": encoded(picture())})
    assert np.array_equal(read_all(open_dataset(tmp_path)), FIELD[:2, ..., :1])


def test_the_fingerprint_of_a_stack_notices_any_page(tmp_path):
    pages = [noise(9, 100, 100) for _ in range(3)]
    pages[1][0], pages[2][8] = 0, 0
    assert len({open_dataset(write(tmp_path, {"x.tif": tiff(x)}) / "x.tif").fingerprint for x in pages}) == 3


def test_real_16_bit_files_agree_with_pillow_in_their_high_byte(shared_data, tmp_path):
    for name in ("pngsuite/basi2c16.png", "pngsuite/tbbn2c16.png", "pillow/tiff_16bit_RGB.tiff"):
        file = shared_data / "awkward" / name
        (values,) = read_all(open_dataset(write(tmp_path / file.stem, {file.name: file.read_bytes()})))
        assert np.array_equal(values // 256, Image.open(file))
        assert (values % 256).any()
