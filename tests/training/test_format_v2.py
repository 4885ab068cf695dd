"""Files of format 2, a float field given a vector. They are never regenerated: every later release must open them."""

import json
import shutil

import jobs
import numpy as np
import pytest

import fmengine

FIXTURES = jobs.ROOT / "tests" / "fixtures" / "v2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("name", ["run", "export"])
def test_it_draws_what_it_drew_then(name):
    drawn = fmengine.sample(FIXTURES / name, condition=FIXTURES / "given.npy", n=2, nfe=4, guidance=2, precision="fp32")
    expected = np.array(EXPECTED["samples"])
    assert drawn.x.dtype == np.float32
    assert (np.abs(drawn.x - expected) / expected.std((0, 2, 3), keepdims=True)).max() < 1e-3


def test_the_run_resumes_to_the_losses_that_it_gave_then(tmp_path):
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    overrides = f"data.path={FIXTURES / 'prepared'}", f"data.condition_path={FIXTURES / 'given.npy'}", "train.steps=9"
    jobs.run(1, jobs.train_each, fmengine.load_config(run / "config.json", overrides))
    assert [row["loss"] for row in jobs.rows(run)] == pytest.approx(EXPECTED["losses"], rel=1e-4)
