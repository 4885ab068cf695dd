import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import fmengine
from fmengine import rng
from fmengine.evaluation.fitted import fit_and_store, fitted_settings
from fmengine.evaluation.plots import plot_sweeps
from fmengine.evaluation.runtime import choose_precision, even_chunk_size
from fmengine.evaluation.sampler import Request, Sampler, Setting
from fmengine.evaluation.sweep import measure
from fmengine.ranks import Ranks


def samples(file):
    return np.load(file)["arr_0"]


def test_every_output_holds_the_same_samples(command, model, tmp_path):
    for out in ("x.npz", "folder", "x.PNG"):
        command("sample", model, "--n", 5, "--solver", "euler", "--nfe", 2, "--seed", 3, "--out", tmp_path / out)
    field, x = fmengine.load(model, "cpu"), rng.normal(rng.keys(3, "sample", 0, torch.arange(5)), (3, 8, 8))
    for t in (0.0, 0.5):
        x = x + field(x, torch.full((5,), t)) / 2
    stored = samples(tmp_path / "x.npz")
    assert stored.dtype == np.uint8
    assert np.abs(stored.astype(int) - field.space.decode(x).numpy()).max() <= 1
    assert np.array_equal([Image.open(file) for file in sorted((tmp_path / "folder").iterdir())], stored)
    assert np.array_equal(np.asarray(Image.open(tmp_path / "x.PNG"))[2:34:4, 36:68:4], stored[1])


