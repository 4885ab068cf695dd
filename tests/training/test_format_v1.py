"""Files written by the first release. They are never regenerated: every later release must open them as they are."""

import json
import shutil

import jobs
import pytest
import torch
from safetensors.torch import load_file

import fmengine

FIXTURES = jobs.ROOT / "tests" / "fixtures" / "v1"
CLASSES = FIXTURES.with_name("v1-classes")  # one photo of each class has a colour profile, which version 1 ignored
EXPECTED = json.loads((CLASSES / "expected.json").read_text())


def assert_gives(model, velocity):
    expected = load_file(FIXTURES / "expected.safetensors")
    found = fmengine.load(model, device="cpu")(expected["x"], expected["t"], expected["labels"])
    torch.testing.assert_close(found, expected[velocity], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["run", "export"])
def test_it_gives_the_velocity_that_it_gave_then(name):
    assert_gives(FIXTURES / name, "velocity")


def test_the_run_resumes_on_the_prepared_set_as_it_would_have_then(tmp_path):
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    overrides = f"output_dir={run}", f"data.path={FIXTURES / 'prepared'}", "train.steps=23"
    jobs.run(1, jobs.train_each, fmengine.load_config(run / "config.json", overrides))
    assert [row["step"] for row in jobs.rows(run)] == [5, 10, 15, 20, 23]
    assert_gives(run, "velocity_at_step_23")


def train_classes(run, steps):
    """The command that began the run, but for time_scale, which was a preset's to give."""
    settings = [f"output_dir={run}", f"data.path={CLASSES / 'photos'}", f"train.steps={steps}", "data.image_size=4"]
    settings += ["model.channels=8", "model.multipliers=[1]", "model.head_channels=8", "model.groups=2"]
    settings += ["model.num_classes=3", "train.batch_size=8", "train.log_every=1", "eval.held_out_images=0"]
    jobs.run(1, jobs.train_each, fmengine.load_config("tiny-fast", settings))


def test_a_run_on_folders_2_10_and_33_resumes_with_its_own_numbers_pixels_and_times(tmp_path):
    run = shutil.copytree(CLASSES / "run", tmp_path / "run")
    train_classes(run, 13)
    train_classes(run, 16)  # now from a checkpoint of today's format
    assert [row["loss"] for row in jobs.rows(run)] == pytest.approx(EXPECTED["losses"], rel=1e-5)
    field = fmengine.load(run, "cpu")
    assert field.class_names == ["10", "2", "33"] and field.condition.label(2) == 2


def test_it_samples_with_its_fitted_solver_and_scores_as_it_did():
    drawn = fmengine.sample(CLASSES / "run", n=3, label=2, nfe=4, precision="fp32")
    assert drawn.solver == "fitted"
    assert abs(drawn.x.ravel().astype(int) - EXPECTED["label_2_at_4_nfe"]).max() <= 1
    scored = fmengine.likelihood(CLASSES / "run", CLASSES / "photos", tol=1e-3, precision="fp32")
    assert scored.bpd == pytest.approx(EXPECTED["bpd"], abs=1e-4)


def test_without_names_it_refuses_some_of_its_class_folders(tmp_path):
    run = shutil.copytree(CLASSES / "run", tmp_path / "run")
    for file in run.rglob("config.json"):
        values = json.loads(file.read_text())
        file.write_text(json.dumps(values | {"data": values["data"] | {"path": str(tmp_path / "gone")}}))
    shutil.copytree(CLASSES / "photos", tmp_path / "some", ignore=shutil.ignore_patterns("10"))
    with pytest.raises(fmengine.FmengineError, match="no names"):
        fmengine.likelihood(run, tmp_path / "some")
