"""The transformer through training and the commands."""

import json

import jobs
import numpy as np
import pytest
import torch
from jobs import small, stage

import fmengine
from fmengine import FmengineError
from fmengine.store import read_model
from fmengine.training import train
from fmengine.training.recipe import recipe_for

TRANSFORMER = [
    *("model.kind=transformer", "model.channels=16", "model.head_channels=8", "model.blocks=2", "model.patch_size=3"),
    *("model.class_tokens=2", "model.bottleneck=6", "model.num_classes=3", "data.image_size=4"),
    *("flow.prediction=data", "flow.time_distribution=logit-normal", "flow.logit_mean=-0.8", "flow.logit_std=0.8"),
    *("model.patch_gains=true", "train.optimizer=muon"),
]
SHARD_ALL = "deepspeed.zero_optimization.stage3_param_persistence_threshold=10"


def config(folder, *overrides):
    return small(folder, *overrides, network=TRANSFORMER)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformer") / "alone"
    jobs.run(1, jobs.train_each, config(folder))
    return folder


def test_it_resumes_on_two_ranks_through_every_stage(run):
    folder, recompute = run.with_name("moved"), "model.activation_checkpointing=true"
    jobs.run(2, jobs.train_until, config(folder, stage(1)), 2)
    jobs.run(2, jobs.train_until, config(folder, stage(3), SHARD_ALL, recompute), 4)
    jobs.run(2, jobs.train_each, config(folder, stage(2)))
    jobs.assert_close_run(folder, run)


@pytest.mark.slow
def test_compiled_blocks_train_as_eager_ones_under_stage_3(run):
    folder = run.with_name("compiled")
    jobs.run(2, jobs.train_each, config(folder, stage(3), SHARD_ALL, "compile=true"))
    jobs.assert_close_run(folder, run)


def fine_tune(settings):
    train(fmengine.load_config("tiny", [*jobs.SHORT, "train.steps=1", *settings]))  # the first step's rate is 1e-8


@pytest.mark.parametrize("labels", [np.arange(8) % 2 * 5 + 2, None], ids=["other classes", "none"])
def test_a_fine_tune_starts_as_its_source(run, tmp_path, labels):
    np.savez(
        tmp_path / "new", images=np.zeros((8, 4, 4, 3), np.uint8), **({} if labels is None else {"labels": labels})
    )
    jobs.run(1, fine_tune, [f"data.path={tmp_path}/new.npz", f"train.init_from={run}", f"output_dir={tmp_path}/run"])
    source, tuned, x, t = (
        fmengine.load(run, "cpu"),
        fmengine.load(tmp_path / "run", "cpu"),
        torch.randn(2, 3, 4, 4),
        torch.rand(2),
    )
    if labels is None:
        torch.testing.assert_close(tuned(x, t), source(x, t))
    else:
        ours = torch.tensor([tuned.condition.label(name) for name in (2, 7)])
        torch.testing.assert_close(tuned(x, t, ours), source(x, t, torch.tensor([2, 3])))


def test_the_likelihood_says_what_range_of_t_was_trained(run):
    result = fmengine.likelihood(run, run.with_name("images.npz"), n=2, tol=1e-2)
    assert result.trained_t == pytest.approx((0.022, 0.898), abs=1e-3) and "0.022 to 0.898" in str(result)
    assert np.isfinite(result.bpd)


def test_it_exports_and_sweeps_but_not_to_diffusers_or_in_fp8(run, tmp_path):
    fmengine.export(run, tmp_path / "export")
    torch.testing.assert_close(read_model(tmp_path / "export").weights, read_model(run).weights)
    fmengine.sweep([tmp_path / "export"], tmp_path / "sweep", n=2, nfe=[2], solver="euler", reference_nfe=4, tol=[0.1])
    assert (tmp_path / "sweep" / "sweep.json").is_file()
    with pytest.raises(FmengineError, match="kind transformer"):
        fmengine.export(run, tmp_path / "theirs", format="diffusers")
    with pytest.raises(FmengineError, match="this is a transformer"):
        fmengine.load(run, precision="fp8")


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """20,000 black images, which cost no disk."""
    path = tmp_path_factory.mktemp("many") / "many.npy"
    np.lib.format.open_memmap(path, "w+", np.uint8, (20_000, 32, 32, 3)).flush()
    return f"data.path={path}"


@pytest.mark.parametrize(
    ("on_gpu", "settings", "kind"),
    [
        (False, [], "transformer"),
        (False, ["model.multipliers=[1,2]"], "unet"),
        (False, ["data.image_size=16"], "unet"),
        (False, ["data.image_size=16", "model.kind=transformer"], "transformer"),
        (True, [], "unet"),
        (True, ["data.image_size=128x192"], "transformer"),
        (True, ["data.image_size=128", "precision=fp8"], "unet"),
    ],
)
def test_the_recipe_takes_it_where_it_is_known_to_win(many, monkeypatch, tmp_path, on_gpu, settings, kind):
    with monkeypatch.context() as patch:
        patch.setattr("torch.cuda.is_available", lambda: on_gpu)
        assert recipe_for([many, f"output_dir={tmp_path}", *settings]).model.kind == kind


def test_the_recipe_for_128_px_is_the_presets(many, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("torch.cuda.is_available", lambda: True)
        chosen = recipe_for([many, f"output_dir={tmp_path}", "data.image_size=128"])
    preset = fmengine.load_config("in128-transformer")
    assert chosen.flow == preset.flow and chosen.model.patch_size == preset.model.patch_size


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_begun_with_a_unet_keeps_its_recipe(many, tmp_path, version):
    command = [many, f"output_dir={tmp_path}"]
    begun = recipe_for([*command, "model.kind=unet"])
    stored = begun.model_dump(exclude={"begun_in_format"} if version == 1 else None)
    (tmp_path / "config.json").write_text(json.dumps(stored))
    (tmp_path / "run.json").write_text(json.dumps({"format_version": version}))
    assert recipe_for(command) == begun
