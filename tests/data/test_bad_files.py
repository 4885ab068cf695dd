import errno
import os
import struct

import numpy as np
import pytest
from image_files import encoded, error, global_batches, needs_dali, photographs, picture, read_all, write
from PIL import Image, ImageFile

from fmengine.data import dali, folder, open_dataset, read_batches
from fmengine.data.batches import SkipRate
from fmengine.errors import FmengineError

JPEG, PNG = encoded(picture()), encoded(picture(), "PNG")
FRAME = JPEG.index(b"\xff\xc0")
BAD = {
    "class0/0001.jpg": JPEG[: len(JPEG) * 3 // 4],
    "class0/0002.jpg": b"",
    "class0/0005.jpg": b"<html>404</html>",
    "class0/0008.jpg": PNG[: len(PNG) // 2],
    "class1/0013.jpg": encoded(picture(), "EPS"),
    # Whole by its markers, so it reaches DALI, but it names a quantisation table that it does not have.
    "class1/0017.jpg": JPEG[: FRAME + 12] + b"\3" + JPEG[FRAME + 13 :],
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_bad_files_are_replaced_alike_on_any_ranks_and_after_a_resume(tmp_path, device):
    def run(steps, *split, **options):
        return global_batches(open_dataset(tmp_path, 8), steps, 12, *split, flip=True, device=device, **options)

    photographs(tmp_path, 24)
    clean, _, _ = run(4)
    write(tmp_path, BAD)
    x, labels, skipped = run(4)
    assert sorted(name for _, name in skipped) == sorted(2 * [*BAD])
    tolerance = 0 if device == "cpu" else 2  # nvJPEG's two decoders round differently
    assert sum(error(*pair) <= tolerance for pair in zip(x, clean, strict=True)) == 48 - len(skipped)
    resumed, resumed_labels, resumed_skipped = run(3, 2, 3, start_step=1)
    assert max(map(error, resumed, x[12:])) <= tolerance
    assert (resumed_labels, resumed_skipped) == (labels[12:], [skip for skip in skipped if skip[0] >= 1])


def test_a_substitute_brings_its_own_label(tmp_path):
    dataset = open_dataset(write(photographs(tmp_path, 24), BAD), 8)
    batches = list(read_batches(dataset, range(24), 24))
    label_of = {
        image.numpy().tobytes(): int(label) for image, label in zip(batches[0].x, batches[0].labels, strict=True)
    }
    x, labels, _ = global_batches(dataset, 4, 24)
    assert [label_of[image.tobytes()] for image in x] == labels


@pytest.mark.parametrize("installed", [pytest.param(True, marks=needs_dali), False])
def test_reading_in_order_names_bad_files_once_and_leaves_them_out(tmp_path, caplog, monkeypatch, installed):
    monkeypatch.setattr(dali, "is_installed", lambda: installed)
    assert dali.plain_jpeg(BAD["class1/0017.jpg"])
    clean = read_all(open_dataset(photographs(tmp_path, 24), 8))
    write(tmp_path, BAD | {"class1/phone.HEIC": b"x", "class1/depth.tif": encoded(Image.new("F", (4, 4)), "TIFF")})
    (tmp_path / "class1/link.jpg").symlink_to(tmp_path / "absent")
    dataset = open_dataset(tmp_path, 8)
    good = [i for i in range(24) if dataset.name(i) not in BAD]
    for batch_size in (1, 32):
        batches = list(read_batches(dataset, range(len(dataset)), batch_size))
        assert all(len(batch.x) for batch in batches)
        assert [i for batch in batches for i in batch.indices.tolist()] == good
        assert np.array_equal(np.concatenate([batch.x for batch in batches]), clean[good])
    assert set(dataset.skipped) == {*BAD, "class1/phone.HEIC", "class1/depth.tif", "class1/link.jpg"}
    assert [caplog.text.count(name) for name in dataset.skipped] == [1] * 9


@pytest.mark.parametrize("side", [9000, 60_000])
def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path, monkeypatch, side):
    write(tmp_path, {"huge.jpg": JPEG[: FRAME + 5] + struct.pack(">HH", side, side) + JPEG[FRAME + 9 :]})
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    monkeypatch.delattr(dali.JpegDecoder, "decode")
    with pytest.raises(FmengineError, match="'huge.jpg': it has more than 80,000,000 pixels"):
        global_batches(open_dataset(tmp_path, 8), 1, 2)


def test_more_than_one_in_a_hundred_stops_the_job(tmp_path):
    small = encoded(picture(0, 4, 4), "BMP")
    write(tmp_path, {f"{i:04}.bmp": small if i >= 12 else b"" for i in range(1200)})
    assert len(read_all(open_dataset(tmp_path, 4), 600)) == 1188
    write(tmp_path, {"0012.bmp": b""})
    with pytest.raises(FmengineError, match="13 of 1,200 files cannot be read, more than 1%"):
        global_batches(open_dataset(tmp_path, 4), 2, 600)


def test_a_high_share_of_a_huge_set_is_noticed_early_and_a_permitted_one_never():
    def draw(share, batches):
        rate = SkipRate({str(name): "damaged" for name in range(11)})
        for unreadable in np.random.default_rng(0).binomial(64, share, batches):
            rate.add(drawn=64, unreadable=unreadable)

    draw(0.01, 50_000)
    with pytest.raises(FmengineError, match="drawn so far"):
        draw(0.02, 200)


def test_a_failing_disk_stops_the_job_instead_of_changing_its_data(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    dataset = open_dataset(photographs(tmp_path / "set", 4), 8)
    with monkeypatch.context() as patch:
        patch.setattr(folder, "open", fail, raising=False)
        with pytest.raises(FmengineError, match="Input/output error"):
            read_all(dataset)
    (tmp_path / "set").rename(tmp_path / "unmounted")
    with pytest.raises(FmengineError, match="has gone"):
        read_all(dataset)
    assert not dataset.skipped


@needs_dali
def test_a_dali_that_fails_on_everything_is_reported_not_worked_around(tmp_path, monkeypatch):
    def fail(*_):
        raise dali.DecodeFailed("CUDA driver version is insufficient")

    monkeypatch.setattr(dali.JpegDecoder, "decode", fail)
    with pytest.raises(FmengineError, match="DALI does not work here: CUDA driver"):
        read_all(open_dataset(photographs(tmp_path, 24), 8))
