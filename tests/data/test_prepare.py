import errno
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from image_files import encoded, error, noise, photographs, picture, read_all, write

from fmengine.data import open_dataset, prepare
from fmengine.errors import FmengineError

preparing = sys.modules[prepare.__module__]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1" / "prepared"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Twelve files, of which the third and the tenth are bad, written two at a time and saved after each two."""
    monkeypatch.setattr(preparing, "_BATCH_BYTES", 2 * 8 * 8 * 3)
    monkeypatch.setattr(preparing, "_SECONDS_BETWEEN_SAVES", 0)
    files = {f"{'ab'[i // 6]}/{i:02}.png": encoded(picture(i), "PNG") for i in range(12)}
    return write(tmp_path / "source", files | {"a/02.png": b"", "b/09.png": b"no"})


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def interrupted(source, out, after, **options):
    def stop(done, _):
        if done >= after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(source, out, 8, progress=stop, **options)


def test_the_output_is_plain_numpy_and_what_training_would_read(tmp_path, source):
    summary = str(prepare(source, tmp_path / "out", 8))
    assert "10 RGB images of 8×8 px" in summary
    assert "left out: 2" in summary
    assert set(contents(tmp_path / "out")) == {"images.npy", "labels.npy", "manifest.json"}
    assert np.array_equal(np.load(tmp_path / "out/images.npy"), read_all(open_dataset(source, 8)))
    assert np.load(tmp_path / "out/labels.npy").tolist() == [0] * 5 + [1] * 5
    manifest = json.loads((tmp_path / "out/manifest.json").read_bytes())
    assert (manifest["version"], [*manifest["skipped"]]) == (1, ["a/02.png", "b/09.png"])
    assert "antialiased bicubic" in manifest["resize_filter"]
    assert open_dataset(tmp_path / "out").class_names == ("a", "b")


def test_jpegs_arrays_and_names_that_are_not_utf8(tmp_path):
    folder = write(photographs(tmp_path / "flat", 5, classes=1), {os.fsdecode(b"class0/\xe9.jpg"): b""})
    prepare(folder, tmp_path / "from files", 8)
    assert error(read_all(open_dataset(tmp_path / "from files")), read_all(open_dataset(folder, 8))) < 1
    assert open_dataset(tmp_path / "from files").class_names == ("class0",)
    np.save(tmp_path / "grey.npy", noise(1001, 6, 6))
    prepare(tmp_path / "grey.npy", tmp_path / "from array", 6)
    assert np.array_equal(np.load(tmp_path / "from array/images.npy"), noise(1001, 6, 6, 1))


@pytest.mark.parametrize("after", [2, 6, 12])
def test_an_interrupted_run_is_not_a_set_and_resumes_to_the_same_bytes(tmp_path, source, after):
    prepare(source, tmp_path / "unbroken", 8)
    interrupted(source, tmp_path / "out", after)
    with pytest.raises(FmengineError, match="unfinished"):
        open_dataset(tmp_path / "out")
    with (tmp_path / "out/images.npy.partial").open("ab") as file:
        file.write(b"half a row, written after the last save")
    reported = []
    prepare(source, tmp_path / "out", 8, progress=lambda done, _: reported.append(done))
    assert all(done > after for done in reported)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_at_any_write_leaves_nothing_that_looks_whole(tmp_path, source, monkeypatch, call):
    prepare(source, tmp_path / "unbroken", 8)
    real, left = getattr(os, call), None

    def fail_in_turn(*arguments):
        nonlocal left
        if (left := left - 1) == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    monkeypatch.setattr(os, call, fail_in_turn)
    for turn in range(1, 12):
        out, left = tmp_path / str(turn), turn
        with pytest.raises(FmengineError, match="No space left"):
            prepare(source, out, 8)
        with pytest.raises(FmengineError):
            open_dataset(out)
        prepare(source, out, 8)
        assert contents(out) == contents(tmp_path / "unbroken")


