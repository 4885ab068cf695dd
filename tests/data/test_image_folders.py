import os
import shutil
import unicodedata

import numpy as np
import pytest
from image_files import encoded, noise, photographs, picture, read_all, write
from PIL import Image

from fmengine.data import open_dataset
from fmengine.errors import FmengineError

JPEG = encoded(picture())


def listed(folder):
    dataset = open_dataset(folder, 8)
    return [dataset.name(position) for position in range(len(dataset))]


def test_odd_names_are_read_and_litter_is_not(tmp_path):
    wanted = ["a b/UPPER.JPG", "a b/deep/er/x.jpeg", "café/[red]é.Png", os.fsdecode(b"z/latin\xe9.jpg")]
    litter = [".DS_Store", "a b/._x.jpg", "__MACOSX/a b/x.jpg", ".ipynb_checkpoints/x.jpg", "notes.txt", "z/Thumbs.db"]
    write(tmp_path, dict.fromkeys(wanted + litter, JPEG))
    (tmp_path / "empty").mkdir()
    dataset = open_dataset(tmp_path, 8)
    assert listed(tmp_path) == wanted
    assert (dataset.labels.tolist(), dataset.class_names) == ([0, 0, 1, 2], ("a b", "café", "z"))
    assert len(read_all(dataset)) == 4
    assert len(dataset.fingerprint) == 32


def test_links_are_followed_but_not_in_circles(tmp_path, caplog):
    write(tmp_path, {"elsewhere/x.jpg": JPEG, "set/a/x.jpg": JPEG})
    (tmp_path / "set/a/y.jpg").symlink_to(tmp_path / "elsewhere/x.jpg")
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set")
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/unmounted").symlink_to(tmp_path / "absent")
    assert listed(tmp_path / "set") == ["a/x.jpg", "a/y.jpg", "b/x.jpg"]
    assert "unmounted" in caplog.text


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["ILSVRC2012_val_00000001.JPEG", "ILSVRC2012_val_00000002.JPEG"], None),
        (["images/a.jpg", "images/b.jpg"], None),
        (["stray.jpg", "cat/a.jpg", "dog/a.jpg"], None),
        (["images/cat/a.jpg", "images/cat/b.jpg", "images/cats/a.jpg"], [0, 0, 1]),
        (["bullet_train/a.jpg", "test_tube/a.jpg", "train/a.jpg"], [0, 1, 2]),
    ],
)
def test_labels_come_from_class_folders_only(tmp_path, names, labels):
    dataset = open_dataset(write(tmp_path, dict.fromkeys(names, JPEG)), 8)
    assert len(dataset) == len(names)
    assert labels == (None if dataset.labels is None else dataset.labels.tolist())


@pytest.mark.parametrize(
    "folders",
    [
        ("train/cat", "val"),
        ("Data/train2017", "Data/val2017"),
        ("cat/Training", "cat/Testing"),
        (".", "test"),
        ("a", "val"),
    ],
)
def test_splits_are_never_mixed(tmp_path, folders):
    with pytest.raises(FmengineError, match="mixed"):
        open_dataset(write(tmp_path, {f"{folder}/x.jpg": JPEG for folder in folders}), 8)


def test_the_fingerprint_survives_a_move_and_notices_a_change(tmp_path):
    def fingerprint(form):
        files = {unicodedata.normalize(form, name): encoded(picture(i)) for i, name in enumerate(["é.jpg", "f.jpg"])}
        return open_dataset(write(tmp_path / form, files), 8).fingerprint

    assert fingerprint("NFC") == fingerprint("NFD")
    folder = photographs(tmp_path / "set", 4)
    seen = [open_dataset(folder, 8).fingerprint]
    assert open_dataset(shutil.copytree(folder, tmp_path / "copy"), 8).fingerprint == seen[0]
    for change in (
        lambda: write(folder, {"class0/0001.jpg": JPEG}),
        lambda: write(folder, {"class1/new.jpg": JPEG}),
        lambda: (folder / "class1/0002.jpg").rename(folder / "class0/0002.jpg"),
        (folder / "class0/0000.jpg").unlink,
    ):
        change()
        seen.append(open_dataset(folder, 8).fingerprint)
    assert len(set(seen)) == 5
    assert sorted(file.name for file in folder.rglob("*") if file.suffix != ".jpg") == ["class0", "class1"]


@pytest.mark.parametrize("channels", [1, 3])
def test_a_folder_of_equal_squares_comes_back_exactly(tmp_path, channels):
    images = noise(5, 9, 9, channels)
    write(tmp_path, {f"{i}.png": encoded(Image.fromarray(image.squeeze()), "PNG") for i, image in enumerate(images)})
    assert np.array_equal(read_all(open_dataset(tmp_path)), images)
    write(tmp_path, {"wide.jpg": JPEG})
    with pytest.raises(FmengineError, match="'wide.jpg' is 61×40"):
        open_dataset(tmp_path)
