import numpy as np
import pytest
import torch

import fmengine
from fmengine.cli import main
from fmengine.models import build_network
from fmengine.store import StoredModel, TrainedField
from fmengine.store.bundle import write_bundle

SMALL = ["data.image_size=8", "model.multipliers=[1]", "model.groups=8", "model.time_scale=2"]


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """An export of a small network with random weights, none of them zero."""

    def make(*settings, preset="tiny", seed=0):
        config = fmengine.load_config(preset, [*(SMALL if preset == "tiny" else ["model.channels=16"]), *settings])
        generator = torch.Generator().manual_seed(seed)
        shapes = {name: weight.shape for name, weight in build_network(config).named_parameters()}
        weights = {name: 0.03 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        weights |= {name: weight + 1 for name, weight in weights.items() if "norm" in name and "weight" in name}
        folder = tmp_path_factory.mktemp("models") / "model"
        write_bundle(folder, config, 1, [("ema", weights)])
        return folder

    return make


@pytest.fixture(scope="session")
def model(make_model):
    return make_model()


@pytest.fixture
def as_trained(tmp_path):
    """A closed-form network, dressed as a trained model."""

    class ClosedForm(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function, self.anchor = function, torch.nn.Parameter(torch.zeros(1))

        def forward(self, *inputs):
            return self.function(*inputs)

    def dress(function, *settings, preset="tiny"):
        return TrainedField(ClosedForm(function), StoredModel(fmengine.load_config(preset, settings), {}, 1, tmp_path))

    return dress


@pytest.fixture
def images(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", images=pixels, labels=np.arange(6) % 3)
    return tmp_path / "images.npz"


@pytest.fixture
def command(capsys):
    """Run a command in this process. Gives what it printed, or its message when it is meant to fail."""

    def run(*words, fails=False):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        printed = capsys.readouterr()
        assert bool(stop.value.code) == fails, printed.err
        return printed.err if fails else printed.out

    return run
