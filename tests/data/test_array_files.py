import io
import os
import pickle
import struct
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import encoded, noise, picture, pillow_fit, read_all, write
from PIL import Image

from fmengine.data import arrays, open_dataset
from fmengine.errors import FmengineError
from fmengine.resize import fit

IMAGES, LABELS = noise(12, 8, 8, 3), np.arange(12) % 5
CIFAR = noise(12, 32, 32, 3)
ROWS = CIFAR.transpose(0, 3, 1, 2).reshape(12, -1)


@pytest.mark.parametrize(
    "stored", [IMAGES, IMAGES.transpose(0, 3, 1, 2).copy(), np.asfortranarray(IMAGES)], ids=["nhwc", "nchw", "fortran"]
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("most_in_memory", [0, 2**20])
def test_layout_and_compression_change_nothing(tmp_path, monkeypatch, stored, save, most_in_memory):
    monkeypatch.setattr(arrays, "_MOST_UNPACKED_IN_MEMORY", most_in_memory)
    save(tmp_path / "set.npz", labels=LABELS.astype(np.uint8)[:, None], images=stored)
    np.save(tmp_path / "images.npy", IMAGES)
    np.save(tmp_path / "labels.npy", LABELS)
    dataset = open_dataset(tmp_path / "set.npz")
    assert np.array_equal(read_all(dataset), IMAGES)
    assert (dataset.sample_shape, dataset.num_classes, dataset.labels.tolist()) == ((3, 8, 8), 5, LABELS.tolist())
    assert dataset.fingerprint == open_dataset(tmp_path).fingerprint


def test_the_fingerprint_follows_pixels_labels_order_and_size(tmp_path):
    def fingerprint(images=IMAGES, labels=LABELS, size=None):
        np.savez(tmp_path / "set.npz", images, labels)  # ADM's arr_0 and arr_1
        return open_dataset(tmp_path / "set.npz", size).fingerprint

    touched = IMAGES.copy()
    touched[7, 3, 3, 1] ^= 1
    changed = [fingerprint(touched), fingerprint(IMAGES[::-1]), fingerprint(labels=LABELS + 1), fingerprint(size=4)]
    assert len({fingerprint(), fingerprint(size=8), *changed}) == 5


@pytest.mark.parametrize("shape", [(12, 8, 8), (12, 8, 8, 1), (12, 1, 8, 8)])
def test_grey_arrays(tmp_path, shape):
    np.save(tmp_path / "grey.npy", IMAGES[..., 0].reshape(shape))
    assert np.array_equal(read_all(open_dataset(tmp_path / "grey.npy")), IMAGES[..., :1])
    assert np.array_equal(read_all(open_dataset(tmp_path / "grey.npy", channels=3)), IMAGES[..., [0, 0, 0]])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 40), st.sampled_from(["L", "RGB"]))
def test_the_resize_is_pillows_antialiased_bicubic(height, width, size, mode):
    images = noise(2, height, width, len(mode))
    expected = [pillow_fit(Image.fromarray(image[..., 0] if mode == "L" else image), size, mode) for image in images]
    assert np.abs(fit(images, (len(mode), size, size)).astype(int) - expected).max() <= 2


def test_colour_becomes_pillows_grey():
    assert np.array_equal(fit(IMAGES, (1, 8, 8)), [pillow_fit(Image.fromarray(image), 8, "L") for image in IMAGES])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES * 1j}, "complex128 values"),
        ({"images": noise(2, 3, 4, 8, 8)}, "Save a table as"),
        ({"images": IMAGES[0]}, r"shape \(8, 8, 3\)"),
        ({"images": noise(3, 8, 8)}, "N, H, W, C"),
        ({"images": noise(5, 3, 8, 3)}, "N, H, W, C"),
        ({"images": IMAGES[:0]}, "no samples"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "12 samples but labels"),
        ({"images": np.array([IMAGES, None], dtype=object)}, "could run code"),
        ({"cats": IMAGES, "dogs": IMAGES}, "none is called `images`"),
    ],
)
def test_unclear_arrays_get_a_message(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(FmengineError, match=message):
        open_dataset(tmp_path / "set.npz", 8)


@pytest.mark.parametrize("labels", [LABELS - 1, LABELS / 2, np.eye(12)])
def test_labels_that_are_not_classes_are_named_and_left(tmp_path, caplog, labels):
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=labels)
    dataset = open_dataset(tmp_path / "set.npz")
    assert (dataset.num_classes, "whole number" in dataset.why_unlabelled) == (None, True)
    assert "Ignoring the labels" in caplog.text


def test_the_splits_of_one_file_stay_apart(tmp_path, caplog):
    file = tmp_path / "keras.npz"
    np.savez(file, x_train=IMAGES[:8], y_train=LABELS[:8], x_test=IMAGES[8:], y_test=LABELS[8:])
    assert np.array_equal(read_all(open_dataset(file)), IMAGES[:8])
    assert "Reading the train split" in caplog.text
    for test in (open_dataset(f"{file}:test"), open_dataset(file, held_out=True)):
        assert np.array_equal(read_all(test), IMAGES[8:])
        assert np.array_equal(test.labels, LABELS[8:])
    with pytest.raises(FmengineError, match="no val split; it has train and test"):
        open_dataset(f"{file}:val")