def test_a_sample_does_not_depend_on_how_many_are_drawn(command, model, tmp_path):
    command("sample", model, "--n", 2, "--tol", 1e-3, "--out", tmp_path / "few.npz")
    command("sample", model, "--n", 9, "--tol", 1e-3, "--batch-size", 2, "--out", tmp_path / "many.npz")
    assert np.abs(samples(tmp_path / "few.npz").astype(int) - samples(tmp_path / "many.npz")[:2]).max() <= 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--solver", "eulr"], "no solver 'eulr'"),
        (["--nfe", 8, "--tol", 0.1], "not both"),
        (["--solver", "dopri5", "--nfe", 8], "takes a tolerance"),
        (["--solver", "rk4", "--nfe", 10], "Try 8 or 12"),
        (["--solver", "fitted", "--nfe", 10], "sweep --fit"),
        (["--tol", 0], "above 0"),
        (["--guidance", 2], "model.num_classes"),
        (["--images", "."], "super-resolution"),
        (["--out", "x.jpg"], "Cannot write .jpg"),
        (["--n", 10**7], "too many"),
        (["--n", 10**9], "100,000,000"),
        (["--nfe", 10**9], "nfe"),
        (["--solver", "fitted", "--nfe", 4, "--shift", 2], "no --shift"),
        (["--label", "cat"], "model.num_classes"),
        (["--network", "nowhere:Net"], "cannot be found"),
        (["--network", "builtins:dict"], "not a dict"),
    ],
)
def test_a_bad_request_is_refused_in_a_line_and_leaves_nothing(command, model, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    printed = command("sample", model, "--out", "x.png", *words, fails=True)
    assert message in printed
    assert len(printed.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_no_command_overwrites_unasked(command, model, tmp_path):
    for name in ("x.png", "sweep.json", "samples.png"):
        (tmp_path / name).write_text("mine")
    for words in (
        ["sample", model, "--out", tmp_path / "x.png"],
        ["sample", model, "--out", tmp_path, "--overwrite"],
        ["sweep", model, "--out", tmp_path],
        ["export", model, tmp_path],
        ["demo", "--out", tmp_path],
    ):
        assert str(tmp_path) in command(*words, fails=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"] * 3
    command("sample", model, "--n", 1, "--nfe", 2, "--out", tmp_path / "x.png", "--overwrite")
    assert Image.open(tmp_path / "x.png").format == "PNG"


def test_failed_samples_are_named_and_left_out(command, as_trained, tmp_path, monkeypatch):
    field = as_trained(lambda x, t, label: x * 0 / (label != 1).view(-1, 1, 1, 1), "model.num_classes=3")
    monkeypatch.setattr("fmengine.evaluation.runtime.load", lambda *_, **__: field)
    assert "numbers 1, 4" in command("sample", "run", "--n", 6, "--out", tmp_path / "x.npz", fails=True)
    assert np.load(tmp_path / "x.npz")["arr_1"].tolist() == [0, 2, 0, 2]
    assert "Every solve failed" in command("sample", "run", "--label", 1, "--out", tmp_path / "y.npz", fails=True)
    assert [file.name for file in tmp_path.iterdir()] == ["x.npz"]


def test_guidance_counts_both_halves(command, make_model, tmp_path):
    model = make_model("model.num_classes=3")
    common = ["sample", model, "--n", 3, "--solver", "euler"]
    command(*common, "--nfe", 4, "--out", tmp_path / "plain.npz")
    assert "8 NFE" in command(*common, "--nfe", 8, "--guidance", 500, "--out", tmp_path / "guided.npz")
    command(*common, "--nfe", 8, "--guidance", 500, "--guidance-interval", 0.8, 1, "--out", tmp_path / "late.npz")
    plain, guided, late = (samples(tmp_path / f"{name}.npz").astype(int) for name in ("plain", "guided", "late"))
    assert np.abs(late - plain).max() <= 1 < np.abs(guided - plain).max()


def test_super_resolution_from_small_files_and_from_originals(command, make_model, images, tmp_path):
    model = make_model("data.image_size=16", "model.low_resolution_size=4")
    originals = np.load(images)["images"]
    printed = command("sample", model, "--originals", images, "--nfe", 2, "--out", tmp_path / "x.npz")
    errors = ((samples(tmp_path / "x.npz") - originals.astype(float)) ** 2).mean((1, 2, 3))
    assert f"PSNR {(10 * np.log10(255**2 / errors)).mean():.2f} dB" in printed

    (tmp_path / "small" / "é").mkdir(parents=True)
    for name in ("a.png", "a.bmp", "é/b c.jpg"):
        Image.fromarray(originals[0, :4, :4]).save(tmp_path / "small" / name)
    page = Image.fromarray(originals[0, :4, :4])
    page.save(tmp_path / "small" / "pages.tif", append_images=[page], save_all=True)
    command("sample", model, "--images", tmp_path / "small", "--nfe", 2, "--out", tmp_path / "large")
    written = {
        str(file.relative_to(tmp_path / "large")): Image.open(file).size for file in (tmp_path / "large").rglob("*.png")
    }
    assert written == dict.fromkeys(["a.png", "a-2.png", "é/b c.png", "pages-000000.png", "pages-000001.png"], (16, 16))


def test_likelihood_reports_how_it_was_measured(command, model, images):
    result = json.loads(command("likelihood", model, "--data", images, "--n", 3, "--k", 2, "--tol", 1e-3, "--json"))
    assert {key: result[key] for key in ("n", "k", "probes", "tolerance")} == {
        "n": 3,
        "k": 2,
        "probes": 1,
        "tolerance": 1e-3,
    }
    assert result["precision"] == ("fp16" if torch.cuda.is_available() else "fp32")
    assert 7 < result["bpd"] <= result["bpd_k1"] < 10
    assert result["stderr"] > 0 and result["nfe"] >= 7


@pytest.mark.parametrize(("tolerance", "expected"), [(None, "fp16"), (1e-5, "fp16"), (1e-6, "fp32")])
def test_a_gpu_uses_fp16_where_the_tolerance_allows(tolerance, expected):
    assert choose_precision("auto", tolerance, torch.device("cuda")) == expected


@pytest.mark.parametrize(("error", "expected"), [(1e-4, "fp16"), (1e-2, "fp32"), (float("nan"), "fp32")])
def test_a_default_likelihood_stays_in_16_bits_only_if_fp32_agrees(as_trained, images, monkeypatch, error, expected):
    def load(run, device, precision, **_):
        field = as_trained(lambda x, t: x * (error if precision == "fp16" else 0))
        field.precision = precision
        return field

    monkeypatch.setattr("fmengine.evaluation.runtime.load", load)
    monkeypatch.setattr("fmengine.evaluation.runtime.choose_precision", lambda asked, *_: asked.replace("auto", "fp16"))
    result = fmengine.likelihood("run", images)
    assert result.precision == expected
    if expected == "fp16":  # v = εx adds ε(1 − E x²) nats a dimension, and E x² is 1/3 for uniform pixels
        assert result.bpd_minus_fp32 == pytest.approx(error * 2 / 3 / np.log(2), rel=0.05)


@pytest.mark.parametrize(("count", "ranks"), [(1000, 8), (9, 2), (50_000, 8), (8200, 8)])
def test_every_rank_gets_a_share_of_a_likelihood_in_every_round(monkeypatch, count, ranks):
    monkeypatch.setattr(Ranks, "connected", lambda: Ranks(0, ranks))
    size = even_chunk_size(count, most=1024)
    assert size <= 1024 and -(-count // size) % ranks == 0


def test_samples_written_to_the_working_directory_fill_it(command, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("sample", model, "--n", 2, "--nfe", 2, "--out", ".")
    assert sorted(os.listdir(".")) == ["000000.png", "000001.png"]


def test_the_python_calls_give_what_the_commands_do(command, model, images, tmp_path):
    command("sample", model, "--n", 3, "--nfe", 2, "--out", tmp_path / "x.npz")
    assert np.array_equal(fmengine.sample(model, n=3, nfe=2).x, samples(tmp_path / "x.npz"))
    printed = json.loads(command("likelihood", model, "--data", images, "--n", 2, "--tol", 0.01, "--json"))
    assert fmengine.likelihood(model, np.load(images)["images"], n=2, tol=0.01).bpd == printed["bpd"]
    report = fmengine.sweep(model, tmp_path / "sweep", n=2, solver="euler", nfe=2, reference_nfe=4)
    assert report == json.loads((tmp_path / "sweep" / "sweep.json").read_text())
    assert np.array_equal(
        fmengine.sample(fmengine.export(model, tmp_path / "e"), n=3, nfe=2), samples(tmp_path / "x.npz")
    )


def test_the_version_and_the_help_are_whole(command):
    assert command("--version") == f"fmengine {fmengine.__version__}\n"
    assert "...\n" not in command("--help").partition("Commands:")[2]


def test_fp32_is_never_tf32_and_leaves_the_process_alone(model):
    field, seen = fmengine.load(model, "cpu"), []
    field.network.head.register_full_backward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    fmengine.log_likelihood(field, torch.zeros(1, 3, 8, 8), solver="euler", nfe=1)
    fmengine.sample(model, n=1, nfe=1)
    assert seen == [False] and torch.backends.cudnn.allow_tf32


def test_sweep_of_two_runs_with_one_name(command, make_model, tmp_path):
    runs = make_model(), make_model("flow.method=fm-diffusion", "data.channels=1")
    command("sweep", *runs, "--out", tmp_path, "--n", 2, "--nfe", 4, "--nfe", 8, "--tol", 0.01, "--reference-nfe", 32)
    report = json.loads((tmp_path / "sweep.json").read_text())
    assert len(report["runs"]) == 2
    for name, run in report["runs"].items():
        coarse, fine = (point["mse"] for point in run["points"] if point["solver"] == "euler")
        assert fine < coarse / 2
        assert Image.open(tmp_path / f"strip-{name}.png").width > 100


def test_sweep_of_points_draws_the_plane(command, make_model, tmp_path):
    command("sweep", make_model(preset="checkerboard"), "--out", tmp_path, "--solver", "euler", "--reference-nfe", 32)
    assert {file.name for file in tmp_path.iterdir()} == {"sweep.json", "sweep.png", "plane-model.png"}


def test_a_fitted_solver_is_stored_used_and_exported(command, make_model, tmp_path):
    model = make_model()
    fit = ["--fit", "--fit-n", 4, "--nfe", 4, "--solver", "euler", "--reference-nfe", 32]
    command("sweep", model, "--out", tmp_path / "sweep", "--n", 2, *fit)
    euler, fitted = json.loads((tmp_path / "sweep" / "sweep.json").read_text())["runs"]["model"]["points"]
    assert fitted["mse"] < euler["mse"] / 2
    command("export", model, tmp_path / "export")
    assert "(fitted, 4 NFE" in command("sample", tmp_path / "export", "--n", 1, "--nfe", 4, "--out", tmp_path / "a.png")
    assert "(multistep, 5 NFE" in command("sample", model, "--n", 1, "--nfe", 5, "--out", tmp_path / "b.png")
    retrained = make_model(seed=1)  # to the same step
    (retrained / "solvers.json").write_text((model / "solvers.json").read_text())
    assert "(multistep, 4 NFE" in command("sample", retrained, "--n", 1, "--nfe", 4, "--out", tmp_path / "c.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nfe": [4, 200]}, "at most 64"),
        ({"nfe": [4, 5], "guidance": 2}, "Try 4 or 6"),
        ({"solver": "fitted"}, "Leave out --solver fitted"),
    ],
)
def test_a_fit_that_cannot_be_made_is_refused_before_any_solve(make_model, monkeypatch, options, message):
    monkeypatch.setattr("fmengine.ode.SolverFitter", None)
    with pytest.raises(fmengine.FmengineError, match=message):
        fmengine.sweep(make_model("model.num_classes=3"), fit=True, **options)


def test_a_solver_that_suits_only_its_own_samples_is_not_kept(as_trained, caplog):
    sampler = Sampler(as_trained(lambda x, t: torch.sin(3 * x + t[:, None]), preset="checkerboard"), Request())
    kept = []
    for count in (1, 128, 1):
        fit_and_store(sampler.field.folder, sampler, [6], count)
        kept.append([setting.fitted for setting in fitted_settings(sampler)])
    assert not kept[0] and kept[1] and kept[2] == kept[1] and caplog.text.count("--fit-n above 1,") == 2


def test_a_fit_takes_as_many_samples_as_asked_from_one_image_to_enlarge(as_trained):
    sizes = []
    field = as_trained(lambda x, t, small: sizes.append(len(x)) or -x, "model.low_resolution_size=4")
    fit_and_store(field.folder, Sampler(field, Request(conditions=np.zeros((1, 4, 4, 3), np.uint8))), [1], 7)
    assert sizes[0] == 7


def test_a_sweep_takes_numpys_numbers(make_model, tmp_path):
    options = {"n": 2, "solver": "euler", "fit": True, "reference_nfe": 4}
    report = fmengine.sweep(make_model(preset="checkerboard"), tmp_path, nfe=np.array([2, 2]), **options)
    assert [point["setting"] for point in report["runs"]["model"]["points"]] == ["euler at 2 NFE", "fitted at 2 NFE"]


def test_a_reference_is_solved_once_even_where_no_cache_can_be_written(as_trained, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FMENGINE_CACHE", str(tmp_path / "file"))
    calls = []
    sampler = Sampler(as_trained(lambda x, t: calls.append(t) or -x, preset="checkerboard"), Request())
    measure(sampler, [Setting.choose("euler", nfe) for nfe in (1, 2)], 4, reference_nfe=100)
    assert 100 < len(calls) < 200


def test_a_sweep_captures_no_graph_while_its_clock_runs(model, monkeypatch):
    events = []
    recorder = SimpleNamespace(warm_up=lambda work: work(), crowded=bool)
    recorder.capture = lambda work: events.append("capture") or work
    monkeypatch.setattr("fmengine.ode.graphs.recorder_for", lambda device: recorder)
    clock = SimpleNamespace(perf_counter=lambda: events.append("clock") or len(events))
    monkeypatch.setattr("fmengine.evaluation.sweep.time", clock)
    fmengine.sweep(model, n=3, batch_size=2, solver="euler", nfe=2, reference_nfe=2)
    assert "capture" in events and events[events.index("clock") :] == ["clock"] * 4


def test_a_sweep_does_not_time_the_first_call_at_a_batch_size(as_trained, monkeypatch):
    """With its references cached, a call that compiles would otherwise be the first solver's."""
    events = []
    sampler = Sampler(as_trained(lambda x, t: events.append(len(x)) or -x, preset="checkerboard"), Request(), 3)
    clock = SimpleNamespace(perf_counter=lambda: events.append("clock") or len(events))
    monkeypatch.setattr("fmengine.evaluation.sweep.time", clock)
    for _ in range(2):
        events.clear()
        measure(sampler, [Setting.choose("euler", 1)], 5, reference_nfe=2)
    assert {2, 3} <= {*events[: events.index("clock")]}


@pytest.mark.parametrize("slowest", [1.5, 4, 30, 1e4])
@pytest.mark.parametrize("runs", ["a", "ab"])
def test_every_axis_of_a_sweep_can_be_read(monkeypatch, runs, slowest):
    figures = []
    monkeypatch.setattr("fmengine.evaluation.plots.save", lambda figure, _: figures.append(figure))
    speeds = [("euler", 4, 800), ("euler", 8, 700), ("midpoint", 8, 800 / slowest)]
    points = [{"solver": name, "nfe": nfe, "mse": 1 / nfe, "images_per_second": speed} for name, nfe, speed in speeds]
    plot_sweeps({run: {"points": points} for run in runs}, None)
    for axes in figures[0].axes:
        low, high = axes.get_xlim()
        assert 2 <= sum(low <= tick <= high for tick in axes.get_xticks()) <= (8 if runs == "a" else 5)


def test_many_samples_of_one_condition_are_named_in_linear_time(as_trained, monkeypatch, tmp_path):
    field = as_trained(lambda x, t, cond: x, 'data.condition={"shape":[1,8,8]}')
    monkeypatch.setattr("fmengine.evaluation.runtime.load", lambda *_, **__: field)
    (given := tmp_path / "given").mkdir()
    for name in ("a.png", "a-2.png"):
        Image.new("L", (8, 8)).save(given / name)
    looks, exists = [], Path.exists
    monkeypatch.setattr(Path, "exists", lambda path: looks.append(path) or exists(path))
    fmengine.sample("run", tmp_path / "out", n=60, nfe=1, condition=given)
    assert len(list((tmp_path / "out").iterdir())) == 60 and len(looks) < 150


@pytest.mark.parametrize(
    "settings", [[], ["model.num_classes=3"], ["model.low_resolution_size=4"], ['data.condition={"shape":[1,8,8]}']]
)
def test_the_model_cards_example_runs(command, make_model, tmp_path, settings):
    command("export", make_model(*settings), tmp_path / "export")
    code = (tmp_path / "export" / "README.md").read_text().split("```python")[1].split("```")[0]
    names = {}
    exec(code.replace("path/to/this/folder", str(tmp_path / "export")), names)
    assert names["x"].shape == (4, 3, 8, 8) and names["x"].isfinite().all()


def test_two_ranks_give_one_ranks_results(command, model, images, tmp_path):
    def commands(out):
        sample = ["sample", model, "-n", 7, "--nfe", 4, "--out", out / "x.npz"]
        likelihood = ["likelihood", model, "--data", images, "--k", 4, "--tol", 0.01, "--json"]
        sweep = [
            "sweep",
            model,
            "--n",
            5,
            "--nfe",
            4,
            "--solver",
            "euler",
            "--reference-nfe",
            8,
            "--out",
            out / "sweep",
        ]
        return [[*map(str, words), "--batch-size", "2"] for words in (sample, likelihood, sweep)]

    script = tmp_path / "job.py"
    script.write_text(
        "from fmengine.cli import app\nfrom fmengine.ranks import joined\n"
        f"with joined():\n    for words in {commands(tmp_path / 'two')}:\n        app(words, standalone_mode=False)\n"
    )
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    job = subprocess.run([*launcher, script], capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    alone = [command(*words) for words in commands(tmp_path / "one")]
    assert np.array_equal(samples(tmp_path / "one" / "x.npz"), samples(tmp_path / "two" / "x.npz"))
    (together,) = (json.loads(line) for line in job.stdout.splitlines() if line.startswith("{"))
    assert together["bpd"] == pytest.approx(json.loads(alone[1])["bpd"], abs=1e-6)
    one, two = (
        json.loads((tmp_path / name / "sweep" / "sweep.json").read_text())["runs"]["model"] for name in ("one", "two")
    )
    assert one["points"][0]["mse"] == pytest.approx(two["points"][0]["mse"], rel=1e-3)


def test_plan_counts_the_papers_network(command):
    plan = json.loads(command("plan", "--config", "in128", "--json"))
    assert plan["parameters"] == 542_804_483
    assert 0.9 < plan["train_flops_per_image"] / (3 * 798.1e9) < 0.97
    assert plan["non_matmul_bytes_per_image"] <= 3e9
