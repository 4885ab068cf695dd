"""Pictures through a VAE and back: `prepare --encoder`, training, and every command."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image

import fmengine
from fmengine import FmengineError, rng
from fmengine.cli import main
from fmengine.data import open_dataset, prepare, read_batches, training_batches
from fmengine.evaluation.features import Features
from fmengine.training.recipe import recipe_for
from fmengine.training.settle import settle

PICTURES = np.random.default_rng(0).integers(0, 256, (6, 8, 12, 3), dtype=np.uint8)
MEANS = Features("mean", "mean", lambda x: (x.float().mean((2, 3)), None), torch.device("cpu"))


def save_vae(folder, seed=0, **options):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        module = AutoencoderKL(**blocks, block_out_channels=[8, 8], norm_num_groups=2, latent_channels=2)
    module.register_to_config(_name_or_path=str(folder))
    module.save_pretrained(folder, **options)
    return folder


@torch.no_grad()
def diffusers_moments(vae, pictures):
    from diffusers.image_processor import VaeImageProcessor

    x = VaeImageProcessor(do_resize=False).preprocess([Image.fromarray(picture) for picture in pictures])
    posterior = AutoencoderKL.from_pretrained(vae).encode(x).latent_dist
    return torch.cat([posterior.mean, posterior.std], 1).permute(0, 2, 3, 1).numpy()


def train_words(data, run, *settings):
    settings = [f"output_dir={run}", "train.steps=2", "train.batch_size=4", "eval.grid_images=2", *settings]
    return [
        "train",
        "--data",
        str(data),
        *(word for one in [*settings, "eval.sample_nfe=2"] for word in ("--set", one)),
    ]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """With `vae`, `photos`, their `latents`, and a `run` on those."""
    root = tmp_path_factory.mktemp("private")
    for index, picture in enumerate(PICTURES):
        (folder := root / "photos" / ("cat", "dog")[index // 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{index}.png")
    preparing = ["prepare", f"{root}/photos", f"{root}/latents", "--encoder", str(save_vae(root / "vae"))]
    settings = f"data.held_out_path={root / 'photos'}", "model.num_classes=2"
    for words in (preparing, train_words(root / "latents", root / "run", *settings)):
        with pytest.raises(SystemExit, match="0"):
            main(words)
    return root


def test_the_stored_latents_are_diffusers_own_for_both_flips(root):
    expected = [diffusers_moments(root / "vae", pictures) for pictures in (PICTURES, PICTURES[:, :, ::-1])]
    assert np.allclose(np.load(root / "latents" / "images.npy"), np.concatenate(expected, -1), atol=1e-5)
    assert np.abs(expected[0][:, :, ::-1] - expected[1]).max() > 0.01  # which is why both are stored


def test_training_draws_from_the_posterior_of_the_stored_flip(root):
    space, dataset = fmengine.load(root / "run").space, open_dataset(root / "latents")
    with training_batches(dataset, seed=0, batch_size=600, flip=True) as batches:
        batch = next(batches)
    both = np.concatenate([diffusers_moments(root / "vae", x) for x in (PICTURES, PICTURES[:, :, ::-1])])
    distances = torch.cdist(batch.x[..., :4].flatten(1).double(), torch.from_numpy(both).flatten(1).double())
    assert distances.amin(1).max() < 1e-3 and len(distances.argmin(1).unique()) == 12
    x1, units = (
        space.encode(batch.x, rng.keys(0, "test", 0, batch.indices)),
        fmengine.load(root / "run").config.data.units,
    )
    assert x1.mean().abs() < 0.05 and (x1.std((0, 2, 3)) - 1).abs().max() < 0.05
    noise = (x1 - space.encode(batch.x)).movedim(1, -1) * torch.tensor(units.std) / batch.x[..., 2:4]
    assert noise.std() == pytest.approx(1, abs=0.02)


def test_decoding_is_diffusers_own(root):
    from diffusers.image_processor import VaeImageProcessor

    means = torch.from_numpy(diffusers_moments(root / "vae", PICTURES)[..., :2]).permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = VaeImageProcessor().postprocess(AutoencoderKL.from_pretrained(root / "vae").decode(means).sample)
    space = fmengine.load(root / "run").space
    assert (space.decode(space.encode(torch.from_numpy(PICTURES))).numpy() != np.stack(expected)).mean() < 0.002
    assert space.decode(space.encode(torch.from_numpy(PICTURES[:0]))).shape == (0, 8, 12, 3)


def test_every_command_gives_pictures(command, root, tmp_path, monkeypatch):
    for home in ("scores", "monitor"):
        monkeypatch.setattr(f"fmengine.evaluation.{home}.load_features", lambda *_: MEANS)
    assert Image.open(root / "run" / "samples" / "step-00000002.png").mode == "RGB"
    command("sample", root / "run", "--n", 5, "--nfe", 2, "--out", tmp_path / "x.npz")
    assert np.load(tmp_path / "x.npz")["arr_0"].shape == (5, 8, 12, 3)
    space = fmengine.load(root / "run").space
    reconstructions = space.decode(space.encode(torch.from_numpy(PICTURES)))
    assert fmengine.score(reconstructions, root / "latents")["frechet_distance"] < 1e-3
    small = {"n": 2, "solver": "euler", "nfe": 2, "reference_nfe": 4, "score_n": 3}
    report = fmengine.sweep(root / "run", tmp_path / "sweep", score_against=root / "photos", **small)
    assert report["runs"]["run"]["points"][0]["frechet_distance"] > 0 and (tmp_path / "sweep/strip-run.png").exists()
    for steps in (1, 2):  # with the size in pixels, as `prepare` took it
        settings = f"train.steps={steps}", "eval.score_images=2", "data.flip=true"
        command(*train_words(root / "latents", tmp_path / "scored", *settings), "--size", "8x12")
    assert '"frechet_distance"' in (tmp_path / "scored" / "metrics.jsonl").read_text().splitlines()[-1]
    mask = np.arange(96).reshape(8, 12) % 12 > 6
    painted = fmengine.sample(root / "run", inpaint=root / "photos", mask=mask, nfe=2).x
    assert np.array_equal(painted[:, ~mask], PICTURES[:, ~mask]) and (painted != PICTURES).any()


def test_a_presets_transformer_keeps_its_tokens_and_resumes_and_its_student_decodes(root, tmp_path):
    settings = [f"data.path={root / 'latents'}", f"output_dir={tmp_path / 'run'}", "data.image_size=8x12"]
    settings += ["model.blocks=1", "train.batch_size=2", "eval.grid_images=0"]
    for steps in (1, 2):
        fmengine.fit(config := fmengine.load_config("tiny-transformer", [*settings, f"train.steps={steps}"]))
    assert fmengine.load(tmp_path / "run").config.model.patch_size == config.model.patch_size // 2
    quick = ["train.steps=1", "train.batch_size=2", "eval.grid_images=0", "eval.held_out_images=0"]
    fmengine.distill(fmengine.export(tmp_path / "run", tmp_path / "export"), tmp_path / "student", overrides=quick)
    moved = (tmp_path / "export").rename(tmp_path / "moved")  # and its VAE with it
    fmengine.distill(moved, tmp_path / "student", overrides=["train.steps=2"])
    assert fmengine.sample(fmengine.export(tmp_path / "student", tmp_path / "x"), n=1, nfe=1).x.shape == (1, 8, 12, 3)


def test_a_latent_likelihood_is_never_called_bpd(command, root, tmp_path):
    words = "likelihood", root / "run", "--tol", 0.01, "--data"
    printed = [command(*words, root / data, "--json") for data in ("latents", "photos")]
    assert json.loads(printed[0])["log_prob"] == pytest.approx(json.loads(printed[1])["log_prob"], abs=0.01)
    text = command(*words, root / "photos", "--out", tmp_path / "each.csv")
    assert "latents" in text and json.loads(printed[0])["of"] == "latents"
    everything = "".join([*printed, text, (tmp_path / "each.csv").read_text()])
    assert "bpd" not in everything and "bits" not in everything
    assert "--k" in command(*words, root / "photos", "--k", 2, fails=True)


def test_an_export_takes_a_local_vae_along_and_names_no_path(root, tmp_path):
    fmengine.export(fmengine.export(root / "run", tmp_path / "first"), tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    moved = (tmp_path / "second").rename(tmp_path / "moved")
    for file in filter(lambda file: file.is_file(), moved.rglob("*")):
        assert str(root.parent).encode() not in file.read_bytes(), file
    assert np.array_equal(*(fmengine.sample(model, n=2, nfe=2).x for model in (root / "run", moved)))
    save_vae(moved / "vae", seed=1)
    with pytest.raises(FmengineError, match="other weights"):
        fmengine.sample(moved, n=1, nfe=1)


def test_a_lost_vae_stops_training_before_it_starts_and_a_copy_will_do(root, tmp_path, monkeypatch):
    prepare(PICTURES, tmp_path / "latents", encoder=save_vae(tmp_path / "vae"))
    shutil.rmtree(tmp_path / "vae")
    config = recipe_for([f"data.path={tmp_path / 'latents'}"])
    with pytest.raises(FmengineError, match="FMENGINE_VAE"):
        settle(config)
    monkeypatch.setenv("FMENGINE_VAE", str(root / "vae"))
    assert settle(config).config.sample_shape == (2, 4, 6)
    monkeypatch.setenv("FMENGINE_VAE", str(tmp_path / "vae"))
    with pytest.raises(FmengineError, match="FMENGINE_VAE"):
        fmengine.distill(root / "run", tmp_path / "student", overrides=["train.steps=1", "train.batch_size=2"])
    assert not (tmp_path / "student" / "checkpoints").exists()


def test_what_does_not_fit_is_refused(root, model, tmp_path):
    other = save_vae(tmp_path / "other", seed=1)
    prepare(PICTURES, tmp_path / "theirs", encoder=other)
    refusals = {
        "another VAE": lambda: fmengine.likelihood(root / "run", tmp_path / "theirs"),
        "pictures are needed": lambda: fmengine.likelihood(model, root / "latents"),
        "cannot be resized": lambda: recipe_for([f"data.path={root / 'latents'}", "data.image_size=16"]),
        "does not divide": lambda: prepare(PICTURES, tmp_path / "new", 7, encoder=other),
        "exists": lambda: prepare(PICTURES, tmp_path / "theirs", encoder=root / "vae"),
        "latents already": lambda: prepare(root / "latents", tmp_path / "new"),
        "could run code": lambda: prepare(PICTURES, tmp_path / "new", encoder=tmp_path / "pickled"),
        "not a folder": lambda: prepare(PICTURES, tmp_path / "new", encoder=tmp_path / "absent"),
    }
    save_vae(tmp_path / "pickled", safe_serialization=False)
    for message, attempt in refusals.items():
        with pytest.raises(FmengineError, match=message):
            attempt()


@pytest.mark.slow
def test_an_interrupted_job_is_finished_by_two_ranks(root, tmp_path, monkeypatch):
    photos = shutil.copytree(root / "photos", tmp_path / "photos")
    (photos / "dog" / "3b.png").write_bytes(b"not a picture")
    monkeypatch.setitem(sys.modules["fmengine.vae"]._PIXELS_AT_ONCE, "cpu", 1)
    monkeypatch.setattr(sys.modules["fmengine.data.prepare"], "_SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(ZeroDivisionError):
        prepare(photos, tmp_path / "out", encoder=root / "vae", progress=lambda done, _: 1 / (done - 2))
    (script := tmp_path / "job.py").write_text(
        "import fmengine.vae as vae\nfrom fmengine.data import prepare\n"
        "vae._PIXELS_AT_ONCE['cpu'], moments = 1, vae.Vae.moments\n"
        "vae.Vae.moments = lambda *given: print('encoded', vae.os.environ['RANK'], flush=True) or moments(*given)\n"
        f"prepare({str(photos)!r}, {str(tmp_path / 'out')!r}, encoder={str(root / 'vae')!r})\n"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    job = subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr
    assert (job.stdout.count("encoded"), job.stdout.count("1")) == (4, 2)  # the unreadable file was the first rank's
    (ours,), (whole,) = (read_batches(open_dataset(one), range(6), 6) for one in (tmp_path / "out", root / "latents"))
    assert torch.allclose(ours.x, whole.x, atol=1e-5) and torch.equal(ours.labels, whole.labels)
    assert open_dataset(tmp_path / "out").left_out == ("dog/3b.png",)


@pytest.mark.slow
def test_photographs_through_the_usual_vae(command, shared_data, tmp_path):
    name, photos = "stabilityai/sd-vae-ft-ema", tmp_path / "photos"
    photos.mkdir()
    for file in sorted((shared_data / "imagenet").glob("*/*"))[:40:10]:
        shutil.copy(file, photos)
    command("prepare", photos, tmp_path / "latents", "--size", 64, "--encoder", name)
    command("prepare", photos, tmp_path / "pixels", "--size", 64)
    pictures, stored = (np.load(tmp_path / kind / "images.npy") for kind in ("pixels", "latents"))
    expected = np.concatenate([diffusers_moments(name, x) for x in (pictures, pictures[:, :, ::-1])], -1)
    assert np.allclose(stored, expected, atol=1e-3)
    command(*train_words(tmp_path / "latents", tmp_path / "run", "train.steps=150", "eval.every=150"))
    export = fmengine.export(tmp_path / "run", tmp_path / "export")
    assert not (export / "vae").exists() and name in (export / "README.md").read_text()
    drawn = fmengine.sample(export, n=4, nfe=10).x
    # The model has nearly learnt its four photographs by heart: each sample is like one, and unlike the others.
    distances = np.sort(np.abs(drawn[:, None] - pictures.astype(float)).mean((2, 3, 4)))
    assert (distances[:, 0] < distances[:, 1] / 2).all()
