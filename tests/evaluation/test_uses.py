"""What people do with a trained flow: inpainting, inversion, a likelihood for each image, and log p while sampling."""

import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fmengine
from fmengine import FmengineError
from fmengine.evaluation.inpainting import Inpainter
from fmengine.evaluation.sampler import Request, Setting

PICTURES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), dtype=np.uint8)
MASKS = np.stack([np.arange(64).reshape(8, 8) % 8 > edge for edge in (2, 4, 5)])


def folder_of(folder, pictures, names="abc"):
    folder.mkdir()
    for name, picture in zip(names, pictures, strict=True):
        Image.fromarray(picture).save(folder / f"{name}.png")
    return folder


def rows_of(file):
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))


def test_inpainting_keeps_the_black_part_exactly_with_one_mask_or_one_each(command, model, tmp_path):
    photos, masks = folder_of(tmp_path / "photos", PICTURES), folder_of(tmp_path / "masks", MASKS)
    for out, mask, used in (("each", masks, MASKS), ("one", masks / "b.png", MASKS[[1, 1, 1]])):
        command("sample", model, "--inpaint", photos, "--mask", mask, "--nfe", 4, "--out", tmp_path / out)
        painted = np.stack([Image.open(tmp_path / out / f"{name}.png") for name in "abc"])
        assert np.array_equal((painted != PICTURES).any(-1), used)
    twice = fmengine.sample(model, inpaint=photos / "a.png", mask=MASKS[0], n=2, nfe=4).x
    assert np.array_equal((twice[0] != twice[1]).any(-1), MASKS[0])


@pytest.mark.parametrize("settings", [[], ["model.num_classes=3"], ["flow.method=fm-ve"], ["data.kind=fields"]])
def test_inpainting_is_blind_to_what_it_repaints_and_a_white_mask_is_plain_sampling(make_model, settings):
    model = make_model(*settings)
    options = {"nfe": 4} | ({"label": 1, "guidance": 2} if "num_classes" in str(settings) else {})
    pictures = PICTURES / np.float32(100) if "fields" in str(settings) else PICTURES
    first, second = (
        fmengine.sample(model, inpaint=x, mask=MASKS, **options) for x in (pictures, pictures * ~MASKS[..., None])
    )
    assert np.array_equal(first.x, second.x) and first.nfe == 4
    white = fmengine.sample(model, inpaint=pictures, mask=np.ones((8, 8), bool), **options).x
    assert np.allclose(white, fmengine.sample(model, n=3, **options).x, atol=1e-4)


def test_the_painting_suits_what_is_kept(as_trained):
    def two_shades(x, t):
        """The exact field of data that is all dark or all light, −0.5 or 0.5."""
        t = t.view(-1, 1, 1, 1)
        sigma = 1 - 0.9999 * t
        data = 0.5 * torch.tanh(0.5 * t * x.sum((1, 2, 3), keepdim=True) / sigma**2)
        return data - 0.9999 * (x - t * data) / sigma

    shades = np.uint8([64, 192]).reshape(2, 1, 1, 1).repeat(8, 1).repeat(8, 2).repeat(3, 3)
    painter = Inpainter(as_trained(two_shades, "data.image_size=8"), Request(), None, shades, MASKS[1])
    (drawn,) = painter.draw(Setting.choose("euler", 50), 40, None)
    assert np.abs(drawn.x.numpy().astype(int) - np.tile(shades, (20, 1, 1, 1))).max() <= 1


def test_the_painting_of_a_gaussian_is_near_its_conditional_mean(as_trained):
    shared, own = 0.1, 0.01  # the variances of a shade that all pixels have, and of each pixel about it

    def gaussian(x, t):
        t, mean = t.view(-1, 1, 1, 1), x.mean((1, 2, 3), keepdim=True)
        rate = [(t * variance - (1 - t)) / (t**2 * variance + (1 - t) ** 2) for variance in (192 * shared + own, own)]
        return rate[0] * mean + rate[1] * (x - mean)

    painter = Inpainter(as_trained(gaussian, "data.image_size=8"), Request(), None, PICTURES * 0 + 192, MASKS[0])
    (drawn,) = painter.draw(Setting.choose(nfe=20), 32, None)
    assert drawn.x[:, MASKS[0]].float().mean() == pytest.approx(192, abs=10)  # 176 without the gradient's pull


