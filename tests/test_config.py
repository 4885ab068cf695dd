"""Configs as users write them, and the messages for those that cannot be run."""

import json
import re
from pathlib import Path

import pytest

from fmengine import FmengineError
from fmengine.config import Config, load_config, parse_config, presets
from fmengine.config.reading import KEYS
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
