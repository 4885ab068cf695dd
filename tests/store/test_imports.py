"""Imports against the libraries that they come from."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torchcfm.models.unet.unet import UNetModel, UNetModelWrapper

import fmengine
from fmengine.cli import main
from fmengine.config import changed, load_config
from fmengine.errors import FmengineError
from fmengine.models import build_network, preflight
from fmengine.store import read_model
from fmengine.store.bundle import write_bundle

diffusers = pytest.importorskip("diffusers")

UNET = {
    "sample_size": 8,
    "block_out_channels": (16, 32),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
GOOGLE = {"attention_head_dim": None, "downsample_padding": 0, "flip_sin_to_cos": False, "freq_shift": 1}
GOOGLE |= {"norm_eps": 1e-2}  # large enough to show
RESIDUAL = {
    "down_block_types": ("AttnDownBlock2D", "ResnetDownsampleBlock2D"),
    "up_block_types": ("ResnetUpsampleBlock2D", "AttnUpBlock2D"),
    "downsample_type": "resnet",
    "resnet_time_scale_shift": "scale_shift",
}


def trained(network, spread=0.03):
    """New networks have layers of zeros, which would hide all before them."""
    torch.manual_seed(0)
    for weight in network.parameters():
        weight.data += spread * torch.randn_like(weight)
    return network.eval().requires_grad_(False)


def saved(folder, scheduler=None, **settings):
    unet, scheduler = trained(diffusers.UNet2DModel(**UNET | settings)), scheduler or diffusers.DDPMScheduler()
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder / "source")
    return unet


def imported(folder, *overrides, source="source", **options):
    return fmengine.load(fmengine.import_model(folder / source, folder / "out", overrides, **options).path, "cpu")


def assert_matches(ours, theirs):
    assert theirs.std() > 0.05
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        GOOGLE,
        {"block_out_channels": (24, 16), "time_embedding_dim": 20, "sample_size": (4, 12), "num_class_embeds": 3},
        {"resnet_time_scale_shift": "scale_shift", "attention_head_dim": 4, "layers_per_block": 2},
        {"add_attention": False, "in_channels": 2, "out_channels": 2},
        RESIDUAL | {"upsample_type": "resnet", "attn_norm_num_groups": 4},
        RESIDUAL | {"upsample_type": "resnet", "resnet_time_scale_shift": "default"},
    ],
    ids=["google", "odd-widths", "unnormed", "no-attention", "adm", "added"],
)
def test_a_unet2dmodel_gives_its_own_output_and_input_gradient(tmp_path, settings):
    unet, field = saved(tmp_path, **settings), imported(tmp_path)
    x, steps = torch.randn(3, *field.config.sample_shape, requires_grad=True), torch.tensor([0.0, 417, 999])
    labels = [torch.tensor([2, 0, 1])] * ("num_class_embeds" in settings)
    ours, theirs = field.network(x, steps, *labels), unet(x, steps, *labels).sample
    assert_matches(ours, theirs)
    assert_matches(*(torch.autograd.grad(out, x, x.detach())[0] for out in (ours, theirs)))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta_schedule": "sigmoid", "num_train_timesteps": 700, "variance_type": "learned_range"},
        {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "prediction_type": "sample"},
        {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"},
        {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"},
        {"trained_betas": np.geomspace(1e-3, 0.2, 50).tolist(), "num_train_timesteps": 50},
    ],
    ids=["linear", "sigmoid", "scaled", "cosine", "zero-snr", "table"],
)
def test_the_field_moves_towards_the_data_that_the_scheduler_infers(tmp_path, settings):
    scheduler = diffusers.DDPMScheduler(clip_sample=False, **settings)
    unet = saved(tmp_path, scheduler, out_channels=6 if "variance_type" in settings else 3)
    field, x = imported(tmp_path), torch.randn(1, 3, 8, 8)
    path, times = field.objective.path, torch.linspace(0, 1, 100_001, dtype=torch.float64)
    steps, last = path.network_time(times), len(scheduler) - 1
    assert steps[-1].abs() < 1e-6 and 0.9 * last < steps[0] < last + 1e-6
    for step in (1, last // 3, last * 4 // 5):
        t = torch.tensor([np.interp(-step, -steps, times)], requires_grad=True)
        at = path(t)
        assert at.alpha.item() ** 2 == pytest.approx(scheduler.alphas_cumprod[step].item(), rel=1e-4)
        data = scheduler.step(unet(x, step).sample, step, x).pred_original_sample
        (velocity,) = torch.func.jvp(
            lambda t, data=data, at=at: path(t).alpha * data + path(t).sigma * ((x - at.alpha * data) / at.sigma),
            (t.detach(),),
            (torch.ones_like(t),),
        )[1:]
        torch.testing.assert_close(field(x, t.detach().float()), velocity.float(), atol=2e-3, rtol=2e-3)


def test_a_solve_ends_where_ddim_does(tmp_path):
    scheduler = diffusers.DDIMScheduler(200, 5e-4, 0.1, prediction_type="v_prediction", clip_sample=False)
    unet, x = saved(tmp_path, scheduler), torch.randn(2, 3, 8, 8)
    ours = fmengine.solve(imported(tmp_path), x, solver="multistep", nfe=40).x
    scheduler.set_timesteps(200)
    theirs = x
    for step in scheduler.timesteps[:-1]:
        theirs = scheduler.step(unet(theirs, step).sample, step, theirs).prev_sample
    assert (ours - theirs).std() < 0.05 * (theirs - x).std()


@pytest.mark.parametrize(("settings", "inverted"), [(GOOGLE, False), ({}, True)])
def test_flow_matching_runs_the_schedulers_way(tmp_path, settings, inverted):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=inverted)
    unet, x = saved(tmp_path, scheduler, **settings), torch.randn(2, 3, 8, 8)
    ours = fmengine.solve(imported(tmp_path), x, solver="euler", nfe=4).x
    scheduler.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    for t in scheduler.timesteps:
        x = scheduler.step(unet(x, t).sample, t, x).prev_sample
    assert_matches(ours, x)


def test_a_pipelines_other_parts_are_named_and_absent_ones_pass(tmp_path):
    """As in audio diffusion on spectrograms."""
    saved(tmp_path, downsample_type=None, upsample_type=None)
    parts = {"unet": ["diffusers", "UNet2DModel"], "vqvae": [None, None], "mel": ["audio_diffusion", "Mel"]}
    (tmp_path / "source" / "model_index.json").write_text(json.dumps(parts))
    assert "pipeline's mel is left out" in " ".join(fmengine.import_model(tmp_path / "source", tmp_path / "out").notes)


def test_the_first_diffusers_layout_is_read(tmp_path):
    """One folder, a pickle, and other names for attention."""
    unet, home = saved(tmp_path), tmp_path / "source" / "unet"
    diffusers.DDPMScheduler().save_pretrained(home)
    file = home / "diffusion_pytorch_model.safetensors"
    state = load_file(file)
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        state = {name.replace(new, old): value for name, value in state.items()}
    torch.save(state, file.with_suffix(".bin"))
    file.unlink()
    home.rename(tmp_path / "old")
    x, steps = torch.randn(1, 3, 8, 8), torch.tensor([5.0])
    assert_matches(imported(tmp_path, source="old").network(x, steps), unet(x, steps).sample)


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("unet/config.json", {"act_fn": "gelu"}, "act_fn"),
        ("unet/config.json", {"_class_name": "UNet2DConditionModel"}, "UNet2DConditionModel"),
        ("unet/config.json", {"down_block_types": ["SkipDownBlock2D"] * 2}, "SkipDownBlock2D"),
        ("unet/config.json", {"up_block_types": ["UpBlock2D"] * 2}, "way up"),
        ("unet/config.json", {"upsample_type": "resnet"}, "resamples"),
        ("unet/config.json", {"in_channels": 6}, "reads 6"),
        ("unet/config.json", {"sample_size": None}, "--size"),
        ("unet/config.json", {"layers_per_block": 2}, "do not fit"),
        ("unet/config.json", {"block_out_channels": None}, "not as diffusers"),
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "latents"),
        ("model_index.json", {"movq": ["diffusers", "VQModel"]}, "latents"),
        ("scheduler/scheduler_config.json", {"_class_name": "CogVideoXDDIMScheduler"}, "CogVideoX"),
        ("scheduler/scheduler_config.json", {"_class_name": "OurScheduler"}, "OurScheduler"),
        ("scheduler/scheduler_config.json", {"use_flow_sigmas": True}, "use_flow_sigmas"),
        ("scheduler/scheduler_config.json", {"prediction_type": "flow_prediction"}, "use_flow_sigmas"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "laplace"}, "trained_betas"),
        ("scheduler/scheduler_config.json", None, "save_pretrained"),
    ],
)
def test_what_cannot_be_expressed_is_refused_with_the_reason(tmp_path, source, file, change, reason):
    file, before = source / file, (source / file).read_text()
    try:
        file.write_text(json.dumps(json.loads(before) | change)) if change else file.unlink()
        with pytest.raises(FmengineError, match=reason):
            fmengine.import_model(source, tmp_path / "out")
    finally:
        file.write_text(before)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddpm")
    saved(folder, diffusers.DDPMScheduler(prediction_type="v_prediction"), **GOOGLE)
    return folder / "source"


def test_torchcfms_example_needs_no_options(tmp_path, capsys):
    """At the least width that has two heads, saved from DataParallel."""
    options = {"channel_mult": [1, 2, 2, 2], "num_heads": 4, "num_head_channels": 64, "attention_resolutions": "16"}
    network = UNetModelWrapper((3, 32, 32), 64, 2, **options)
    live = {name: value.clone() for name, value in network.state_dict().items()}
    average = torch.nn.DataParallel(trained(network)).state_dict()
    torch.save({"net_model": live, "ema_model": average, "step": 7}, tmp_path / "otcfm.pt")
    with pytest.raises(SystemExit, match="0"):
        main(["import", str(tmp_path / "otcfm.pt"), str(tmp_path / "out")])
    assert "taken to be: images of 32 px; 64 channels a head; the legacy order" in capsys.readouterr().out
    x, t = torch.randn(1, 3, 32, 32), torch.rand(1)
    assert_matches(fmengine.load(tmp_path / "out", "cpu")(x, t), network(t, x))


@pytest.mark.parametrize(
    "shape",
    [
        {"num_res_blocks": 4, "attention_resolutions": [2], "channel_mult": (2, 2, 2), "conv_resample": False},
        {"num_res_blocks": 3, "attention_resolutions": [2, 4, 8], "channel_mult": (1, 2, 3, 4), "num_classes": 6},
    ],
    ids=["cifar10", "imagenet"],
)
def test_flow_matchings_examples_give_their_moving_average(tmp_path, shape):
    """The example is not in its package. torchcfm's class builds the same network under the same names."""
    labels = [torch.tensor([5, 2])] * ("num_classes" in shape)
    shape = shape | {"resblock_updown": True, "num_head_channels": 64} if labels else shape
    width = 64 if labels else 32
    network = UNetModel(8, 3, width, 3, use_scale_shift_norm=True, use_new_attention_order=True, **shape)
    state = {f"model.{name}": value.clone() for name, value in network.state_dict().items()}
    state |= {f"shadow_params.{index}": value for index, value in enumerate(trained(network, 0.02).parameters())}
    arguments = argparse.Namespace(class_drop_prob=0.2, output_dir=Path("out"))
    torch.save({"model": {"num_updates": torch.tensor(3), **state}, "args": arguments}, tmp_path / "source")
    if labels:
        with pytest.raises(FmengineError, match="as in training: --size N.$"):
            imported(tmp_path)
    field, x, t = imported(tmp_path, "data.image_size=8"), torch.randn(2, 3, 8, 8), torch.rand(2)
    assert_matches(field(x, t, *labels), network(t, x, *labels))
    assert field.config.model.num_classes == (5 if labels else None)


