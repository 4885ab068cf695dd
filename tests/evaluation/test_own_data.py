"""Whole runs, as a user would make them: named classes, fine-tunes, fields, tables and conditions."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy import stats

import fmengine
from fmengine import FmengineError
from fmengine.store import RunFolder
from fmengine.training.settle import settle

SMALL = ["model.channels=8", "model.multipliers=[1]", "model.head_channels=8", "model.groups=2", "data.image_size=4"]
SHORT = ["train.steps=3", "train.batch_size=4", "eval.held_out_images=4", "eval.grid_images=0"]
RANDOM = np.random.default_rng(0)


def sets(*settings):
    return [word for setting in settings for word in ("--set", setting)]


def config(run, data, *settings, network=SMALL):
    return fmengine.load_config("tiny-fast", [f"output_dir={run}", f"data.path={data}", *network, *SHORT, *settings])


def class_folders(root, names):
    """A class's images have a brightness of their own, which follows from its name."""
    for name in names:
        (root / name).mkdir(parents=True)
        for index in range(2):
            pixels = (
                np.random.default_rng([index, *os.fsencode(name)]).integers(0, 40, (4, 4, 3))
                + sum(os.fsencode(name)) % 200
            )
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    root = tmp_path_factory.mktemp("pets")
    settings = "model.num_classes=1000", "model.time_scale=3", "flow.sigma_min=0.01", "train.steps=8"
    fmengine.fit(config(root / "run", class_folders(root / "photos", ["cat", "dog", "fox"]), *settings))
    return root / "run"


@pytest.fixture
def labels_seen(monkeypatch):
    seen, forward = set(), fmengine.store.TrainedField.forward
    monkeypatch.setattr(
        fmengine.store.TrainedField, "forward", lambda *given: seen.update(given[3].tolist()) or forward(*given)
    )
    return seen


def test_numbered_folders_keep_their_numbers(tmp_path):
    settled = settle(
        config(tmp_path / "run", class_folders(tmp_path / "in", map(str, range(12))), "model.num_classes=12")
    )
    assert settled.config.data.classes == {str(number): number for number in range(12)}
    assert [settled.dataset.name(place).split("/")[0] for place in range(24)] == [*map(str, settled.dataset.labels)]


@pytest.mark.parametrize(("count", "labels"), [(4, [1, 2, 3]), (3, [0, 1, 2])])
def test_only_trained_classes_are_drawn(tmp_path, count, labels):
    np.savez(tmp_path / "in.npz", images=RANDOM.integers(0, 256, (6, 4, 4, 3), np.uint8), labels=np.arange(6) % 3 + 1)
    fmengine.fit(config(tmp_path / "run", tmp_path / "in.npz", f"model.num_classes={count}"))
    assert fmengine.sample(tmp_path / "run", n=6, nfe=1).labels.tolist() == labels * 2
    assert fmengine.sample(tmp_path / "run", n=1, nfe=1, label="3").labels.tolist() == labels[-1:]
    with pytest.raises(FmengineError, match="no class '0'. It has '1', '2', '3'"):
        fmengine.sample(tmp_path / "run", label=0)


def test_names_travel_with_exports_and_samples(command, pets, tmp_path):
    command("export", pets, tmp_path / "export")
    assert fmengine.load(tmp_path / "export").class_names == ["cat", "dog", "fox"]
    assert '"fox": 2' in (tmp_path / "export" / "README.md").read_text()
    for out in ("folder", "x.npz"):
        command("sample", tmp_path / "export", "--n", 4, "--nfe", 1, "--out", tmp_path / out)
        written = fmengine.data.open_dataset(tmp_path / out)
        assert [written.class_names[label] for label in written.labels] == ["cat", "dog", "fox", "cat"]
    command("sample", pets, "--n", 2, "--nfe", 1, "--label", "dog", "--out", tmp_path / "dogs.npz")
    assert np.load(tmp_path / "dogs.npz")["arr_1"].tolist() == [1, 1]


def test_a_grid_has_a_headed_column_for_each_class(tmp_path):
    from fmengine.pictures import draw_grid

    shades = (torch.arange(64) % 3 * 100).to(torch.uint8).view(64, 1, 1, 1).expand(-1, 16, 16, 1)
    draw_grid(shades, tmp_path / "x.png", [["cat", "dog", "fox"][place % 3] for place in range(64)])
    sheet = np.asarray(Image.open(tmp_path / "x.png"))
    assert (sheet[42:340:50, 26::50] == [0, 100, 200] * 3).all()
    headers = sheet[:16, :450].reshape(16, 9, 50).transpose(1, 0, 2)
    assert np.array_equal(headers[:3], headers[3:6]) and not np.array_equal(headers[0], headers[1])