def test_a_changed_source_is_neither_resumed_nor_taken_for_done(tmp_path, source):
    interrupted(source, tmp_path / "unfinished", 6)
    prepare(source, tmp_path / "done", 8)
    assert prepare(source, tmp_path / "done", 8).already_done
    os.utime(source / "a/00.png", (0, 0))
    for name in ("unfinished", "done"):
        with pytest.raises(FmengineError, match="--overwrite"):
            prepare(source, tmp_path / name, 8)
        assert not prepare(source, tmp_path / name, 8, overwrite=True).already_done


def test_the_users_files_are_safe(tmp_path, source):
    out = write(tmp_path / "out", {"notes.txt": b"mine"})
    with pytest.raises(FmengineError, match="--overwrite"):
        prepare(source, out, 8)
    assert contents(out) == {"notes.txt": b"mine"}
    prepare(source, out, 4, overwrite=True)
    interrupted(source, out, 6, overwrite=True)
    assert open_dataset(out).sample_shape == (3, 4, 4)
    assert (out / "notes.txt").read_bytes() == b"mine"
    for itself in (out, out / "images.npy"):
        with pytest.raises(FmengineError, match="replace the source"):
            prepare(itself, out, 2, overwrite=True)


def test_two_runs_cannot_write_one_folder(tmp_path, source):
    with pytest.raises(FmengineError, match="Another `fmengine prepare`"):
        prepare(source, tmp_path / "out", 8, progress=lambda *_: prepare(source, tmp_path / "out", 8))


def test_a_version_1_set_still_opens_with_the_same_fingerprint():
    dataset = open_dataset(FIXTURE)
    ramps = [[[[40 * i, 16 * row, 16 * column] for column in range(16)] for row in range(16)] for i in range(6)]
    assert np.array_equal(read_all(dataset), ramps)
    assert (dataset.labels.tolist(), dataset.class_names) == ([0, 0, 0, 1, 1, 1], ("dark", "light"))
    assert dataset.fingerprint == "591859d8c702a4080c5f758fb3fd685b"  # runs store it, and must go on resuming


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: os.truncate(out / "images.npy", 1000), "cut short"),
        (lambda out: (out / "labels.npy").unlink(), "lacks labels.npy"),
        (lambda out: np.save(out / "images.npy", noise(6, 8, 8, 3)), "not the array"),
        (lambda out: write(out, {"manifest.json": b'{"format": "fmengine-prepared", "version": 3}'}), "Upgrade"),
    ],
)
def test_a_damaged_or_newer_set_gets_a_message(tmp_path, damage, message):
    damage(shutil.copytree(FIXTURE, tmp_path / "out"))
    with pytest.raises(FmengineError, match=message):
        open_dataset(tmp_path / "out")


def test_a_set_begun_by_version_1_is_finished_as_it_was_begun(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "_BATCH_BYTES", 8 * 8 * 3)
    monkeypatch.setattr(preparing, "_SECONDS_BETWEEN_SAVES", 0)
    source = write(tmp_path / "source", {f"{name}/x.png": encoded(picture(name), "PNG") for name in (2, 10, 33)})
    interrupted(source, tmp_path / "out", 2)
    draft = tmp_path / "out/manifest.json.partial"
    old = {key: value for key, value in json.loads(draft.read_bytes()).items() if key != "colour_profiles"}
    fingerprint = open_dataset(source, 8, format_version=1).fingerprint
    draft.write_text(json.dumps(old | {"class_names": ["10", "2", "33"], "source_fingerprint": fingerprint}))
    assert "earlier release" in str(prepare(source, tmp_path / "out", 8))
    assert np.load(tmp_path / "out/labels.npy").tolist() == [0, 1, 2]
    assert open_dataset(tmp_path / "out", format_version=1).class_names == ("10", "2", "33")
    dataset = open_dataset(tmp_path / "out")
    assert (dataset.class_names, dataset.labels.tolist()) == (("2", "10", "33"), [1, 0, 2])