def test_another_adm_network_is_asked_for_what_its_file_lacks(tmp_path):
    network = trained(UNetModel(8, 1, 32, 1, 1, [1], channel_mult=(1, 2), num_heads=2, num_classes=3))
    save_file(network.state_dict(), tmp_path / "net.safetensors")
    with pytest.raises(FmengineError, match=r"--size.*model\.heads.*--attention-order"):
        imported(tmp_path, source="net.safetensors")
    field = imported(tmp_path, "data.image_size=8", "model.heads=2", source="net.safetensors", attention_order="legacy")
    x, t, labels = torch.randn(2, 1, 8, 8), torch.rand(2), torch.tensor([2, 0])
    assert_matches(field(x, t, labels), network(t, x, labels))


@pytest.mark.parametrize("key", ["ema", "model_ema", "ema_state_dict"])
def test_another_scripts_checkpoint_gives_its_average_and_all_its_classes(tmp_path, key):
    network = UNetModel(8, 1, 32, 1, 1, [], channel_mult=(1,), num_classes=3)
    live = {name: value.clone() for name, value in network.state_dict().items()}
    average = {f"_orig_mod.{name}": value for name, value in trained(network).state_dict().items()}  # if compiled
    torch.save({"model": live, key: average, "args": argparse.Namespace(lr=1e-4)}, tmp_path / "source")
    field = imported(tmp_path, "data.image_size=8", "model.heads=1")
    x, t, labels = torch.randn(2, 1, 8, 8), torch.rand(2), torch.tensor([2, 0])
    assert_matches(field(x, t, labels), network(t, x, labels))
    assert field.config.model.num_classes == 3