@pytest.mark.parametrize(
    ("folders", "inside", "labels"),
    [(["dog", "fox"], "", {1, 2}), (["fox"], "", {2}), (["fox"], "fox", {2}), (["unsorted"], "unsorted", {1000})],
)
def test_likelihood_matches_classes_by_name(pets, tmp_path, labels_seen, folders, inside, labels):
    result = fmengine.likelihood(pets, class_folders(tmp_path, folders) / inside, tol=0.1)
    assert labels_seen == labels and result.conditional == (labels != {1000})


def test_an_unknown_class_or_a_stray_image_is_named(pets, tmp_path):
    with pytest.raises(FmengineError, match="class 'owl'"):
        fmengine.likelihood(pets, class_folders(tmp_path, ["dog", "owl"]))
    shutil.copy(tmp_path / "dog" / "0.png", tmp_path / "stray.png")
    with pytest.raises(FmengineError, match="stray.png"):
        settle(config(tmp_path / "run", tmp_path, "model.num_classes=2"))


def test_a_fine_tune_inherits_its_network_flow_and_matching_classes(pets, tmp_path):
    photos, source = class_folders(tmp_path / "photos", ["ant", "fox"]), fmengine.load(pets, "cpu")
    settings = f"train.init_from={pets}", "train.learning_rate=1e-8"
    x, t = torch.randn(2, 3, 4, 4), torch.tensor([0.3, 0.8])
    for steps in (2, 3):  # and resumes
        fmengine.fit(config(tmp_path / "run", photos, *settings, f"train.steps={steps}", network=[]))
    tuned = fmengine.load(tmp_path / "run", "cpu")
    assert tuned.class_names == ["ant", "fox"] and tuned.config.flow.sigma_min == 0.01
    torch.testing.assert_close(tuned(x, t, torch.tensor([0, 1])), source(x, t, torch.tensor([1000, 2])))
    assert not torch.allclose(source(x, t), source(x, t, torch.tensor([2, 2])), atol=1e-4)

    fmengine.fit(config(tmp_path / "none", photos / "ant", *settings, network=[]))
    torch.testing.assert_close(fmengine.load(tmp_path / "none", "cpu")(x, t), source(x, t))
    again = f"train.init_from={tmp_path / 'none'}", "train.learning_rate=1e-8", "model.num_classes=2"
    fmengine.fit(config(tmp_path / "again", photos, *again, network=[]))
    torch.testing.assert_close(fmengine.load(tmp_path / "again", "cpu")(x, t, torch.tensor([0, 1])), source(x, t))


@pytest.mark.parametrize("contrary", ["model.time_scale=10", "model.groups=4", "flow.method=ddpm", "data.channels=1"])
def test_a_fine_tune_refuses_a_contrary_setting(pets, tmp_path, contrary):
    with pytest.raises(FmengineError, match=f"^{contrary.partition('=')[0]} is"):
        settle(config(tmp_path, pets.with_name("photos"), f"train.init_from={pets}", contrary))


def test_training_inside_the_photos_resumes_and_keeps_its_checkpoints(command, tmp_path, monkeypatch):
    monkeypatch.chdir(class_folders(Path(tmp_path, "caf\udce9"), ["a", "\udce9t\udce9"]))  # in Latin-1
    words = ["train", "--data", ".", *sets(*SMALL, "train.batch_size=2", "train.checkpoint_every=1", "eval.every=3")]
    first = command(*words, *sets("train.steps=5", "train.keep_checkpoints=100", "data.held_out_path=."))
    assert "Read 4 images of 4×4 px, 3 channels, uint8 from " in first and "in 2 classes" in first
    assert "held-out data is the training data" in first
    assert "Read 4 images" in command(*words, *sets("train.steps=7"))
    (run,) = Path("runs").iterdir()
    assert RunFolder(run).checkpoint_steps() == [7, 6, 5, 4, 3, 2, 1]


def test_a_setting_with_no_effect_is_named(tmp_path, images):
    settled = settle(config(tmp_path / "run", images, "flow.method=ddpm", "flow.sigma_min=0.1"))
    assert [line.split()[0] for line in settled.description.splitlines() if "no effect" in line] == ["flow.sigma_min"]


MEANS, SPREADS = np.array([5e-5, 0, 290, -3e3, 1e5]), np.array([1e-5, 1, 10, 500, 1e4])


def weather(count):
    waves = np.cumsum(RANDOM.normal(size=(count, 12, 20, 5)), axis=2)
    return waves / waves.std() * SPREADS + MEANS