def test_one_mask_may_be_any_one_picture_or_array(model, tmp_path):
    grey = MASKS[0] * np.uint8(255)
    np.save(tmp_path / "mask.npy", MASKS[0])
    np.savez(tmp_path / "mask.npz", grey)
    in_memory = Image.fromarray(grey), MASKS[0][..., None], np.dstack([grey] * 3), torch.tensor(MASKS[:1])
    for mask in (tmp_path / "mask.npy", tmp_path / "mask.npz", *in_memory):
        painted = fmengine.sample(model, inpaint=PICTURES[:1], mask=mask, nfe=1).x
        assert np.array_equal((painted != PICTURES[:1]).any(-1), MASKS[:1])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "go together"),
        (MASKS[:2], "one for each"),
        (MASKS.astype(np.uint8), "nothing white"),
        ([Image.fromarray(np.dstack([MASKS[0] * np.uint8(255)] * 4))], "transparent"),  # white strokes on a clear layer
        (PICTURES, "photograph"),
    ],
)
def test_a_mask_that_cannot_be_meant_is_refused(model, mask, message):
    with pytest.raises(FmengineError, match=message):
        fmengine.sample(model, inpaint=PICTURES, mask=mask, nfe=1)


def test_an_unreadable_image_is_left_out_of_inpainting(model, tmp_path):
    (folder_of(tmp_path / "photos", PICTURES) / "b.png").write_bytes(b"not a picture")
    painted = fmengine.sample(model, inpaint=tmp_path / "photos", mask=MASKS, nfe=1, batch_size=1).x
    assert np.array_equal((painted != PICTURES[::2]).any(-1), MASKS[::2])


def test_the_interpolation_example_inverts_its_ends(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["", str(model), str(folder_of(tmp_path / "photos", PICTURES))])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "interpolation.py"))
    assert np.array_equal(names["walk"][[0, -1]], PICTURES[:2]) and (tmp_path / "interpolation.png").exists()
    assert (names["a"] - names["field"].space.encode(names["batch"].x)[0]).abs().mean() > 0.02


def test_a_likelihood_for_each_image_by_name(command, model, tmp_path):
    pictures = np.stack([PICTURES[0] // 8 + 112, PICTURES[1] // 128 * 255, PICTURES[2] // 8 + 112])
    photos, out = folder_of(tmp_path / "photos", pictures, ["=1+1", 'odd, "one"', "é"]), tmp_path / "each.csv"
    words = "likelihood", model, "--data", photos, "--tol", 0.1, "--k", 2, "--out", out
    mean, rows = json.loads(command(*words, "--json")), rows_of(out)
    assert [row["name"] for row in rows] == ["./=1+1.png", 'odd, "one".png', "é.png"]
    for key in ("bpd", "log_prob"):
        assert np.mean([float(row[key]) for row in rows]) == pytest.approx(mean[key], rel=1e-6)
    assert np.argmax([float(row["bpd"]) for row in rows]) == 1
    assert "--overwrite" in command(*words, fails=True)
    command(*words, "--probes", 1, "--overwrite")
    for row, rough in zip(rows, rows_of(out), strict=True):
        assert float(row["log_prob_probe_error"]) == pytest.approx(float(row["bpd_probe_error"]) * 192 * np.log(2))
        assert float(row["bpd_probe_error"]) > 0 and rough["bpd_probe_error"] == ""


def test_log_p_as_drawn_is_what_likelihood_finds_afterwards(command, make_model, tmp_path):
    units = json.dumps({"dtype": "float64", "axes": "D", "mean": [5, -3], "std": [10, 0.5]})
    model = make_model("data.kind=table", "data.channels=2", f"data.units={units}", preset="checkerboard")
    command("sample", model, "--n", 5, "--log-prob", "--out", tmp_path / "x.npz")
    drawn = np.load(tmp_path / "x.npz")
    fmengine.likelihood(model, drawn["arr_0"], out=tmp_path / "each.csv")
    assert drawn["log_prob"] == pytest.approx([float(row["log_prob"]) for row in rows_of(tmp_path / "each.csv")], 1e-3)
    assert np.array_equal(fmengine.sample(model, n=5, log_prob=True).log_prob, drawn["log_prob"])
    assert ".npz" in command("sample", model, "--log-prob", "--out", tmp_path / "x.png", fails=True)