def test_an_average_that_cannot_be_read_is_named(tmp_path):
    network = UNetModel(8, 1, 32, 1, 1, [], channel_mult=(1,))
    torch.save({"model": network.state_dict(), "ema": {"shadow": [*network.parameters()]}}, tmp_path / "source")
    notes = fmengine.import_model(tmp_path / "source", tmp_path / "out", ["data.image_size=8", "model.heads=1"]).notes
    assert "not 'ema'" in notes[0]


def test_no_code_runs_and_other_files_are_named(tmp_path):
    class Marks:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for contents, reason in [
        ({"ema_model": Marks()}, "would run code"),
        ({"model": {"model.pixel_embedding.weight": torch.ones(2)}}, "discrete"),
        ({"input_blocks.0.0.weight": torch.ones(2)}, "not a whole"),
        (torch.ones(2), "not a state dict"),
    ]:
        torch.save(contents, tmp_path / "source")
        with pytest.raises(FmengineError, match=reason):
            imported(tmp_path)
    assert not (tmp_path / "ran").exists()
    for contents in (b"", b"text", (tmp_path / "source").read_bytes()[:300]):
        (tmp_path / "source").write_bytes(contents)
        with pytest.raises(FmengineError, match="damaged"):
            imported(tmp_path)


@pytest.mark.parametrize("classes", [None, 2])
def test_our_export_samples_as_a_pipeline_and_comes_back(tmp_path, classes):
    config = load_config("tiny", ["data.image_size=8", "model.multipliers=[2,1]", "model.time_scale=100"])
    config = changed(config, {"model.num_classes": classes, "data.classes": {"cat": 0, "dog": 1} if classes else {}})
    write_bundle(tmp_path / "run", config, 1, [("ema", trained(build_network(config)).state_dict())])
    fmengine.export(tmp_path / "run", tmp_path / "source", "diffusers")
    field, back, cond = fmengine.load(tmp_path / "run", "cpu"), imported(tmp_path), classes and torch.tensor([1, 1])

    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "source")
    options = {"generator": torch.Generator().manual_seed(3), "output_type": "pt"}
    options |= {"class_labels": cond} if classes else {}
    images = pipeline(batch_size=2, num_inference_steps=40, **options).images
    x, t = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(3)), torch.rand(2)
    ours = fmengine.solve(field, x, solver="multistep", nfe=40, cond=cond).x.clamp(-1, 1)
    assert (2 * images - 1 - ours).std() < 0.05 * (ours - x.clamp(-1, 1)).std()

    assert_matches(back(x, t, cond), field(x, t, cond))
    assert (back.class_names, back.space.scale) == (field.class_names, 128)


