"""What the README tells a new user to do, cut short."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fmengine
from fmengine.data import open_dataset, read_batches
from fmengine.training.recipe import recipe_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_network.py"


def test_the_demo_trains_samples_scores_and_sweeps(command, tmp_path):
    small = ["train.steps=4", "data.image_size=4", "model.multipliers=[1]", "model.groups=8"]
    printed = command("demo", "--out", tmp_path, *(word for setting in small for word in ("--set", setting)))
    assert 0 < float(re.search(r"([\d.]+) ± [\d.]+ bits/dim", printed)[1]) < 12
    for picture in ("samples.png", "loss.png", "sweep/sweep.png", "one-step.png"):
        assert np.asarray(Image.open(tmp_path / picture)).std() > 0


@pytest.mark.slow
def test_a_demo_that_trains_on_teaches_another_student_and_keeps_the_first(command, tmp_path):
    for steps in (2, 3, 3):
        small = [f"train.steps={steps}", "data.image_size=4", "model.multipliers=[1]", "model.groups=8"]
        command("demo", "--out", tmp_path, *(word for setting in small for word in ("--set", setting)))
    first, second = (fmengine.load(run).config.distill.teacher_checksum for run in sorted(tmp_path.glob("student*")))
    assert first != second == fmengine.load(tmp_path).checksum


@pytest.mark.slow
def test_the_demos_model_draws_the_digit_asked_for(command, tmp_path):
    from sklearn.svm import SVC

    command("demo", "--out", tmp_path)
    digits = open_dataset(fmengine.load(tmp_path).config.data.path, 16)
    (real,) = read_batches(digits, range(len(digits)), len(digits))
    classifier = SVC().fit(real.x.flatten(1).numpy(), real.labels.numpy())
    for guidance in (1, 2):
        file = tmp_path / f"{guidance}.npz"
        command("sample", tmp_path, "--n", 500, "--nfe", 20, "--guidance", guidance, "--out", file)
        assert classifier.score(np.load(file)["arr_0"].reshape(500, -1), np.load(file)["arr_1"]) >= 0.9
    one_step = fmengine.sample(tmp_path / "student", n=500, nfe=1)
    assert classifier.score(one_step.x.reshape(500, -1), one_step.labels) >= 0.9


@pytest.mark.slow
def test_the_own_network_example_learns_the_board(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(EXAMPLE))
    assert names["Checkerboard"].log_density(names["samples"]).isfinite().float().mean() > 0.7
    assert -3 < names["log_prob"].mean() < -2
    assert len(EXAMPLE.read_text().splitlines()) < 40


def test_own_images_train_in_one_line_with_scores_on_the_way(command, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = ["train.steps=2", "train.batch_size=4", "eval.nfe_images=1", "eval.score_images=2"]
    settings += ["eval.grid_images=2", "eval.score_features=dinov2-small"]
    printed = command("train", "--data", images, "--size", 8, *(word for one in settings for word in ("--set", one)))
    run = tmp_path / "runs" / "images-8"
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert printed.startswith("Read 6 images of 8×8 px") and "H100" not in printed
    assert last["adaptive_nfe"] >= 7 and last["frechet_distance"] > 0
    assert fmengine.load(run).config.train.optimizer == "muon"
    assert (run / "samples" / "step-00000002.png").is_file()


def test_super_resolution_trains(command, images, tmp_path):
    settings = [f"data.path={images}", f"output_dir={tmp_path / 'run'}", "train.steps=2", "train.batch_size=2"]
    settings += ["model.low_resolution_size=4", "model.multipliers=[1]", "eval.sample_nfe=2"]
    command("train", "--config", "tiny", *(word for one in settings for word in ("--set", one)))
    assert "SSIM" in command("sample", tmp_path / "run", "--originals", images, "--nfe", 2, "--out", tmp_path / "x.png")


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("size", [7, 28, 48, 64, 100, 127, 256])
def test_the_recipe_fits_any_sensible_size(images, monkeypatch, size, on_gpu):
    with monkeypatch.context() as patch:
        patch.setattr("torch.cuda.is_available", lambda: on_gpu)
        config = recipe_for([f"data.path={images}", f"data.image_size={size}"])
    assert config.sample_shape == (3, size, size)
    assert size >> (len(config.model.multipliers) - 1) <= 32


def run_example(name, tmp_path, monkeypatch, *arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments), "eval.grid_images=0"])
    return runpy.run_path(str(EXAMPLE.with_name(name)))


NARROW = "model.channels=16", "model.multipliers=[1]", "model.groups=4", "model.head_channels=16", "train.batch_size=4"


def test_the_float_field_example_keeps_its_units(tmp_path, monkeypatch):
    names = run_example("float_field.py", tmp_path, monkeypatch, *NARROW, "train.steps=2", "eval.held_out_images=0")
    samples, maps = (names[name].astype(float) for name in ("samples", "maps"))
    assert np.abs((samples.mean((0, 2, 3)) - maps.mean((0, 2, 3))) / maps.std((0, 2, 3))).max() < 0.2


def test_the_colouring_example_colours_each_unseen_image(images, tmp_path, monkeypatch):
    names = run_example("colouring.py", tmp_path, monkeypatch, images, *NARROW, "train.steps=2")
    assert names["coloured"].shape == (1, 16, 16, 3)


@pytest.mark.slow
def test_the_colouring_example_keeps_brightness(shared_data, tmp_path, monkeypatch):
    assert run_example("colouring.py", tmp_path, monkeypatch, shared_data / "cifar16_train.npz")["error"] < 6


def test_the_own_loss_example_learns_the_board(tmp_path, monkeypatch):
    names = run_example("own_loss.py", tmp_path, monkeypatch)
    assert names["on_board"] > 0.65 and names["rows"][-1]["step"] == 1000


def test_the_own_network_example_tells_times_apart_in_bf16():
    exec(EXAMPLE.read_text().partition("# For images")[0], names := {})
    network, seen = names["Network"](), []
    network.layers.register_forward_pre_hook(lambda _, given: seen.append(given[0].bfloat16()))
    network(torch.zeros(500, 2), torch.linspace(0.5, 1, 500))
    assert len(seen[0].unique(dim=0)) == 500
