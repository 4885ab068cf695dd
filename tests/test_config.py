"""Configs as users write them, and the messages for those that cannot be run."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from fmengine import FmengineError
from fmengine.config import Config, load_config, parse_config, presets
from fmengine.config.reading import KEYS
from fmengine.models import build_network
from fmengine.training.resume import FREE_KEYS


@pytest.mark.parametrize("name", presets())
def test_a_preset_loads_and_survives_being_stored(name):
    config = load_config(name)
    assert config.output_dir == f"runs/{name}"
    assert parse_config(json.loads(config.model_dump_json())) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_an_editor_saved_it(tmp_path, encoding, newline):
    (file := tmp_path / "run.json").write_text('{\n"output_dir": "été"\n}\n', encoding=encoding, newline=newline)
    assert load_config(file) == Config(output_dir="été")


def test_overrides_are_json_except_where_a_key_takes_text():
    source = {"train": {"steps": 5}}
    overrides = "output_dir=2024", "train.milestones=[1,2]", "train.steps=7", "deepspeed.zero_optimization.stage=3"
    config = load_config(source, overrides)
    assert (config.output_dir, config.train.milestones, config.train.steps) == ("2024", (1, 2), 7)
    assert config.deepspeed == {"zero_optimization": {"stage": 3}}
    assert source == {"train": {"steps": 5}}


@pytest.mark.parametrize(
    ("source", "size", "attention"),
    [("cifar10", 64, (16,)), ("cifar10", 48, (24,)), ("cifar10", 8, (4,)), ("in128", 32, (32, 16, 8)), ({}, 24, (12,))],
)
def test_at_another_image_size_attention_keeps_its_sizes_or_else_its_levels(source, size, attention):
    assert load_config(source, [f"data.image_size={size}"]).model.attention_sizes == attention


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", r"unknown key train.stpes \(did you mean train.steps\?\)"),
        ("steps=5", r"did you mean train.steps\?"),
        ("train.steps=0", "train.steps=0"),
        ("train.steps=true", "train.steps=True"),
        ("train.steps", "KEY=VALUE"),
        ("seed.x=1", "seed"),
        ("train.learning_rate=NaN", "train.learning_rate"),
        ("precision=fp16", "precision='fp16'"),
        ("data.image_size=3", "data.image_size is too small"),
        ("model.attention_sizes=[5]", "model.attention_sizes has 5"),
        ("model.channels=40", "model.groups"),
        ("model.low_resolution_size=16", "model.low_resolution_size"),
        ("flow.mu=t", "fm-custom"),
        ("deepspeed.train_batch_size=8", "use train.batch_size"),
        ("deepspeed.zero_optimisation.stage=3", "did you mean deepspeed.zero_optimization"),
        ("deepspeed.zero_optimization.stage=0", "must be 1, 2 or 3"),
        ("deepspeed.zero_optimization.compute_grad_norm=false", "finds a NaN"),
    ],
)
def test_a_bad_setting_is_refused_by_name(override, message):
    with pytest.raises(FmengineError, match=message):
        load_config("tiny", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"seed": 1,}', "line 1"), ('{"seed": 1, "seed": 2}', "seed is given twice"), ("[]", "one JSON object")],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (file := tmp_path / "run.json").write_text(text)
    with pytest.raises(FmengineError, match=message):
        load_config(file)


def test_the_manual_has_every_key_and_marks_those_that_a_resume_may_change():
    page = (Path(__file__).parents[1] / "docs" / "config.md").read_text("utf-8").partition("## Keys")[2]
    documented = {key: bool(mark) for key, mark in re.findall(r"^\| `([\w.]+)`( †)? \|", page, re.MULTILINE)}
    leaves = [key for key in KEYS if not any(other.startswith(f"{key}.") for other in KEYS)]
    assert documented == {key: key in FREE_KEYS or key.split(".")[0] in FREE_KEYS for key in leaves}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr=0.1", r"did you mean train.learning_rate\?"),
        ("lr=0.1", r"did you mean train.learning_rate\?"),
        ("data.size=8", r"did you mean data.image_size\?"),
        ("model.num_classes=1000000000", "model.num_classes.*1000000$"),
        ("data.image_size=100000", "data.image_size.*16384$"),
        ("eval.sample_nfe=1000000000", "eval.sample_nfe.*100000$"),
        ("flow.mu=" + "-" * 100_000 + "t", "flow.mu.*1000 characters"),
        ("deepspeed.x=" + "[" * 600 + "]" * 600, "nested more than"),
        ("deepspeed.x=" + "[" * 100_000, "nested more than"),
        ("deepspeed" + ".x" * 600 + "=1", "nested more than"),
        ("deepspeed.amp.enabled=true", "use precision"),
    ],
    ids=lambda value: value[:30],
)
def test_a_slip_gets_a_short_message_that_leads_somewhere(override, message):
    with pytest.raises(FmengineError, match=message) as refusal:
        load_config("tiny", [override])
    assert len(str(refusal.value)) < 200


def test_files_with_dotted_keys_deep_nesting_or_yaml(tmp_path):
    (file := tmp_path / "run.json").write_text('{"train.steps": 10, "train": {"batch_size": 4}}')
    assert (load_config(file).train.steps, load_config(file).train.batch_size) == (10, 4)
    for name, text, message in [
        ("a.json", '{"train.steps": 10, "train": {"steps": 4}}', "train.steps is given twice"),
        ("b.json", '{"deepspeed": ' + '{"a": ' * 600 + "1" + "}" * 601, "nested more than"),
        ("c.yaml", "train:\n  steps: 10\n", "looks like YAML"),
    ]:
        (tmp_path / name).write_text(text)
        with pytest.raises(FmengineError, match=message):
            load_config(tmp_path / name)


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_smooth_in_time_and_only_the_papers_ignore_profiles(name):
    config = load_config(name)
    assert config.model.time_scale <= 10
    assert (config.data.colour_profiles == "ignore") == bool(re.match(r"(cifar10|in\d+|sr64_256)(-\w+)?$", name))


def test_a_presets_warm_up_shrinks_with_a_run_that_would_end_inside_it():
    def warm_up(source, *overrides):
        return load_config(source, overrides).train.warmup_steps

    assert warm_up("cifar10", "train.steps=30") == warm_up(presets()["cifar10"], "train.steps=30") == 3
    assert warm_up("cifar10", "train.steps=100000") == 45_000
    assert warm_up("cifar10", "train.steps=30", "train.warmup_steps=100") == 100


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = load_config({"output_dir": "~/run", "train": {"init_from": "~/other"}}, ["data.path=~/photos"])
    assert [config.output_dir, config.train.init_from, config.data.path] == [
        str(tmp_path / name) for name in ("run", "other", "photos")
    ]


def test_a_copied_runs_config_means_the_copy(tmp_path):
    copy = shutil.copytree(Path(__file__).parent / "fixtures" / "v1" / "run", tmp_path / "copy")
    for file in copy.rglob("config.json"):
        assert load_config(file).output_dir == str(copy)
    assert load_config(copy / "config.json", ["output_dir=elsewhere"]).output_dir == "elsewhere"


def test_the_mlp_follows_time_scale():
    def velocity(scale, t):
        torch.manual_seed(0)
        network = build_network(load_config("checkerboard", [f"model.time_scale={scale}"]))
        return network(torch.ones(1, 2), torch.tensor([t]))

    assert torch.equal(velocity(8, 0.5), velocity(16, 0.25)) and not torch.equal(velocity(8, 0.5), velocity(16, 0.5))