def test_pixels_keep_their_sources_scale(source, tmp_path):
    space = fmengine.load(fmengine.import_model(source, tmp_path / "out").path, "cpu").space
    pixels = torch.arange(256, dtype=torch.uint8).view(1, 16, 16, 1)
    torch.testing.assert_close(space.encode(pixels).flatten(), torch.linspace(-1, 1, 256))
    assert torch.equal(space.decode(space.encode(pixels) + 0.49 / 127.5), pixels)
    uniform = torch.tensor(-space.dimensions * np.log(2 * 256 / 255))  # over every pixel's bin
    assert space.bits_per_dim(uniform).item() == pytest.approx(8)


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_the_fused_kernels_run_an_import_and_are_checked_for_it(source, tmp_path, device, precision):
    model = read_model(fmengine.import_model(source, tmp_path / "out", ["data.image_size=4"]).path)
    results = []
    for kernels in ("triton", "reference"):
        config = changed(model.config, {"kernels": kernels, "precision": precision})
        network = build_network(config)
        model.copy_into(network)
        x = torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(0)).to(device)
        out = network.to(device)(x, x.new_full((1,), 300))
        gradients = torch.autograd.grad(out, list(network.parameters()), x)
        results.append([out, torch.cat([each.flatten() for each in gradients])])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < (0.1 if precision == "fp8" else 2e-3) * expected.norm()
    wide = changed(model.config, {"model.channels": 128})  # a head too large for our attention
    calls = [call.op.keywords for call in preflight.list_calls(wide, 1)]
    assert {call.get("eps") for call in calls} == {1e-2}


