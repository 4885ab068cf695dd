import numpy as np
import pytest
import torch
from image_files import encoded, noise, write
from PIL import Image

from fmengine.config import load_config
from fmengine.data import open_dataset, paired, prepare, read_batches, training_batches
from fmengine.data.matching import open_for_model
from fmengine.errors import FmengineError
from fmengine.training.recipe import recipe_for
from fmengine.training.settle import settle

IMAGES = noise(8, 4, 6, 3)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def folder(path, names, images):
    return write(path, {name: encoded(Image.fromarray(x), name[-3:]) for name, x in zip(names, images, strict=True)})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("prefix", ["{}/", "", "red/{}/"])
def test_images_are_matched_by_name_and_flipped_and_replaced_together(tmp_path, prefix, device):
    x = folder(tmp_path / "x", [f"{'ba'[i % 2]}/{i}.png" for i in range(8)], IMAGES)
    names = [prefix.format("ba"[i % 2]) + f"{i}.bmp" for i in range(8)]
    red = folder(tmp_path / "red", [*names, "0 spare.bmp"], [*IMAGES[..., 0], IMAGES[0, ..., 1]])
    write(x, {"a/1.png": b""}), write(red, {names[2]: b""})
    pairs = paired(open_dataset(x), open_dataset(red))
    with training_batches(pairs, seed=0, batch_size=64, flip=True, device=device) as batches:
        batch = next(batches)
    assert torch.equal(batch.condition, batch.x[..., :1])
    assert len(batch.x.unique(dim=0)) == 12  # six pairs, either way round
    (batch,) = read_batches(pairs, range(8), 8, device)
    assert (len(batch.x), torch.equal(batch.condition, batch.x[..., :1])) == (6, True)
    assert (set(pairs.skipped), pairs.class_names) == ({"a/1.png", names[2]}, ("a", "b"))


def test_vectors_are_matched_by_row_and_never_flipped():
    vectors = np.arange(24.0).reshape(8, 3)
    pairs = paired(open_dataset((IMAGES, np.arange(8))), open_dataset(vectors))
    with training_batches(pairs, seed=0, batch_size=32, flip=True) as batches:
        batch = next(batches)
    assert np.array_equal(batch.condition, vectors[batch.labels])
    assert pairs.conditions.sample_shape == (3,)
    changed = [
        paired(open_dataset((x, np.arange(8))), open_dataset(v)) for x, v in ((~IMAGES, vectors), (IMAGES, -vectors))
    ]
    assert len({dataset.fingerprint for dataset in (pairs, *changed)}) == 3


def test_other_labels_leave_the_fingerprint_and_the_original():
    dataset, conditions = open_dataset((IMAGES, np.array([*"abababab"]))), open_dataset(IMAGES)
    other = dataset.relabelled(np.arange(8))
    assert (other.fingerprint, other.num_classes, dataset.num_classes) == (dataset.fingerprint, 8, 2)
    assert next(read_batches(other, [5], 1)).labels.tolist() == [5]
    assert next(read_batches(dataset.relabelled(None), [5], 1)).labels is None
    assert paired(other, conditions).fingerprint == paired(dataset, conditions).relabelled(np.arange(8)).fingerprint


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (["a.png", "b.png"], ["a.bmp", "c.bmp"], "'b.png' has no condition"),
        (["a.png"], ["a.bmp", "a.gif"], "more than one"),
        (["cat/1.png", "dog/1.png"], ["cat/1.png"], "'dog/1.png' has no condition"),
    ],
)
def test_a_missing_or_doubtful_partner_is_named(tmp_path, ours, theirs, message):
    sides = [open_dataset(folder(tmp_path / str(i), n, IMAGES[: len(n)])) for i, n in enumerate((ours, theirs))]
    with pytest.raises(FmengineError, match=message):
        paired(*sides)


def test_rows_that_cannot_match_are_refused(tmp_path):
    with pytest.raises(FmengineError, match="8 samples and 7 conditions"):
        paired(open_dataset(IMAGES), open_dataset(IMAGES[1:]))
    sources = [write(folder(tmp_path / n, ["a.png", "b.png"], IMAGES[:2]), {f"{n}.png": b""}) for n in "ab"]
    with pytest.raises(FmengineError, match="left 'a' out of only one"):
        paired(*(open_dataset(prepare(source, source / "out").out) for source in sources))
    pairs = paired(*map(open_dataset, sources))
    with pytest.raises(FmengineError, match="cannot be read"), training_batches(pairs, seed=0, batch_size=1) as batches:
        next(batches)


@pytest.mark.parametrize(
    ("samples", "conditions", "axes"),
    [
        ((2, 8, 4), (16, 8, 4), "CHW"),  # by itself, the second would pass for HWC
        ((4, 4, 4), (4, 4, 4), "CHW"),
        ((8, 8), (1, 8, 8), "HW"),
        ((8, 8), (8, 8), None),
    ],
)
def test_conditions_and_held_out_arrays_are_read_in_the_models_shape(tmp_path, samples, conditions, axes):
    x, cond = (np.random.default_rng(0).normal(size=(5, *shape)) for shape in (samples, conditions))
    np.save(tmp_path / "cond.npy", cond)
    settings = [f"data.condition_path={tmp_path / 'cond.npy'}", *[f"data.axes={axes}"] * bool(axes)]
    settled = settle(load_config("tiny", settings), dataset=x)
    for pairs in (settled.dataset, open_for_model(settled.config, x[:3], cond[:3])):
        (batch,) = read_batches(pairs, range(3), 3)
        assert np.array_equal(batch.x.movedim(-1, 1).flatten(), x[:3].ravel())
        assert np.array_equal(batch.condition.movedim(-1, 1).flatten(), cond[:3].ravel())


@pytest.mark.parametrize(("pattern", "is_doubtful"), [("{}.png", True), ("{:02}.png", False)])
def test_rows_matched_to_files_out_of_their_numeric_order_are_pointed_out(tmp_path, caplog, pattern, is_doubtful):
    files = open_dataset(folder(tmp_path, [pattern.format(number) for number in (2, 9, 10)], IMAGES[:3]))
    paired(files, open_dataset(np.eye(3)))
    assert ("'10.png' comes before '2.png'" in caplog.text) == is_doubtful


def test_8_bit_samples_of_five_channels_are_fields_and_such_conditions_stay_pixels(tmp_path):
    np.save(file := tmp_path / "bands.npy", noise(4, 8, 8, 5))
    settled = settle(recipe_for([f"data.path={file}", f"data.condition_path={file}"]))
    assert (settled.config.data.kind, settled.dataset.deep, settled.config.data.condition.units) == (
        "fields",
        True,
        None,
    )
