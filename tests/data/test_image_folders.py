import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
from image_files import encoded, noise, photographs, picture, read_all, write
from PIL import Image

from fmengine.data import open_dataset, prepare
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
@pytest.mark.parametrize("sides", [(9, 9), (6, 11)])
def test_a_folder_of_one_size_comes_back_exactly(tmp_path, channels, sides):
    images = noise(5, *sides, channels)
    write(tmp_path, {f"{i}.png": encoded(Image.fromarray(image.squeeze()), "PNG") for i, image in enumerate(images)})
    assert np.array_equal(read_all(open_dataset(tmp_path)), images)
    write(tmp_path, {"wide.jpg": JPEG})
    with pytest.raises(FmengineError, match="'wide.jpg' is 61×40"):
        open_dataset(tmp_path)


def class_of_each(dataset):
    return {dataset.name(i): dataset.class_names[label] for i, label in enumerate(dataset.labels)}


def test_whole_numbers_go_in_numeric_order_and_the_files_stay_in_theirs(tmp_path):
    write(tmp_path / "set", {f"{number}/x.jpg": JPEG for number in range(12)})
    new, old = (open_dataset(tmp_path / "set", 8, format_version=version) for version in (2, 1))
    assert new.class_names == tuple(map(str, range(12)))
    assert old.class_names[:4] == ("0", "1", "10", "11")
    assert [*class_of_each(new).items()] == [*class_of_each(old).items()]
    write(tmp_path / "set", {"other/x.jpg": JPEG})
    assert open_dataset(tmp_path / "set", 8).class_names == (*old.class_names, "other")


EDM = ["00000/img0.png", "00000/img1.png", "00001/img2.png"]


@pytest.mark.parametrize("wrapper", ["", "cifar/"])
@pytest.mark.parametrize(
    ("listed", "labels", "names"),
    [
        ([7, 0, 7], [7, 0, 7], ()),
        (["fox", "cat", "fox"], [1, 0, 1], ("cat", "fox")),
        (["10", "2", "33"], [1, 0, 2], ("2", "10", "33")),
        ([[0.5, 1.0]] * 3, None, ()),
        (None, None, ()),
    ],
)
def test_dataset_json_gives_the_labels_and_shard_folders_are_no_classes(tmp_path, wrapper, listed, labels, names):
    text = json.dumps({"labels": listed and [*zip(EDM, listed, strict=True)][::-1]}).encode("utf-8-sig")
    write(tmp_path / wrapper, dict.fromkeys(EDM, JPEG) | {"dataset.json": text})
    dataset = open_dataset(tmp_path, 8)
    assert (labels, names) == (None if dataset.labels is None else dataset.labels.tolist(), dataset.class_names)
    assert open_dataset(tmp_path, 8, format_version=1).class_names == ("00000", "00001")


def test_a_dataset_json_that_is_incomplete_damaged_or_another_programs(tmp_path, caplog):
    def opened(text):
        return open_dataset(write(tmp_path, dict.fromkeys(EDM, JPEG) | {"dataset.json": text.encode()}), 8)

    assert opened(json.dumps({"labels": [[EDM[0], 4], [EDM[2], 5]]})).labels.tolist() == [4, 5]
    assert f"{EDM[1]!r}: it has no label" in caplog.text
    assert EDM[1] in opened(json.dumps({"labels": [[EDM[0], 4]]})).why_unlabelled
    assert opened('{"labels": {"background": 0}}').class_names == ("00000", "00001")
    for text in ('{"labels": [', "[" * 100_000):
        with pytest.raises(FmengineError, match="dataset.json, which should hold the labels"):
            opened(text)


@pytest.mark.parametrize(("folder", "names"), [("fox", ("fox",)), ("test/fox/images", ("fox",)), ("val2017", ())])
def test_a_lone_class_folder_has_its_name(tmp_path, folder, names):
    dataset = open_dataset(write(tmp_path, {f"{folder}/{i}.jpg": JPEG for i in range(2)}), 8)
    assert (dataset.class_names, dataset.num_classes) == (names, len(names) or None)
    assert dataset.fingerprint == open_dataset(tmp_path, 8, format_version=1).fingerprint


def test_a_stray_image_is_named(tmp_path):
    assert open_dataset(photographs(tmp_path, 4), 8).why_unlabelled is None
    assert "'cover.jpg'" in open_dataset(write(tmp_path, {"cover.jpg": JPEG}), 8).why_unlabelled


def test_what_fmengine_writes_into_the_folder_is_never_data(tmp_path):
    before = open_dataset(photographs(tmp_path, 4), 8)
    outputs = {
        "runs/photos-64/run.json": b'{"format_version": 2}',
        "sweep/sweep.json": b"{}",
        "samples/dataset.json": b'{\n "made_by": "fmengine", "labels": null}',
    }
    pictures = ["runs/photos-64/loss.png", "runs/photos-64/samples/1.png", "sweep/sweep.png", "samples/0.png"]
    write(tmp_path, outputs | dict.fromkeys(pictures, JPEG))
    prepare(tmp_path, tmp_path / "prepared", 8)
    after = open_dataset(tmp_path, 8)
    assert (after.fingerprint, after.class_names) == (before.fingerprint, before.class_names)
    assert listed(tmp_path / "samples") == ["0.png"]
    with pytest.raises(FmengineError, match="is a run"):
        open_dataset(tmp_path / "runs/photos-64", 8)


def test_latin_1_names_become_text(tmp_path):
    root = tmp_path / os.fsdecode(b"m\xfcller")
    write(root, {os.fsdecode(name): JPEG for name in (b"caf\xe9/\xe9.jpg", "café/x.jpg".encode(), b"\xfcber/x.jpg")})
    assert "müller" in str(prepare(root, root / "out", 8))
    for dataset in (open_dataset(root, 8), open_dataset(root / "out")):
        assert (dataset.class_names, dataset.labels.tolist()) == (("café", "über"), [0, 0, 1])
        assert len(read_all(dataset)) == 3


@pytest.mark.parametrize("size", [100_000, (8, 100_000), 0, 8.5, (8, 8, 8), 10**30])
def test_an_absurd_size_is_refused_before_anything_is_read(tmp_path, size):
    with pytest.raises(FmengineError, match="from 1 to 16,384 px"):
        prepare(tmp_path / "absent", tmp_path / "out", size)
    assert not (tmp_path / "out").exists()


def test_plain_pictures_keep_the_fingerprint_that_version_1_gave(tmp_path):
    files = {f"{'ab'[i % 2]}/{i}.pgm": b"P5 200 100 255 " + bytes(range(i, i + 200)) * 100 for i in range(5)}
    for version in (1, 2):
        assert (
            open_dataset(write(tmp_path, files), 8, format_version=version).fingerprint
            == "a1b3ae0bff4545d2e0cd0f54df7deefb"
        )
