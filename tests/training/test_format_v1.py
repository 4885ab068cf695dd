"""Files written by the first release. They are never regenerated: every later release must open them as they are."""

import shutil

import jobs
import pytest
import torch
from safetensors.torch import load_file

import fmengine

FIXTURES = jobs.ROOT / "tests" / "fixtures" / "v1"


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