def python2_batch(rows, labels):
    """A batch in the opcodes and module names of Python 2, which wrote the official files."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + struct.pack("<cHcH", b"M", len(rows), b"M", rows.shape[1])
        + b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", rows.size)
        + rows.tobytes()
        + b"tb"
    )
    return b"\x80\x02}(U\x04data" + array + b"U\x06labels](" + b"".join(b"K%c" % label for label in labels) + b"eu."


BATCH_WRITERS = {
    "python 2": ("", python2_batch),
    "protocol 2": ("", lambda rows, labels: pickle.dumps({b"data": rows, b"labels": labels.tolist()}, 2)),
    "protocol 5": ("", lambda rows, labels: pickle.dumps({"data": rows, "labels": list(labels)}, 5)),
    "binary": (".bin", lambda rows, labels: np.column_stack([labels.astype(np.uint8), rows]).tobytes()),
}


def cifar_archive(folder, kind="python 2"):
    suffix, batch = BATCH_WRITERS[kind]
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    files = {name + suffix: batch(ROWS[2 * i : 2 * i + 2], LABELS[2 * i : 2 * i + 2]) for i, name in enumerate(names)}
    write(folder / "batches", files | {"readme.html": b"<html>", "preview.png": encoded(picture(), "PNG")})
    with tarfile.open(folder / "cifar.tar.gz", "w:gz") as archive:
        for file in sorted((folder / "batches").iterdir(), reverse=True):
            archive.add(file, f"cifar-10-batches/{file.name}")
    return folder / "cifar.tar.gz"


@pytest.mark.parametrize("kind", BATCH_WRITERS)
def test_cifar_archives_and_their_folders(tmp_path, kind):
    for source in (cifar_archive(tmp_path, kind), tmp_path / "batches"):
        train, test = open_dataset(source), open_dataset(f"{source}:test")
        assert np.array_equal(read_all(train, 3), CIFAR[:10])
        assert np.array_equal(read_all(test), CIFAR[10:])
        assert [*train.labels, *test.labels] == LABELS.tolist()


def test_a_pickle_that_would_call_a_function_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path, {"data_batch_1": pickle.dumps({"data": MakesAFolder(), "labels": []})})
    with pytest.raises(FmengineError, match="asks to run posix.mkdir"):
        open_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_downsampled_imagenet_counts_batches_and_labels_from_one(tmp_path, caplog):
    for number in range(1, 11):
        rows = slice(number - 1, number)
        np.savez(tmp_path / f"train_data_batch_{number}.npz", data=ROWS[rows], labels=[number], mean=ROWS.mean(0))
    np.savez_compressed(tmp_path / "val_data.npz", data=ROWS[10:], labels=[1000, 1])
    train, val = open_dataset(tmp_path), open_dataset(tmp_path, held_out=True)
    assert np.array_equal(read_all(train), CIFAR[:10])
    assert np.array_equal(read_all(val), CIFAR[10:])
    assert (train.labels.tolist(), val.labels.tolist()) == ([*range(10)], [999, 0])
    (tmp_path / "train_data_batch_4.npz").unlink()
    assert len(open_dataset(tmp_path)) == 9
    assert "only 9 of the 10" in caplog.text


@pytest.mark.parametrize("kept", [0, 0.01, 0.5])
@pytest.mark.parametrize("name", ["set.npy", "set.npz", "cifar.tar.gz", "batches/data_batch_2", "test_batch.bin"])
def test_a_file_cut_short_gets_a_message(tmp_path, name, kept):
    cifar_archive(tmp_path)
    np.save(tmp_path / "set.npy", IMAGES)
    np.savez(tmp_path / "set.npz", IMAGES)
    write(tmp_path, {"test_batch.bin": bytes(3073)})
    os.truncate(tmp_path / name, int(kept * (tmp_path / name).stat().st_size))
    with pytest.raises(FmengineError, match=name):
        open_dataset(tmp_path / name)


def test_other_paths_get_a_message(tmp_path):
    write(tmp_path, {"inner/set.zip": b"PK"})
    with tarfile.open(tmp_path / "notes.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    messages = {"absent": "not exist", "inner/set.zip": "not a zip", "notes.tar": "no images", "inner": "such as"}
    for name, message in messages.items():
        with pytest.raises(FmengineError, match=message):
            open_dataset(tmp_path / name, 8)


def test_class_names_in_an_npz(tmp_path):
    names = np.array(["fox", "10", "cat", "dog", "ant"])
    for labels in ({"labels": names[LABELS]}, {"labels": LABELS, "class_names": names}):
        np.savez(tmp_path / "set.npz", images=IMAGES, **labels)
        dataset = open_dataset(tmp_path / "set.npz")
        assert [dataset.class_names[label] for label in dataset.labels] == names[LABELS].tolist()
        assert open_dataset(tmp_path / "set.npz", format_version=1).class_names == ()


def test_labels_that_are_names_keep_them_beside_a_list_of_classes(tmp_path):
    np.savez(tmp_path / "set.npz", images=IMAGES[:3], labels=["dog", "cat", "dog"], class_names=["dog", "cat"])
    dataset = open_dataset(tmp_path / "set.npz")
    assert [dataset.class_names[label] for label in dataset.labels] == ["dog", "cat", "dog"]
