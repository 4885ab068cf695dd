import io

import numpy as np
import pytest
import torch
from image_files import (
    encoded,
    error,
    global_batches,
    needs_dali,
    photographs,
    picture,
    pillow_fit,
    read_all,
    write,
)
from PIL import Image, ImageOps

from fmengine.data import dali, open_dataset, training_batches
from fmengine.data.dali import plain_jpeg

PICTURE = picture()
GREY = PICTURE.convert("L")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=[pytest.param("DALI", marks=needs_dali), "Pillow"])
def each_decoder(request, monkeypatch):
    if request.param == "Pillow":
        monkeypatch.setattr(dali, "is_installed", lambda: False)


def turned(orientation, format):
    """A file that a viewer shows as PICTURE."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    x = np.asarray(PICTURE)
    mirror = x[:, ::-1]
    stored = [x, mirror, np.rot90(x, 2), x[::-1], np.rot90(mirror), np.rot90(x), np.rot90(mirror, -1), np.rot90(x, -1)]
    return encoded(Image.fromarray(stored[orientation - 1]), format, exif=exif, subsampling=0, lossless=True)


def kinds_of_file():
    """Each file, and what a viewer shows for it."""
    deep = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    translucent = PICTURE.copy()
    translucent.putalpha(102)
    on_white = Image.fromarray((0.4 * np.asarray(PICTURE) + 0.6 * 255).round().astype(np.uint8))
    palette = PICTURE.quantize(16)
    keyed = Image.fromarray(np.where(np.asarray(palette)[..., None] == 3, np.uint8(255), palette.convert("RGB")))
    return {
        "plain.jpg": (encoded(PICTURE, subsampling=0), PICTURE),
        "progressive.jpg": (encoded(PICTURE, subsampling=0, progressive=True), PICTURE),
        "trailer.jpg": (encoded(PICTURE, subsampling=0) + b"\xff\x01 a phone's video", PICTURE),
        "bad exif.jpg": (encoded(PICTURE, subsampling=0, exif=b"Exif\0\0nonsense"), PICTURE),
        "rgb.jpg": (encoded(PICTURE, keep_rgb=True), PICTURE),
        "grey.jpg": (encoded(GREY), GREY),
        "cmyk.jpg": (encoded(PICTURE.convert("CMYK")), PICTURE),
        "cmyk, bad profile.jpg": (encoded(PICTURE.convert("CMYK"), icc_profile=b"nonsense"), PICTURE),
        "really a png.JPEG": (encoded(PICTURE, "PNG"), PICTURE),
        "deep.png": (encoded(deep, "PNG"), GREY),
        "deep.tif": (encoded(deep, "TIFF"), GREY),
        "deep.pgm": (encoded(deep, "PPM"), GREY),
        "alpha.png": (encoded(translucent, "PNG"), on_white),
        "keyed.png": (encoded(palette, "PNG", transparency=3), keyed),
        "palette.gif": (encoded(palette, "GIF"), palette),
        "dot.jpg": (encoded(Image.new("RGB", (1, 1), "teal")), Image.new("RGB", (1, 1), "teal")),
    } | {
        f"turned {orientation}.{format}": (turned(orientation, format), PICTURE)
        for orientation in range(1, 9)
        for format in ("jpeg", "png", "webp", "tiff")
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("size", "mode"), [(16, "RGB"), (40, "RGB"), (64, "RGB"), (16, "L")])
def test_files_come_out_as_a_viewer_shows_them(tmp_path, each_decoder, device, size, mode):
    kinds = kinds_of_file()
    dataset = open_dataset(write(tmp_path, {name: data for name, (data, _) in kinds.items()}), size, len(mode))
    images = read_all(dataset, device=device)
    assert len(images) == len(kinds)
    errors = {name: error(images[i], pillow_fit(kinds[name][1], size, mode)) for i, name in enumerate(sorted(kinds))}
    assert {name: value for name, value in errors.items() if value > 2} == {}


def test_only_plain_jpegs_go_to_dali():
    plain = {name for name, (data, _) in kinds_of_file().items() if plain_jpeg(data)}
    assert plain == {
        "turned 1.jpeg",
        *(f"{n}.jpg" for n in ("plain", "progressive", "trailer", "bad exif", "grey", "dot")),
    }
    data = encoded(PICTURE, progressive=True)
    assert plain_jpeg(data)[1:] == (*PICTURE.size, 3, None)
    assert not any(plain_jpeg(data[:length]) for length in range(len(data)))


@needs_dali
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_dalis_own_resize_which_a_gpu_uses_is_the_same_filter(device, mode):
    """On sharp pictures, where a linear filter or a crop one pixel off would be wrong by several levels."""
    sharp = [picture(i, 12, 10).resize(size, Image.Resampling.NEAREST) for i, size in enumerate([(201, 150), (30, 47)])]
    files = [encoded(image, subsampling=subsampling) for image in sharp for subsampling in (0, 2)]
    decoder = dali.JpegDecoder((len(mode), 48, 48), torch.empty(0, device=device).device, threads=1)
    decoder.resizes_in_dali = True
    for data, image in zip(files, decoder.decode([plain_jpeg(data) for data in files]).cpu().numpy(), strict=True):
        assert error(image, pillow_fit(Image.open(io.BytesIO(data)), 48, mode)) < 1.2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("folder", ["awkward", "imagenet"])
def test_real_files(shared_data, folder, device):
    dataset = open_dataset(shared_data / folder, 64, colour_profiles="ignore")
    images = read_all(dataset, device=device)
    assert not dataset.skipped
    for position, image in enumerate(images):
        name, _, page = dataset.name(position).partition("#")
        with Image.open(shared_data / folder / name) as file:
            file.seek(int(page or 0))
            if not (file.has_transparency_data or file.mode.startswith("I")):  # Pillow alone gets these wrong
                assert error(image, pillow_fit(ImageOps.exif_transpose(file), 64)) < 1, dataset.name(position)


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["arrays", pytest.param("files", marks=needs_dali)])
def test_a_busy_gpu_gets_the_cpus_batches_with_no_host_sync(tmp_path, source):
    dataset = open_dataset(photographs(tmp_path / "files", 48), 32)
    if source == "arrays":
        np.savez(tmp_path / "set.npz", read_all(dataset), dataset.labels)
        dataset = open_dataset(tmp_path / "set.npz")
    expected, labels, _ = global_batches(dataset, 40, 16, flip=True)
    copies = []
    with training_batches(dataset, seed=3, batch_size=16, flip=True, device="cuda") as batches:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(40):
                batch = next(batches)
                torch.cuda._sleep(10_000_000)  # the copy runs long after the batch is dropped and its memory wanted
                copies.append((batch.x.clone(), batch.labels.clone()))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    images, got_labels = (torch.cat(parts).cpu().numpy() for parts in zip(*copies, strict=True))
    assert got_labels.tolist() == labels
    assert max(map(error, images, expected)) < 2
