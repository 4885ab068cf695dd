import gc
import io
import json
import os
import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from image_files import encoded, global_batches, picture, png_16, read_all, write
from pyarrow import parquet

from fmengine.data import open_dataset, prepare, tars
from fmengine.data import parquet as our_parquet
from fmengine.errors import FmengineError

CLASSES = ("cat", "dog", "fox")
LABELS = [i // 4 for i in range(12)]
NAMES = [f"{CLASSES[label]}/{i:02}.{'png' if i % 3 else 'jpeg'}" for i, label in enumerate(LABELS)]
FILES = {name: encoded(picture(i), name.split(".")[1]) for i, name in enumerate(NAMES)}
JPEG = FILES[NAMES[0]]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FMENGINE_CACHE", str(tmp_path / ".cache"))
    return tmp_path / ".cache"


def write_zip(file, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in reversed(members.items()):
            archive.writestr(name, data)
    return file


def write_tar(file, members):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz" if file.suffix == ".gz" else "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file


def write_shards(folder, images, sidecar, key="{i:03}", suffix=".tar"):
    """Shards 8, 9 and 10, unpadded, of five, five and two samples."""
    for first in range(0, 12, 5):
        members = {}
        for i in range(first, min(first + 5, 12)):
            stem = key.format(i=i, within=i - first, name=CLASSES[LABELS[i]])
            members |= {f"{stem}.{kind}": text.encode() for kind, text in sidecar(i).items()}
            members[f"{stem}.{NAMES[i].split('.')[1]}"] = images[i]
        write_tar(folder / f"shard-{8 + first // 5}{suffix}", members)
    return folder


def write_parquet(file, images, labels, names=CLASSES, **options):
    """With the schema and metadata that the `datasets` library writes."""
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table(
        {"image": [{"bytes": data, "path": "x.jpg"} for data in images], "label": labels},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        parquet.write_table(table, stream, **{"row_group_size": 3} | options)
    return file


def hub_folder(folder, images):
    write_parquet(folder / "data/train-00000-of-00002.parquet", images[:7], LABELS[:7])
    write_parquet(folder / "data/train-00001-of-00002.parquet", images[7:], LABELS[7:])
    write_parquet(folder / "data/test-00000-of-00001.parquet", [JPEG], [-1])
    return write(folder, {"README.md": b"", "teaser.jpg": JPEG})


def named(images, prefix=""):
    return {prefix + name: data for name, data in zip(NAMES, images, strict=True)}


def edm(images):
    names = [f"{i // 10:05}/img{i:08}.png" for i in range(12)]
    listed = [[name, CLASSES[label]] for name, label in zip(names, LABELS, strict=True)]
    return dict(zip(names, images, strict=True)) | {"dataset.json": json.dumps({"labels": listed})}


SOURCES = {
    "zip": lambda at, x: write_zip(at / "a.zip", named(x, "pets/") | {"__MACOSX/pets/._a.png": b"", "pets/cat/": b""}),
    "EDM's zip": lambda at, x: write_zip(at / "a.zip", edm(x), zipfile.ZIP_STORED),
    "tar of folders": lambda at, x: write_tar(at / "a.tar.gz", dict(reversed(named(x, "./").items()))),
    "names in .cls": lambda at, x: write_shards(at / "a", x, lambda i: {"cls": CLASSES[LABELS[i]] + "\n"}, "{within}"),
    "names in keys": lambda at, x: write_shards(
        at / "a", x, lambda i: {"cls": str(LABELS[i])}, "{name}/{i}", ".tar.gz"
    ),
    "names in .json": lambda at, x: write_shards(
        at / "a", x, lambda i: {"json": json.dumps({"label": LABELS[i], "class_name": CLASSES[LABELS[i]]})}
    ),
    "names in a list": lambda at, x: write(
        write_shards(at / "a", x, lambda i: {"cls": str(LABELS[i]), "txt": "a"}), {"classnames.txt": b"cat\ndog\nfox\n"}
    ),
    "parquet file": lambda at, x: write_parquet(at / os.fsdecode(b"\xe9.parquet"), x, LABELS, row_group_size=100),
    "parquet folder": lambda at, x: hub_folder(at / "a", x),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_prepares_shuffles_and_skips_as_the_folder_does(tmp_path, kind):
    images = [*FILES.values()]
    images[3], images[7] = images[3][:-200], b""
    folder, source = write(tmp_path / "folder", named(images)), SOURCES[kind](tmp_path, images)
    first, second = (prepare(path, tmp_path / out, 8) for path, out in ((folder, "first"), (source, "second")))
    for name in ("images.npy", "labels.npy"):
        assert (first.out / name).read_bytes() == (second.out / name).read_bytes()
    assert (second.manifest.class_names, second.manifest.count, len(second.manifest.skipped)) == (CLASSES, 10, 2)
    x, labels, _ = global_batches(open_dataset(folder, 8), 3, 8, flip=True)
    resumed, resumed_labels, _ = global_batches(open_dataset(source, 8), 2, 8, 2, flip=True, start_step=1)
    assert (np.array_equal(resumed, x[8:]), resumed_labels) == (True, labels[8:])


@pytest.mark.parametrize("kind", ["zip", "names in .cls", "parquet file"])
def test_the_fingerprint_survives_a_move_and_notices_a_change(tmp_path, kind):
    deep = np.random.default_rng(0).integers(0, 4096, (13, 4, 6, 3))
    fingerprints = []
    for name, values in (("here", deep[:12]), ("there", deep[:12]), ("here", deep[1:])):
        (tmp_path / name).mkdir(exist_ok=True)
        dataset = open_dataset(SOURCES[kind](tmp_path / name, [png_16(x) for x in values]))
        assert np.array_equal(read_all(dataset), values)
        fingerprints.append(dataset.fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_a_run_can_go_on_from_the_unpacked_zip(tmp_path):
    file = write_zip(tmp_path / "a.zip", FILES | {"café/x.jpg": JPEG, "runs/a/run.json": b"{}", "runs/a/x.png": JPEG})
    shutil.unpack_archive(file, tmp_path / "unpacked")
    assert open_dataset(file, 8).fingerprint == open_dataset(tmp_path / "unpacked", 8).fingerprint


@pytest.mark.parametrize(("stored", "name"), [("caé".encode(), "caé"), (b"caf\xe9", "café")])
def test_zip_names_without_the_utf8_flag(tmp_path, stored, name):
    file = write_zip(tmp_path / "a.zip", {"QQQQ/x.jpg": JPEG, "dog\\x.jpg": JPEG})
    file.write_bytes(file.read_bytes().replace(b"QQQQ", stored))
    dataset = open_dataset(file, 8)
    assert (dataset.class_names, len(read_all(dataset))) == ((name, "dog"), 2)


def test_a_zips_own_wrapper_is_no_class(tmp_path):
    assert open_dataset(write_zip(tmp_path / "photos.zip", {"photos/x.jpg": JPEG}), 8).labels is None


def test_splits_are_never_mixed(tmp_path):
    both = {"set/train/a.jpg": JPEG, "set/train/b.jpg": JPEG, "set/val/a.jpg": JPEG}
    write_tar(tmp_path / "shards/train/0.tar", {"a.jpg": JPEG, "b.jpg": JPEG})
    write_tar(tmp_path / "shards/val/0.tar", {"a.jpg": JPEG})
    write_parquet(tmp_path / "hub/train-00000-of-00001.parquet", [JPEG] * 2, [0, 1])
    write_parquet(tmp_path / "hub/validation-00000-of-00001.parquet", [JPEG], [0])
    write_parquet(tmp_path / "hub/extra-00000-of-00001.parquet", [JPEG] * 5, [0] * 5)
    sources = write_zip(tmp_path / "a.zip", both), write_tar(tmp_path / "a.tar", both)
    for source in (*sources, tmp_path / "shards", tmp_path / "hub"):
        opened = open_dataset(source, 8), open_dataset(source, 8, held_out=True), open_dataset(f"{source}:val", 8)
        assert [*map(len, opened)] == [2, 1, 1]
        with pytest.raises(FmengineError, match="no test split"):
            open_dataset(f"{source}:test", 8)
    write_parquet(tmp_path / "hub/coarse/train-00000-of-00001.parquet", [JPEG], [0])
    with pytest.raises(FmengineError, match="must not be mixed"):
        open_dataset(tmp_path / "hub", 8)


def test_bare_missing_and_absent_labels_in_shards(tmp_path, caplog):
    images = [*FILES.values()]
    dataset = open_dataset(write_shards(tmp_path / "a", images, lambda i: {} if i == 5 else {"cls": str(2 * i)}), 8)
    assert (dataset.labels.tolist(), dataset.class_names) == ([2 * i for i in range(12) if i != 5], ())
    assert "'005.png': it has no label" in caplog.text
    dataset = open_dataset(write_shards(tmp_path / "b", images, lambda i: {"json": '{"caption": "a"}'}, "s{i}"), 8)
    assert (dataset.labels, dataset.name(10)) == (None, "s10.png")


@pytest.mark.parametrize(
    ("shards", "samples"),
    [
        (["a.mask.png a.jpg b.mask.png b.jpg", "c.mask.png c.jpg"], "a.jpg b.jpg c.jpg"),
        (["a.jpg a.png b.jpg b.png", "c.png c.jpg d.png d.jpg"], "a.jpg b.jpg c.jpg d.jpg"),
        (["a.png a.mask.png b.jpg c.jpg c.mask.png d.jpg d.mask.png"], "a.png b.jpg c.jpg d.jpg"),
        (["a.x.jpg a.y.jpg b.v.jpg b.w.jpg"], "a.x.jpg a.y.jpg b.v.jpg b.w.jpg"),
        (["a.png b.jpg c.jpg"], "a.png b.jpg c.jpg"),
    ],
)
def test_a_samples_mask_is_no_sample(tmp_path, shards, samples):
    for number, names in enumerate(shards):
        write_tar(tmp_path / f"{number}.tar", dict.fromkeys(names.split(), JPEG))
    dataset = open_dataset(tmp_path, 8)
    assert [dataset.name(i) for i in range(len(dataset))] == samples.split()


def test_a_link_may_come_before_its_target(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("cat/a.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, "../dog/b.jpg"
        archive.addfile(link)
        archive.add(write(tmp_path, {"b.jpg": JPEG}) / "b.jpg", "dog/b.jpg")
    assert len(read_all(open_dataset(tmp_path / "a.tar", 8))) == 2


def test_a_list_of_too_few_classes_names_none(tmp_path):
    shards = write_shards(tmp_path / "a", [*FILES.values()], lambda i: {"cls": str(LABELS[i] + 1)})
    dataset = open_dataset(write(shards, {"classes.txt": b"cat\ndog\nfox\n\n"}), 8)
    assert (dataset.class_names, dataset.labels.max()) == ((), 3)


def test_a_tar_is_scanned_once_until_it_changes_and_an_idle_index_goes(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(tars, "_LEAST_IMAGES_FOR_AN_INDEX", 1)
    shards = SOURCES["names in .json"](tmp_path, [*FILES.values()])
    first = open_dataset(shards, 8)
    write(cache / "tar", {"0" * 32: b"[]", "mine.tar": b""})
    for file in (cache / "tar").iterdir():
        os.utime(file, (0, 0))
    with monkeypatch.context() as patch:
        patch.delattr(tars.TarFiles, "_scan")
        second = open_dataset(shards, 8)
    assert (second.fingerprint, second.class_names) == (first.fingerprint, CLASSES)
    write_tar(shards / "shard-10.tar", {"x.jpg": JPEG, "x.json": b'{"label": 0, "class_name": "cat"}'})
    assert len(open_dataset(shards, 8)) == 11
    kept = os.listdir(cache / "tar")
    assert (len(kept), "0" * 32 in kept, "mine.tar" in kept) == (5, False, True)


@pytest.mark.parametrize("kept", [0, 100, 1024, 1100, 2000])
@pytest.mark.parametrize("kind", ["zip", "tar of folders", "names in .cls", "parquet folder"])
def test_an_archive_cut_short_is_named(tmp_path, kind, kept):
    source = SOURCES[kind](tmp_path, [*FILES.values()])
    file = source if source.is_file() else max([*source.rglob("*.tar"), *source.rglob("*.parquet")])
    os.truncate(file, kept)
    with pytest.raises(FmengineError, match=f"Cannot read .*{file.name}"):
        open_dataset(source, 8)


def test_a_zip_member_with_a_wrong_checksum_is_a_bad_file(tmp_path):
    file = write_zip(tmp_path / "a.zip", FILES, zipfile.ZIP_STORED)
    file.write_bytes(file.read_bytes().replace(JPEG, JPEG[:-30] + b"\0" + JPEG[-29:]))
    dataset = open_dataset(file, 8)
    assert (len(read_all(dataset)), "Bad CRC" in dataset.skipped[NAMES[0]]) == (11, True)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_threads_share_a_zip_and_notice_when_it_is_cut(tmp_path, compression):
    """Up to Python 3.12.8, zipfile skips a header's extra field from wherever another thread has left the file."""
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in FILES.items():
            member = zipfile.ZipInfo(name)
            member.extra = b"UT\5\0\1\0\0\0\0"  # the time, as the zip program adds it
            archive.writestr(member, data, compression)
    dataset = open_dataset(tmp_path / "a.zip", 8)
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(dataset._files.read, [*range(12)] * 20)] == [*FILES.values()] * 20
    os.truncate(tmp_path / "a.zip", os.path.getsize(tmp_path / "a.zip") * 2 // 3)
    with pytest.raises(FmengineError, match="cut short since"):
        read_all(dataset)


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        (["0", "10", "2"], [0, 2, 1], ("0", "2", "10")),
        (["z", "crane", "crane"], [0, 1, 2], ("z", "crane (1)", "crane (2)")),
    ],
)
def test_parquet_class_names(tmp_path, names, labels, expected):
    dataset = open_dataset(write_parquet(tmp_path / "a.parquet", [JPEG] * 3, [0, 1, 2], names), 8)
    assert (dataset.labels.tolist(), dataset.class_names) == (labels, expected)


def test_parquet_from_other_writers(tmp_path):
    parquet.write_table(
        pa.table({"id": [1, 2, 3], "png": [JPEG, None, JPEG], "label": [*"bab"]}), tmp_path / "a.parquet"
    )
    dataset = open_dataset(tmp_path / "a.parquet", 8)
    assert (len(read_all(dataset)), [*dataset.skipped], dataset.class_names) == (2, ["a.parquet#1"], ("a", "b"))
    parquet.write_table(pa.table({"height": [1.5]}), tmp_path / "a.parquet")
    with pytest.raises(FmengineError, match=r"no column of image files among \['height'\]"):
        open_dataset(tmp_path / "a.parquet")
    assert open_dataset(f"{hub_folder(tmp_path / 'hub', [JPEG] * 12)}:test", 8).labels is None


def test_parquets_copies_can_be_lost_at_any_time_and_prepare_leaves_none(tmp_path, cache, monkeypatch):
    def copies():
        return [file for file in cache.rglob("*") if file.is_file() and file.suffix != ".lock"]

    source = write_parquet(tmp_path / "a.parquet", FILES.values(), LABELS)
    prepare(source, tmp_path / "out", 8)
    assert not copies()
    dataset = open_dataset(source, 8)
    images = read_all(dataset)
    first, second, third, _ = copies()
    first.unlink(), os.truncate(second, 0), os.truncate(third, 100)
    assert np.array_equal(read_all(dataset), images)

    def read_group(group):
        monkeypatch.setattr(our_parquet, "_read_group", original)
        shutil.rmtree(cache)
        return original(group)

    original = our_parquet._read_group
    monkeypatch.setattr(our_parquet, "_read_group", read_group)
    first.unlink()
    assert np.array_equal(read_all(dataset), images)


def test_parquets_copies_go_with_their_last_reader(tmp_path, cache):
    source = write_parquet(tmp_path / "a.parquet", FILES.values(), LABELS)
    write(cache / "parquet", {"0" * 32 + "/0": b"a killed job's", "mine/0.parquet": b""})
    gc.disable()  # a data set's decoders, which hold GPU memory, should not wait for the collector either
    try:
        first, second = open_dataset(source, 8), open_dataset(source, 8)
        read_all(first)
        del first
        assert len([*cache.glob("parquet/*/*")]) == 1 + 4
        del second
        assert os.listdir(cache / "parquet") == ["mine"]
    finally:
        gc.enable()
