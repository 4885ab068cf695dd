"""Reading runs, checkpoints and exports: whole, damaged, foreign or from the future."""

import json
import os
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fmengine
from fmengine import FmengineError, load_config
from fmengine.models import build_network
from fmengine.store import ResumeState, RunFolder, read_model

PRIVATE = {"data.held_out_path": "/home/ada/val", "train.init_from": "/home/ada/old", "deepspeed.comet.api_key": "ada"}
X, T = torch.linspace(-1, 1, 6).view(3, 2), torch.tensor([0.1, 0.5, 0.9])


def network_of(config, seed):
    torch.manual_seed(seed)
    network = build_network(config)
    for parameter in network.parameters():
        parameter.detach().normal_(std=0.3)
    return network


@pytest.fixture
def run(tmp_path):
    """Checkpoints at steps 1 and 2, whose EMA is drawn from seed `step` and whose weights from `10 + step`."""
    private = [f"{key}={value}" for key, value in PRIVATE.items()]
    config = load_config("checkerboard", ["model.channels=8", "kernels=triton", "output_dir=/home/ada/run", *private])
    folder = RunFolder(tmp_path / "run")
    with folder.claimed():
        folder.begin(config, 0)
        for step in (1, 2):
            parts = {
                "ema": network_of(config, step).state_dict(),
                "weights": network_of(config, 10 + step).state_dict(),
            }
            folder.add_checkpoint(
                config, step, parts.items(), ResumeState(updates=step, data_fingerprint="", unlogged={})
            )
    return folder


def test_load_gives_the_frozen_ema_of_the_newest_or_the_named_checkpoint(run):
    for path, ema, step, seed in [(run.path, True, 2, 2), (run.path, False, 2, 12), (run.checkpoint(1), True, 1, 1)]:
        field = fmengine.load(path, device="cpu", ema=ema)
        assert torch.equal(field(X, T), network_of(field.config, seed)(X, T))
        assert (field.step, field.training, field(X, T).requires_grad) == (step, False, False)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_16_bit_field_takes_and_gives_float32(run, precision):
    found, expected = (fmengine.load(run.path, "cpu", name)(X, T) for name in (precision, "fp32"))
    assert found.dtype == torch.float32
    assert 0 < (found - expected).norm() / expected.norm() < 0.05


def flip_last_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("name", ["ema.safetensors", "manifest.json", "config.json"])
@pytest.mark.parametrize("damage", [flip_last_bit, os.remove, lambda file: os.truncate(file, 40)])
def test_damage_is_named_and_the_checkpoint_before_is_used_until_none_is_left(run, caplog, name, damage):
    damage(run.checkpoint(2) / name)
    assert read_model(run.path).step == 1
    assert str(run.checkpoint(2) / name) in caplog.text
    damage(run.checkpoint(1) / name)
    with pytest.raises(FmengineError, match="No earlier checkpoint is left"):
        read_model(run.path)


def edit_manifest(folder, **changes):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_later_format_asks_for_an_upgrade_instead_of_falling_back(run):
    edit_manifest(run.checkpoint(2), format_version=3)
    with pytest.raises(FmengineError, match="Upgrade fmengine"):
        read_model(run.path)


def test_a_manifest_cannot_name_a_file_outside_its_folder(run):
    edit_manifest(run.checkpoint(2), sha256={"../step-00000001/ema": ""})
    with pytest.raises(FmengineError, match="not an fmengine manifest"):
        read_model(run.checkpoint(2))


def test_an_export_is_the_same_field_and_holds_nothing_private(run, tmp_path):
    fmengine.export(run.path, out := tmp_path / "export")
    assert torch.equal(fmengine.load(out, "cpu")(X, T), fmengine.load(run.path, "cpu")(X, T))
    assert {file.name for file in out.iterdir()} == {"README.md", "config.json", "ema.safetensors", "manifest.json"}
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert "ada" not in (out / "config.json").read_text().replace("adam", "")
    with pytest.raises(FmengineError, match="has no `weights`"):
        read_model(out, ema=False)


def test_an_export_opens_after_an_editor_has_saved_its_json(run, tmp_path):
    fmengine.export(run.path, out := tmp_path / "export")
    for file in out.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_model(out).step == 2


def test_an_export_overwrites_nothing(run):
    for taken in (run.path, run.path / "config.json"):
        with pytest.raises(FmengineError, match="exists"):
            fmengine.export(run.path, taken)


def test_a_folder_without_a_model_says_what_it_lacks(run, tmp_path):
    with pytest.raises(FmengineError, match="is not a run folder"):
        read_model(tmp_path)
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(FmengineError, match="no checkpoint yet"):
        read_model(run.path)


def test_only_a_name_that_cannot_be_a_local_path_goes_to_the_hub(run, tmp_path, monkeypatch):
    fmengine.export(run.path, tmp_path / "export")
    download = mock.Mock(return_value=str(tmp_path / "export"))
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(snapshot_download=download))
    monkeypatch.chdir(tmp_path)
    for typo in ("run/typo", "runs/typo", "./ada/flow", "../flow", "a/b/c", "flow"):
        with pytest.raises(FmengineError, match="is not a run folder"):
            read_model(typo)
    download.assert_not_called()
    assert read_model("ada/flow").step == 2
    assert all(name.endswith((".json", ".safetensors")) for name in download.call_args.kwargs["allow_patterns"])
    download.side_effect = OSError
    with pytest.raises(FmengineError, match="nor a Hugging Face model"):
        read_model("ada/flow")


def test_loading_checks_the_kernels_that_will_run_unless_they_are_turned_off(run, monkeypatch):
    checked = []
    monkeypatch.setattr(
        "fmengine.models.network.check_kernels", lambda config, _, dtype: checked.append((config, dtype))
    )
    fmengine.load(run.path, "cpu", "fp16")
    fmengine.load(run.path, "cpu", kernels="reference")
    assert [(config.kernels, dtype) for config, dtype in checked] == [
        ("auto", torch.float16),
        ("reference", torch.float32),
    ]
