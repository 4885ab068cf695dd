import json
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torch_fidelity
from PIL import Image
from torch_fidelity import feature_extractor_inceptionv3 as inception

import fmengine
from fmengine import FmengineError
from fmengine.data import open_dataset
from fmengine.evaluation.features import Features, load_features
from fmengine.evaluation.scores import describe, stored_statistics

CPU = torch.device("cpu")


@pytest.fixture
def stand_in_weights(monkeypatch):
    """Inception with seeded random weights in place of the download."""

    def randomise(network, _):
        generator = torch.Generator().manual_seed(0)
        for weight in network.parameters():
            if weight.ndim > 1:
                torch.nn.init.kaiming_normal_(weight, generator=generator)

    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: None)
    monkeypatch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", randomise)


def test_fid_is_torch_fidelitys(command, stand_in_weights, tmp_path):
    random = np.random.default_rng(0)
    sets = [random.integers(0, top, (3, 8, 8, 3), dtype=np.uint8) for top in (256, 128)]
    for name, pixels in zip("ab", sets, strict=True):
        np.savez(tmp_path / f"{name}.npz", pixels)
    ours = json.loads(command("score", tmp_path / "a.npz", tmp_path / "b.npz", "--json"))
    first, second = (
        torch.utils.data.Subset(torch.from_numpy(x).permute(0, 3, 1, 2).contiguous(), range(3)) for x in sets
    )
    theirs = torch_fidelity.calculate_metrics(
        input1=first, input2=second, fid=True, cuda=False, verbose=False, cache=False, save_cpu_ram=True
    )
    assert ours["fid"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-3)


def test_stored_statistics_are_found_under_the_home_folder(monkeypatch, tmp_path):
    """Or ADM's file would be taken for the few images that it also holds."""
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez(tmp_path / "adm.npz", np.zeros((4, 8, 8, 3), np.uint8), mu=np.ones(2048), sigma=np.eye(2048, dtype="f4"))
    assert stored_statistics("~/adm.npz").mean.sum() == 2048


def test_missing_inception_weights_say_where_to_put_them(monkeypatch):
    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr(inception, "load_state_dict_from_url", offline)
    with pytest.raises(FmengineError, match="no route.*checkpoints"):
        load_features("inception", CPU)


def test_dinov2_features_are_the_models_own_and_not_called_fid(command, images):
    from transformers import AutoImageProcessor, AutoModel

    features, pixels = load_features("facebook/dinov2-small", CPU), np.load(images)["images"][:2] // 2 + 64
    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    large = [Image.fromarray(image).resize((224, 224), Image.Resampling.BICUBIC) for image in pixels]
    with torch.no_grad():
        inputs = processor(large, do_resize=False, do_center_crop=False, return_tensors="pt")
        expected = AutoModel.from_pretrained("facebook/dinov2-small")(**inputs).pooler_output
    assert (features(torch.from_numpy(pixels))[0] - expected).norm() < 0.01 * expected.norm()

    np.savez(images, pixels)
    scores = json.loads(command("score", images, images, "--features", "dinov2-small", "--json"))
    assert scores["frechet_distance"] == pytest.approx(0, abs=1e-3)
    assert "fid" not in scores


def test_reference_statistics_are_cached_until_a_file_changes(tmp_path):
    seen = []
    features = Features("mean", "mean", lambda x: (seen.append(len(x)) or x.float().mean((2, 3)), None), CPU)
    for shade in (10, 20, 30):
        Image.new("RGB", (4, 4), (shade, 0, 0)).save(tmp_path / f"{shade}.png")
    assert [describe(open_dataset(tmp_path), features).mean[0].item() for _ in range(2)] == [20, 20]
    assert seen == [3]
    Image.new("RGB", (4, 4), (60, 0, 0)).save(tmp_path / "30.png")
    assert describe(open_dataset(tmp_path), features).mean[0].item() == 30


def test_grey_samples_are_compared_with_a_grey_reference(monkeypatch):
    means = Features("mean", "mean", lambda x: (x.float().mean((2, 3)), None), CPU)
    monkeypatch.setattr("fmengine.evaluation.scores.load_features", lambda *_: means)
    colour = np.random.default_rng(0).integers(0, 256, (20, 1, 1, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    grey = np.stack([Image.fromarray(image).convert("L") for image in colour])[..., None]
    assert fmengine.score(grey, colour)["frechet_distance"] < 0.1


def test_precision_recall_and_the_kernel_distance_are_torchmetrics_and_point_the_right_way(
    command, monkeypatch, tmp_path
):
    from torchmetrics.image.kid import poly_mmd

    flat = Features("flat", "flat", lambda x: (x[..., 0, 0] / 64 - 2, None), CPU)
    monkeypatch.setattr("fmengine.evaluation.scores.load_features", lambda *_: flat)
    random = np.random.default_rng(0)
    wide, narrow = (random.integers(128 - half, 128 + half, (300, 2, 2, 3), dtype=np.uint8) for half in (128, 40))
    scores = fmengine.score(narrow, wide)
    assert scores["precision"] > 0.9 and scores["recall"] < 0.1  # good samples of too few kinds
    expected = poly_mmd(*(torch.from_numpy(x[:, 0, 0]) / 64 - 2 for x in (wide, narrow)))
    assert scores["kernel_distance"] == pytest.approx(expected.item(), rel=1e-3) and "kid" not in scores
    np.savez(tmp_path / "narrow.npz", narrow[:50].repeat(4, 1).repeat(4, 2))
    assert "precision 1.000, recall 1.000" in command("score", *[tmp_path / "narrow.npz"] * 2)
