"""The export, run by stock diffusers through the very lines of its model card."""

import pytest
import torch

import fmengine
from fmengine.config import load_config
from fmengine.errors import FmengineError
from fmengine.models import build_network
from fmengine.store import StoredModel, build_field
from fmengine.store.diffusers_export import DIFFUSERS_USAGE, convert_weights, unet_settings, write_diffusers

diffusers = pytest.importorskip("diffusers")
SMALL = ["data.image_size=8", "model.multipliers=[1,2]", "model.groups=8"]


def stored(folder, *overrides):
    config = load_config("tiny", [*SMALL, *overrides])
    torch.manual_seed(0)
    weights = {
        name: value + 0.05 * torch.randn_like(value) for name, value in build_network(config).state_dict().items()
    }
    return StoredModel(config, weights, 0, folder)


@pytest.mark.parametrize(
    ("overrides", "condition"),
    [
        (["model.attention_sizes=[8]", "model.blocks=2", "model.time_scale=1000"], {}),
        (["model.time_scale=1"], {}),
        (["model.time_scale=2.5"], {}),
        (["model.num_classes=3", "model.multipliers=[2,1]", "model.time_scale=200"], {"labels": torch.tensor([1, 3])}),
        (
            ["model.low_resolution_size=4", "data.channels=1"],
            {"low_resolution": torch.linspace(-1, 1, 32).view(2, 1, 4, 4)},
        ),
    ],
    ids=["attention", "torchcfm-time", "odd-time", "labels", "super-resolution"],
)
def test_diffusers_gives_our_euler_samples(tmp_path, overrides, condition):
    model = stored(tmp_path, *overrides)
    write_diffusers(model, tmp_path)
    card = {}
    exec(DIFFUSERS_USAGE.replace("path/to/this/folder", str(tmp_path)), card)
    torch.manual_seed(1)
    theirs = card["sample"](2, steps=6, **condition)

    torch.manual_seed(1)
    noise, field = torch.randn(theirs.shape), build_field(model, torch.device("cpu"))
    ours = fmengine.solve(field, noise, solver="euler", nfe=6, cond=next(iter(condition.values()), None)).x
    assert (ours - noise).abs().mean() > 0.1
    torch.testing.assert_close(theirs, ours, atol=1e-3, rtol=0)


@pytest.mark.parametrize("preset", ["cifar10", "in32", "in64", "in128", "sr64_256"])
def test_the_papers_presets_fit(preset):
    config = load_config(preset)
    with torch.device("meta"):
        converted = convert_weights(config, build_network(config).state_dict())
        expected = diffusers.UNet2DModel.from_config(unet_settings(config)).state_dict()
    assert {name: value.shape for name, value in converted.items()} == {
        name: value.shape for name, value in expected.items()
    }


@pytest.mark.parametrize(
    ("preset", "override", "reason"),
    [
        ("checkerboard", "seed=0", "mlp"),
        ("tiny", "flow.method=ddpm", "ddpm"),
        ("tiny", "model.time_scale=700.5", "time_scale"),
    ],
)
def test_refuses_what_diffusers_cannot_express(tmp_path, preset, override, reason):
    config = load_config(preset, [override])
    with pytest.raises(FmengineError, match=reason):
        write_diffusers(StoredModel(config, build_network(config).state_dict(), 0, tmp_path), tmp_path)
    assert not list(tmp_path.iterdir())