@pytest.mark.parametrize(
    "values",
    [
        weather(4).astype(np.float32),
        weather(4).transpose(0, 3, 1, 2),
        RANDOM.integers(0, 4096, (4, 9, 14)).astype(np.uint16),
        RANDOM.normal(1e9, 1, (9, 3)),
        RANDOM.integers(-5, 5, (9, 2)),
    ],
    ids=["HWC", "CHW", "12-bit", "table", "counts"],
)
def test_data_comes_back_in_its_own_units_dtype_and_order(command, tmp_path, monkeypatch, values):
    """An untrained field is still, so its samples are the normal with the data's moments, and so is its density."""
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", values)
    settings = sets("train.steps=1", "train.batch_size=2", "train.learning_rate=1e-8", "eval.grid_images=2")
    command("train", "--data", "in.npy", *settings, *sets("model.channels=32", "model.blocks=1", "eval.sample_nfe=1"))
    (run,) = Path("runs").iterdir()
    still = fmengine.load(run)
    for weight in still.network.head.parameters():
        weight.zero_()
    monkeypatch.setattr("fmengine.evaluation.runtime.load", lambda *_, **__: still)
    command("sample", run, "--n", 2000 if values.ndim == 2 else 16, "--nfe", 1, "--out", "x.npz")
    drawn = np.load("x.npz")["arr_0"]
    assert (drawn.dtype, drawn.shape[1:]) == (values.dtype, values.shape[1:])
    others = {2: (0,), 3: (0, 1, 2)}.get(values.ndim) or ((0, 1, 2) if values.shape[3] == 5 else (0, 2, 3))
    mean, std = (moment(values.astype(float), others, keepdims=True) for moment in (np.mean, np.std))
    standard = (drawn - mean) / std
    assert np.abs(standard.mean(others)).max() < 0.1 and np.abs(standard.std(others) - 1).max() < 0.1
    scored = json.loads(command("likelihood", run, "--data", "in.npy", "--k", 4, "--json"))
    expected = stats.norm(mean, std).logpdf(values).sum() / len(values)
    assert scored["log_prob"] == pytest.approx(expected, abs=0.05 if values.dtype.kind != "f" else 0.02)
    if values.ndim > 2:
        command("sample", run, "--n", 1, "--nfe", 1, "--out", "folder")
        assert np.allclose(np.sort(tifffile.imread("folder/000000.tif"), None), np.sort(drawn[0], None), rtol=1e-5)


@pytest.mark.parametrize(("place", "message"), [(np.s_[..., 3], "Channel 3 .* constant"), (np.s_[2, 0, 0, 1], "NaN")])
def test_a_constant_channel_or_a_nan_is_named(tmp_path, place, message):
    values = weather(4)
    values[place] = np.nan if message == "NaN" else 7
    with pytest.raises(FmengineError, match=message):
        settle(fmengine.load_config("tiny"), dataset=values)


def test_a_table_learns_its_dependence_on_a_vector_and_can_be_guided(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = RANDOM.uniform(200, 300, (2000, 1))
    np.save("given.npy", given), np.save("rows.npy", RANDOM.normal(given / 10, 1)), np.save("one.npy", [[280.0]])
    settings = sets("data.condition_path=given.npy", "model.channels=32", "model.blocks=2", "train.learning_rate=0.02")
    command("train", "--data", "rows.npy", *settings, *sets("train.steps=300", "eval.grid_images=0"))
    plain, guided = (fmengine.sample("runs/rows", n=500, nfe=20, condition="one.npy", guidance=w).x for w in (1, 3))
    assert plain.mean() == pytest.approx(28, abs=0.25) and plain.std() == pytest.approx(1, abs=0.15)
    assert guided.mean() > plain.mean() + 0.3
    scored = fmengine.likelihood("runs/rows", "rows.npy", condition="given.npy", n=400, tol=1e-3)
    assert scored.log_prob == pytest.approx(-stats.norm.entropy(), abs=0.12) and scored.conditional
    assert "--condition" in command("likelihood", "runs/rows", "--data", "rows.npy", fails=True)


NETWORK = """
import torch
class Net(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 1)
    def forward(self, x, t):
        return super().forward(x) * t.view(-1, 1, 1, 1)
"""


def test_every_command_opens_an_own_network_and_its_card_runs(command, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "restored-afterwards")
    Path("my_own_net.py").write_text(NETWORK)
    own, settings = ["--network", "my_own_net:Net"], sets(f"data.path={images}", "output_dir=run", *SHORT)
    assert json.loads(command("plan", "--config", "tiny", *own, "--json"))["parameters"] == 12
    command("train", "--config", "tiny", *settings, *own)
    assert "--network" in command("sample", "run", "--out", "x.png", fails=True)
    command("sample", "run", "--n", 2, "--out", "x.png", "--network", "my_own_net.py:Net")
    command("likelihood", "run", "--data", images, "--tol", 0.1, *own)
    command("sweep", "run", "--out", "sweep", "--n", 1, "--solver", "euler", "--nfe", 2, "--reference-nfe", 4, *own)
    command("export", "run", "export", *own)
    code, names = Path("export/README.md").read_text().split("```python")[1].split("```")[0], {}
    exec(code.replace("path/to/this/folder", "export"), names)
    assert names["samples"].shape == (4, 16, 16, 3)
