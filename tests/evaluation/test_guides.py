"""Guidance without labels."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import fmengine
from fmengine import FmengineError
from fmengine.data import Checkerboard
from fmengine.evaluation.features import Features
from fmengine.store import RunFolder

QUIET = ["eval.grid_images=0", "eval.held_out_images=0", "train.keep_checkpoints=2"]


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    run = tmp_path_factory.mktemp("board") / "run"
    small = ["model.channels=64", "model.blocks=3", "train.steps=400", "train.checkpoint_every=100"]
    rate = ["train.learning_rate=0.02", "train.warmup_steps=10"]
    fmengine.fit(fmengine.load_config("checkerboard-fast", [f"output_dir={run}", *small, *rate, *QUIET]))
    return run


def test_the_early_checkpoint_outlives_pruning_and_is_what_the_runs_folder_means(board, tmp_path):
    run = RunFolder(board)
    assert run.checkpoint_steps() == [400, 300, 25]
    options = {"n": 8, "nfe": 4, "guidance": 2}
    expected = fmengine.sample(board, guide=run.checkpoint(25), **options).x
    for model in (board, run.checkpoint(400), fmengine.export(board, tmp_path / "export")):
        assert np.array_equal(fmengine.sample(model, guide=board, **options).x, expected)
    with pytest.raises(FmengineError, match="no checkpoint from before step 13"):
        fmengine.sample(run.checkpoint(25), guide=board, **options)


def test_the_early_checkpoint_puts_more_samples_on_the_board(board):
    drawn = (fmengine.sample(board, nfe=40, **options).x for options in ({}, {"guide": board, "guidance": 1.5}))
    plain, guided = (Checkerboard.log_density(torch.from_numpy(x)).isfinite().float().mean() for x in drawn)
    assert guided > plain + 0.02


def test_the_guided_field_is_karras_et_als_and_both_models_are_counted(make_model):
    better, worse = make_model(preset="checkerboard"), make_model("model.blocks=1", preset="checkerboard", seed=1)
    one = {"n": 5, "solver": "euler"}
    by_better, by_worse = (fmengine.sample(model, nfe=1, **one).x for model in (better, worse))
    guided = fmengine.sample(better, guide=worse, guidance=3, nfe=2, **one)
    assert guided.nfe == 2
    assert np.allclose(guided.x, by_worse + 3 * (by_better - by_worse), atol=1e-5)
    outside = fmengine.sample(better, guide=worse, guidance=3, guidance_interval=(0.5, 1), nfe=2, **one)
    assert np.allclose(outside.x, by_better, atol=1e-6)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("data.image_size=4", "shape"),
        ("data.kind=fields", "space"),
        ("model.num_classes=3", "condition"),
        ("flow.method=fm-diffusion", "path"),
        ("flow.sigma_min=0.01", "path"),
        ("flow.coupling=ot", "coupling"),
    ],
)
def test_a_guide_to_something_else_is_refused(model, make_model, setting, named):
    with pytest.raises(FmengineError, match=f"differ in their .*{named}"):
        fmengine.sample(model, guide=make_model(setting, seed=1), guidance=2, nfe=2)


def test_a_guide_trained_on_other_images_is_refused(tmp_path):
    small = ["model.channels=8", "model.multipliers=[1]", "model.head_channels=8", "model.groups=2", "train.steps=1"]
    for seed in (0, 1):
        settings = [f"output_dir={tmp_path / str(seed)}", "data.image_size=4", "train.batch_size=2", *small, *QUIET]
        pixels = np.random.default_rng(seed).integers(0, 256, (2, 4, 4, 3), dtype=np.uint8)
        fmengine.fit(fmengine.load_config("tiny", [*settings, f"seed={seed}"]), dataset=pixels)
    with pytest.raises(FmengineError, match="differ in their training data"):
        fmengine.sample(tmp_path / "0", guide=tmp_path / "1", guidance=2, nfe=2)


def test_guidance_that_would_do_nothing_is_refused(model, make_model):
    with pytest.raises(FmengineError, match="own weights"):
        fmengine.sample(model, guide=model, guidance=2)
    with pytest.raises(FmengineError, match="--guidance 2"):
        fmengine.sample(model, guide=make_model(seed=1))


def test_fitted_solvers_and_references_belong_to_their_guide(make_model):
    model, first, second = (make_model(preset="checkerboard", seed=seed) for seed in range(3))
    options = {"n": 4, "solver": "midpoint", "nfe": 8, "reference_nfe": 4, "guidance": 2}
    for guide, fit in ((first, True), (second, False)):
        (result,) = fmengine.sweep(model, guide=guide, fit=fit, fit_n=8, **options)["runs"].values()
        assert result["points"][0]["mse"] < 1e-12  # the reference takes the same two steps
        assert [point["solver"] for point in result["points"]] == ["midpoint", "fitted"][: 1 + fit]
        assert fmengine.sample(model, guide=guide, guidance=2, nfe=8, n=1).solver == ("fitted" if fit else "multistep")


def test_a_sweep_scores_each_weight(command, model, make_model, monkeypatch, tmp_path):
    means = Features("mean", "mean", lambda x: (x.float().mean((2, 3)), None), torch.device("cpu"))
    monkeypatch.setattr("fmengine.evaluation.scores.load_features", lambda *_: means)
    guide, target = make_model(seed=1), tmp_path / "target.npz"
    fmengine.sample(model, target, guide=guide, guidance=3, nfe=4, n=6)
    words = ["sweep", model, "--guide", guide, "--guidance", 5, "--guidance", 1, "--guidance", 3, "--nfe", 4]
    assert "--score-against" in command(*words, "--out", tmp_path / "out", fails=True)
    assert "Best: --guidance 3," in command(
        *words, "--score-against", target, "--score-n", 6, "--out", tmp_path / "out"
    )
    (result,) = json.loads((tmp_path / "out" / "sweep.json").read_text())["runs"].values()
    assert [point["frechet_distance"] < 1e-6 for point in result["scan"]] == [False, True, False]
    assert np.asarray(Image.open(tmp_path / "out" / "sweep.png")).std() > 0