def test_every_command_works_on_an_import(source, tmp_path):
    out = fmengine.import_model(source, tmp_path / "out", ["data.image_size=4"]).path
    np.save(data := tmp_path / "images.npy", np.random.default_rng(0).integers(0, 256, (8, 4, 4, 3), np.uint8))
    assert 4 < fmengine.likelihood(out, data, n=1, tol=1e-2).bpd < 40
    report = fmengine.sweep(out, n=4, solver="multistep", nfe=4, reference_nfe=40, fit=True, fit_n=8)
    assert {point["solver"] for point in report["runs"]["out"]["points"]} == {"multistep", "fitted"}

    brief = ["train.steps=2", "train.batch_size=4", "eval.grid_images=0", "train.learning_rate=1e-7"]
    tuning = [f"train.init_from={out}", f"data.path={data}", f"output_dir={tmp_path / 'tuned'}"]
    fmengine.fit(load_config("tiny", [*brief, *tuning]))
    fmengine.distill(out, tmp_path / "student", overrides=[*brief, "distill.teacher_steps=4"])
    fmengine.sample(tmp_path / "student", tmp_path / "student.png", n=2, nfe=1)
    fields, x, t = (
        [fmengine.load(run, "cpu") for run in (out, tmp_path / "tuned")],
        torch.randn(2, 3, 4, 4),
        torch.rand(2),
    )
    torch.testing.assert_close(fields[1](x, t), fields[0](x, t), atol=1e-2, rtol=0)
    assert fields[1].space.scale == 127.5
