"""Training and every command on a pretend GPU. test_devices.py runs this file, in a process of its own."""

import json
import shutil

import numpy as np
import pretend_gpu
import pytest
import torch
from PIL import Image
from torch import nn

import fmengine
import fmengine.training
from fmengine.cli import main
from fmengine.ode.graphs import Graphs

pretend_gpu.install()

QUICK = ["kernels=reference", "train.batch_size=4", "train.steps=2", "train.warmup_steps=0", "train.log_every=1"]
UNWATCHED = ["eval.held_out_images=0", "eval.grid_images=0"]
WATCHED = ["eval.held_out_images=4", "eval.grid_images=2", "eval.sample_nfe=2"]
TOY = ["model.channels=8", "model.multipliers=[1]", "model.groups=2", "model.head_channels=8"]
TOY += ["model.blocks=1", "model.attention_sizes=[]"]
SIDE = 4


def flags(*settings):
    return [word for setting in settings for word in ("--set", setting)]


def run(*words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    assert not stop.value.code


def toy_config(data, out, *settings):
    places = [f"data.path={data}", f"data.image_size={SIDE}", f"output_dir={out}"]
    return fmengine.load_config("tiny", [*TOY, *QUICK, *UNWATCHED, *places, *settings])


def logged(out):
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert all("peak_memory_gb" in row for row in rows), "it did not train on the GPU"
    return rows


def trained(data, out, *settings, **arguments):
    fmengine.training.train(toy_config(data, out, *settings), **arguments)
    return logged(out)


@pytest.fixture(autouse=True)
def every_capture_succeeds(monkeypatch):
    """A solver that fell back to eager steps would say nothing, and only be slow."""
    give_up = Graphs._give_up

    def only_at_the_outset(graphs, reason):
        assert graphs._recorder is None, reason
        give_up(graphs, reason)

    monkeypatch.setattr(Graphs, "_give_up", only_at_the_outset)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(8, 9, 9, 3), dtype=np.uint8)):
        (folder / ("cat", "dog")[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / ("cat", "dog")[number % 2] / f"{number}.{'jpg' if number < 6 else 'png'}")
    return folder


@pytest.fixture(scope="module")
def model(photos, tmp_path_factory):
    """By the command, in bf16, on labelled files, with evaluations, stopped and resumed."""
    out = tmp_path_factory.mktemp("runs") / "model"
    places = [f"data.path={photos}", f"data.image_size={SIDE}", f"output_dir={out}", "model.num_classes=2"]
    for steps in (1, 2):
        run("train", "--config", "tiny", *flags(*TOY, *QUICK, *WATCHED, *places, f"train.steps={steps}"))
    return out


def gpu(*size):
    return torch.ones(size, device="cuda")


@pytest.mark.parametrize(
    "mix",
    [
        lambda: gpu(2) + torch.ones(2),
        lambda: gpu(2, 2)[0].sin() * torch.from_numpy(np.ones(2)),
        lambda: torch.stack([gpu(), torch.tensor(1.0)]),
        lambda: torch.zeros(()).add_(gpu()),
        lambda: torch.ones(2)[gpu(1).long()],
        lambda: gpu(2).index_put_((torch.arange(2),), torch.ones(2)),
        lambda: nn.Linear(2, 2)(gpu(2)),
        lambda: nn.Linear(2, 2).cuda()(gpu(2).cpu()),
        lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
        lambda: np.asarray(gpu(2)),
    ],
)
def test_a_mix_of_devices_fails(mix):
    with pytest.raises((RuntimeError, TypeError), match="same device|generator on cuda|to numpy"):
        mix()


def test_what_cuda_allows_is_allowed():
    weight = torch.ones(2, requires_grad=True)
    total = (weight.cuda() * torch.tensor(2.0))[torch.arange(2)].sum()
    total.backward()
    assert total.is_cuda and not weight.grad.is_cuda and weight.grad.tolist() == [2, 2]


def test_a_mix_inside_training_fails(photos, tmp_path):
    class Forgetful(OwnNetwork):
        def forward(self, x, t):
            return super().forward(x, t) + torch.zeros(x.shape)

    with pytest.raises((RuntimeError, fmengine.FmengineError), match="same device"):
        trained(photos, tmp_path, network=Forgetful())


def test_train_evaluates_and_resumes(model):
    rows = logged(model)
    assert [row["step"] for row in rows] == [1, 2] and all(row["ema_training_loss"] > 0 for row in rows)


@pytest.mark.parametrize(
    "settings",
    [
        ["precision=fp32", "train.micro_batch_size=2", "flow.stratified_time=true", "train.max_gradient_norm=1"],
        ["train.optimizer=muon", "deepspeed.zero_optimization.stage=2"],
        ["deepspeed.zero_optimization.stage=3"],
    ],
    ids=["fp32", "muon", "stage 3"],
)
def test_training(photos, tmp_path, settings):
    assert all(row["loss"] > 0 for row in trained(photos, tmp_path, *settings))


class OwnNetwork(nn.Module):
    """With buffers, which travel apart from its weights."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 3, 1))

    def forward(self, x, t):
        return self.layers(x * t.view(-1, 1, 1, 1))


def test_an_own_network_in_training_and_the_commands(photos, tmp_path):
    for steps in (1, 2):
        fmengine.fit(toy_config(photos, tmp_path, *WATCHED, f"train.steps={steps}"), network=OwnNetwork())
    assert len(logged(tmp_path)) == 2
    network = ["--network", f"{__name__}:OwnNetwork"]
    run("plan", "--config", tmp_path / "config.json", *network)
    run("sample", tmp_path, "--out", tmp_path / "mine.npz", "--n", 2, "--nfe", 4, *network)
    run("likelihood", tmp_path, "--data", photos, "--n", 2, "--tol", 0.1, *network)
    run("export", tmp_path, tmp_path / "export", *network)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_offload_with_a_skipped_step(photos, tmp_path, optimizer):
    factors = iter([1, torch.nan, 1])

    def loss(network, x0, x1, t, cond):
        return (network(x0, t) - x1).square().flatten(1).mean(1) * next(factors)

    offload = ["deepspeed.zero_optimization.offload_optimizer.device=cpu", f"train.optimizer={optimizer}"]
    (row,) = trained(photos, tmp_path, *offload, "train.steps=3", "train.log_every=3", loss=loss)
    assert row["skipped_steps"] == [2] and row["loss"] > 0


def test_plan(capsys):
    run("plan", "--config", "tiny", *flags(*TOY), "--json")
    assert json.loads(capsys.readouterr().out)["parameters"] > 0


def test_prepare(photos, tmp_path):
    run("prepare", photos, tmp_path / "set", "--size", SIDE)
    assert trained(tmp_path / "set", tmp_path / "run", "train.steps=1")


def test_sample(model, tmp_path, capsys):
    pretend_gpu.counts.clear()
    run("sample", model, "--out", tmp_path / "grid.png", "--n", 2, "--nfe", 8, "--guidance", 2)
    assert set(pretend_gpu.counts) == {"graph replays"} and "fp16" in capsys.readouterr().out
    run("sample", model, "--out", tmp_path / "samples.npz", "--n", 3, "--batch-size", 2, "--tol", 0.1)
    assert np.load(tmp_path / "samples.npz")["arr_0"].shape == (3, SIDE, SIDE, 3)


def test_the_solver_kernels_get_tensors_on_the_gpu(tmp_path):
    settings = [*QUICK[1:], *UNWATCHED, "model.channels=8", "model.blocks=1", f"output_dir={tmp_path}"]
    run("train", "--config", "checkerboard", *flags(*settings))
    pretend_gpu.counts.clear()
    run("likelihood", tmp_path, "--n", 2, "--tol", 0.1)
    assert pretend_gpu.counts["Triton launches"]


def test_likelihood(model, photos, capsys):
    run("likelihood", model, "--data", photos, "--n", 2, "--k", 2, "--tol", 0.1, "--json")
    assert json.loads(capsys.readouterr().out)["bpd"] > 0


def test_fine_tuning_to_other_classes(model, photos, tmp_path):
    for name, source in {"dog": "dog", "fox": "cat", "owl": "cat"}.items():
        shutil.copytree(photos / source, tmp_path / "data" / name)
    settings = [*QUICK, *UNWATCHED, f"train.init_from={model}", f"output_dir={tmp_path / 'run'}", "model.num_classes=3"]
    run(
        "train",
        "--data",
        tmp_path / "data",
        *flags(*settings, "flow.coupling=ot", "model.dropout=0.1", "train.steps=1"),
    )
    assert logged(tmp_path / "run") and fmengine.load(tmp_path / "run").class_names == ["dog", "fox", "owl"]


def array(folder, name, shape):
    generator = np.random.default_rng(len(name))
    pixels = shape[-1] == 3 and len(shape) == 3
    values = generator.integers(256, size=(8, *shape), dtype=np.uint8) if pixels else generator.normal(size=(8, *shape))
    np.save(folder / name, values)
    return folder / f"{name}.npy"


@pytest.mark.parametrize(
    "shape, condition_shape, network",
    [
        ((2, 4, 6), (5,), [*TOY, "data.axes=CHW"]),
        ((3,), (2,), ["model.channels=8", "model.blocks=1"]),
        ((SIDE, SIDE, 3), (SIDE, SIDE, 3), [*TOY, "data.flip=true"]),
    ],
    ids=["field given a vector", "table given a vector", "image given an image"],
)
def test_spaces_and_conditions(tmp_path, shape, condition_shape, network):
    data, condition, out = array(tmp_path, "data", shape), array(tmp_path, "given", condition_shape), tmp_path / "run"
    settings = [*network, *QUICK, *WATCHED, f"data.condition_path={condition}", f"output_dir={out}"]
    run("train", "--data", data, *flags(*settings, "flow.coupling=ot", "train.micro_batch_size=2", "train.steps=1"))
    assert logged(out)
    for name in ("samples.npz", "picture.png"):
        run("sample", out, "--out", tmp_path / name, "--condition", condition, "--guidance", 2, "--nfe", 2)
    assert np.load(tmp_path / "samples.npz")["arr_0"].shape == (8, *shape)
    run("likelihood", out, "--data", data, "--condition", condition, "--n", 2, "--tol", 1, "--precision", "fp32")


def test_a_transformer(photos, tmp_path):
    settings = ["model.channels=8", "model.head_channels=8", "model.blocks=1", "model.patch_size=3"]
    settings += ["model.class_tokens=1", "model.num_classes=2", "flow.prediction=data", f"output_dir={tmp_path}"]
    run("train", "--config", "tiny-transformer", "--data", photos, "--size", SIDE, *flags(*settings, *QUICK, *WATCHED))
    assert logged(tmp_path)
    pretend_gpu.counts.clear()
    run("sample", tmp_path, "--out", tmp_path / "grid.png", "--n", 2, "--nfe", 8, "--guidance", 2)
    assert pretend_gpu.counts["graph replays"]
    run("likelihood", tmp_path, "--data", photos, "--n", 2, "--tol", 1, "--precision", "fp32")


def test_super_resolution(photos, tmp_path, capsys):
    assert trained(photos, tmp_path / "run", "model.low_resolution_size=4", "data.image_size=12", "train.steps=1")
    run("sample", tmp_path / "run", "--out", tmp_path / "grid.png", "--originals", photos, "--n", 2, "--nfe", 2)
    assert "SSIM" in capsys.readouterr().out


def test_a_data_set_in_python_may_be_on_the_gpu(tmp_path):
    pixels = torch.randint(256, (8, SIDE, SIDE, 3), dtype=torch.uint8, device="cuda")
    settings = [*TOY, *QUICK, *UNWATCHED, f"data.image_size={SIDE}", f"output_dir={tmp_path}", "train.steps=1"]
    fmengine.training.train(fmengine.load_config("tiny", settings), dataset=pixels)
    assert logged(tmp_path)


def test_sweep_fits_a_solver_that_sample_uses(model, tmp_path, capsys):
    budget = ["--n", 2, "--nfe", 2, "--tol", 0.1, "--reference-nfe", 4, "--solver", "euler"]
    run("sweep", model, "--out", tmp_path / "sweep", *budget, "--fit", "--fit-n", 2)
    run("sample", model, "--out", tmp_path / "samples", "--n", 2, "--nfe", 2, "--solver", "fitted")
    assert len(list((tmp_path / "samples").rglob("*.png"))) == 2


def test_score(photos, tmp_path, capsys):
    from transformers import Dinov2Config, Dinov2Model

    small = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, patch_size=56)
    Dinov2Model(small).save_pretrained(tmp_path)
    run("score", photos / "cat", photos / "dog", "--features", tmp_path, "--json")
    assert json.loads(capsys.readouterr().out)["frechet_distance"] >= 0


def test_export(model, tmp_path):
    run("export", model, tmp_path / "export")
    assert next(fmengine.load(tmp_path / "export").parameters()).is_cuda


def test_a_student_is_taught_sampled_and_swept(model, tmp_path):
    student, settings = tmp_path / "student", [*QUICK, *WATCHED, "distill.teacher_steps=2", "distill.pool=1"]
    run("distill", model, student, "--guidance", 2, *flags(*settings))
    assert logged(student)[-1]["held_out_loss"] > 0
    pretend_gpu.counts.clear()
    run("sample", student, "--out", tmp_path / "grid.png", "--n", 2, "--batch-size", 1)
    assert pretend_gpu.counts["graph replays"]
    run("sweep", student, "--out", tmp_path / "sweep", "--n", 2, "--reference-nfe", 4)
    assert fmengine.load(student).sample(gpu(2, 3, SIDE, SIDE), 2, gpu(2).long()).is_cuda


def test_a_student_reads_its_conditions(photos, tmp_path):
    assert trained(photos, tmp_path / "run", "model.low_resolution_size=2", "train.steps=1")
    run("distill", tmp_path / "run", tmp_path / "student", *flags(*QUICK, *UNWATCHED, "distill.teacher_steps=2"))
    assert logged(tmp_path / "student")


def test_an_imported_ddpm(photos, tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "layers_per_block": 1}
    unet = UNet2DModel(SIDE, block_out_channels=(8, 8), norm_num_groups=2, downsample_padding=0, **blocks)
    DDPMPipeline(unet, DDPMScheduler(prediction_type="v_prediction")).save_pretrained(tmp_path / "source")
    model, plain = tmp_path / "model", ["--n", 2, "--kernels", "reference"]
    run("import", tmp_path / "source", model)
    run("sample", model, "--out", tmp_path / "grid.png", "--nfe", 2, *plain)
    run("likelihood", model, "--data", photos, "--tol", 0.1, *plain)


def test_demo(tmp_path):
    run("demo", "--out", tmp_path, *flags(*TOY, *QUICK, *UNWATCHED, f"data.image_size={SIDE}"))
    assert logged(tmp_path) and (tmp_path / "samples.png").is_file() and (tmp_path / "sweep" / "sweep.png").is_file()


def test_a_guide_inpainting_and_densities(model, photos, tmp_path):
    run("sample", model, "--out", tmp_path / "a.npz", "--n", 2, "--nfe", 4, "--log-prob")
    early = model / "checkpoints" / "step-00000001"
    mask = np.eye(SIDE, dtype=bool)
    assert fmengine.sample(model, inpaint=photos, mask=mask, guide=early, guidance=2, n=2, nfe=8).n == 2
    run("likelihood", model, "--data", photos, "--n", 2, "--tol", 0.1, "--probes", 2, "--out", tmp_path / "each.csv")


def test_latents(photos, tmp_path):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(**blocks, block_out_channels=[4, 4], norm_num_groups=2).save_pretrained(tmp_path / "vae")
    run("prepare", photos, tmp_path / "set", "--size", 2 * SIDE, "--encoder", tmp_path / "vae")
    settings = [*WATCHED, f"data.held_out_path={photos}", "train.steps=1"]
    fmengine.fit(toy_config(tmp_path / "set", tmp_path / "run", *settings))
    assert logged(tmp_path / "run")[0]["held_out_loss"] > 0
    painted = fmengine.sample(tmp_path / "run", inpaint=photos, mask=np.eye(2 * SIDE, dtype=bool), n=2, nfe=2)
    assert painted.x.shape == (2, 2 * SIDE, 2 * SIDE, 3)
