"""Students: their maths against closed forms, their training, and what the commands do with them."""

import json
import shutil

import jobs
import numpy as np
import pytest
import torch
from torch import nn

import fmengine
from fmengine import FmengineError
from fmengine.cli import main
from fmengine.config import FlowConfig
from fmengine.flow import Jumps, build_objective
from fmengine.flow.objectives import target
from fmengine.training import train
from fmengine.training.distill import student_config

QUICK = ["train.steps=4", "train.batch_size=8", "eval.held_out_images=4", "eval.grid_images=2", "eval.every=4"]
QUICK += ["distill.teacher_steps=2", "train.log_every=2"]
FLOWS = [FlowConfig(method=name) for name in ("fm-ot", "fm-diffusion", "score-matching", "ddpm", "fm-ve")]
FLOWS.append(FlowConfig(method="fm-custom", mu="sin(pi*t/2)", sigma="cos(pi*t/2)"))


def teacher_in(folder, *settings, network=jobs.UNET, **options):
    train(jobs.small(folder, "train.learning_rate=0.02", *settings, network=network), **options)
    return folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("distill") / "teacher", "model.num_classes=3")


@pytest.fixture(scope="module")
def student(teacher):
    flags = [word for setting in QUICK for word in ("--set", setting)]
    with pytest.raises(SystemExit) as stop:
        main(["distill", str(teacher), str(teacher.parent / "student"), "--guidance", "2", *flags])
    assert not stop.value.code
    return teacher.parent / "student"


@pytest.mark.parametrize("flow", FLOWS, ids=lambda flow: flow.method)
def test_a_jump_lands_on_the_path_that_the_network_points_along(flow):
    """A network that knows both ends of a sample's path must be carried along that path, whatever it predicts."""
    objective = build_objective(flow)
    jumps, path = Jumps(objective, 4), objective.path
    x0, x1 = torch.randn(2, 7, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    start, end = (path(jumps.knots[knots][:, None]) for knots in jumps.spans)
    times = []

    def network(x, t):
        """It is shown the start as if that lay at t, so it answers for the ends that differ by as much from there."""
        times.append(t)
        at, size = path(t[:, None]), start.alpha + start.sigma
        shift = (start.alpha / size - at.alpha / (at.alpha + at.sigma)) * (x1 - x0)
        return target(objective.prediction, at, x0 + shift, x1 + shift)

    landed = jumps.land(network, start.alpha * x1 + start.sigma * x0, torch.arange(7))
    torch.testing.assert_close(landed, end.alpha * x1 + end.sigma * x0, atol=1e-4, rtol=1e-4)
    assert times[0].sort().values.diff().min() > 0.005, "two jumps have the same name"
    assert jumps.knots[[0, -1]].tolist() == list(path.time_range)


def test_contrast_prefers_a_texture_in_the_wrong_place_to_none():
    """On a checkerboard of ±a, every pixel's gradient has the length √8·a."""
    jumps, whole = Jumps(build_objective(FlowConfig(sigma_min=0)), 1), torch.zeros(1, dtype=torch.int64)
    board = (-1.0) ** (torch.arange(4)[:, None] + torch.arange(6)).expand(1, 2, 4, 6)

    def loss(landed, end=board, contrast=3):
        return jumps.loss(lambda x, t: landed, torch.zeros_like(end), end, whole, None, contrast).item()

    assert (loss(-board, contrast=0), loss(0 * board, contrast=0)) == pytest.approx((4, 1))
    assert (loss(-board), loss(0 * board)) == pytest.approx((4, 1 + 3 * 8), rel=0.01)
    assert loss(0 * board[:, :, :1], board[:, :, :1]) == pytest.approx(1)


def test_every_route_joins_noise_to_data():
    jumps = Jumps(build_objective(FlowConfig()), 8)
    for nfe in range(1, 9):
        first, last = jumps.spans[:, jumps.route(nfe)].tolist()
        assert len(first) == nfe and [*first, 8] == [0, *last]


class Points(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 2))

    def forward(self, x, t):
        return self.layers(torch.cat([x, (t[:, None] * torch.tensor([2, 5, 9, 14])).cos()], dim=1))


def test_one_jump_of_an_own_network_ends_where_torchdiffeq_takes_the_teacher(tmp_path):
    from torchdiffeq import odeint

    torch.manual_seed(0)
    rows = torch.randn(2000, 2) @ torch.tensor([[1.0, 0.9], [0.0, 0.3]])
    settings = ["data.kind=table", f"output_dir={tmp_path / 'teacher'}", "train.steps=300"]
    quiet = ["eval.held_out_images=0", "eval.grid_images=0"]
    config = fmengine.load_config("checkerboard-fast", [*settings, *quiet, "train.learning_rate=0.02"])
    train(config, network=Points(), dataset=rows)
    fmengine.export(tmp_path / "teacher", tmp_path / "export")
    train(student_config(tmp_path / "export", tmp_path / "student", [*quiet, "train.steps=300"]), network=Points())

    teacher, student = (fmengine.load(tmp_path / name, "cpu", network=Points()) for name in ("teacher", "student"))
    x0, ends = torch.randn(256, 2), torch.tensor(teacher.time_range)
    exact = odeint(lambda t, x: teacher(x, t.expand(256)), x0, ends, method="rk4", options={"step_size": 0.01})[-1]
    euler = (fmengine.solve(teacher, x0, "euler", nfe=4).x - exact).norm()
    for nfe in (1, 2, 3, 4):
        assert (student.sample(x0, nfe) - exact).norm() < min(euler, 0.1 * exact.norm()), nfe


def test_resuming_is_exact_and_ranks_do_not_matter(teacher, tmp_path):
    def config(name, *more):
        return student_config(teacher, tmp_path / name, [*QUICK, "distill.reuse=2", "distill.pool=2", *more])

    jobs.run(1, jobs.train_each, config("whole", "train.steps=6"))
    jobs.run(1, jobs.train_until, config("resumed", "train.steps=6"), 3)  # half way through a pool's second turn
    jobs.run(1, jobs.train_each, student_config(teacher, tmp_path / "resumed"))
    jobs.assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    jobs.run(2, jobs.train_each, config("split", "train.steps=6", "train.micro_batch_size=2", jobs.stage(3)))
    losses = ([row["loss"] for row in jobs.rows(tmp_path / name)] for name in ("split", "whole"))
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_a_student_samples_as_its_field_does_and_so_does_its_export(student, tmp_path):
    field, export = fmengine.load(student, "cpu"), fmengine.export(student, tmp_path / "export")
    x0 = fmengine.rng.normal(fmengine.rng.keys(0, "sample", 0, torch.arange(6)), (3, 4, 4))
    for nfe, asked in ((1, 1), (3, 3), (4, None)):
        drawn = fmengine.sample(export, n=6, nfe=asked, precision="fp32")
        expected = field.space.decode(field.sample(x0, nfe, torch.arange(6) % 3)).numpy()
        assert (drawn.solver, drawn.nfe) == ("student", nfe) and np.abs(drawn.x.astype(int) - expected).max() <= 1
    assert str(student.parent) not in (export / "config.json").read_text()
    usage = (export / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(usage.replace("path/to/this/folder", str(export)), names := {})
    assert names["samples"].shape == (4, 4, 4, 3)


def test_a_sweep_measures_a_student_against_its_guided_teacher(teacher, student, tmp_path):
    options = {"n": 3, "nfe": [4], "solver": "euler", "reference_nfe": 40, "precision": "fp32"}
    both = fmengine.sweep([teacher, student], tmp_path / "sweep", guidance=2, **options)["runs"]
    assert both["student"]["teacher"] == "teacher" and [one["nfe"] for one in both["student"]["points"]] == [1, 2, 4]
    assert {file.name for file in (tmp_path / "sweep").iterdir()} == {"sweep.json", "sweep.png", "strip-teacher.png"}

    field, labels = fmengine.load(teacher, "cpu"), torch.arange(3)
    x0 = fmengine.rng.normal(fmengine.rng.keys(0, "sample", 0, labels), (3, 4, 4))
    exact = fmengine.solve(lambda x, t: 2 * field(x, t, labels) - field(x, t), x0, "rk4", nfe=40).x
    error = (fmengine.load(student, "cpu").sample(x0, 1, labels) - exact).square().mean().item()
    (alone,) = fmengine.sweep(student, **options)["runs"].values()
    assert [run["points"][0]["mse"] for run in (alone, both["student"])] == pytest.approx([error] * 2, rel=0.02)

    exports = [fmengine.export(run, tmp_path / run.name) for run in (teacher, student)]
    with pytest.raises(FmengineError, match="sweep TEACHER STUDENT"):
        fmengine.sweep(exports[1], **options)
    assert fmengine.sweep(exports, **options)["runs"]["student"]["points"][0]["mse"] == alone["points"][0]["mse"]


def test_what_a_student_cannot_do_is_refused(teacher, student, tmp_path):
    field, images, x = fmengine.load(student, "cpu"), teacher.parent / "images.npz", torch.zeros(1, 3, 4, 4)
    label = torch.zeros(1, dtype=torch.int64)
    refusals = [
        ("no velocity", lambda: fmengine.solve(field, x, "euler", nfe=1, cond=label)),
        ("no velocity", lambda: fmengine.log_likelihood(field, x, cond=label)),
        ("no velocity", lambda: fmengine.likelihood(student, images)),
        ("no velocity", lambda: fmengine.sample(student, log_prob=True)),
        ("no velocity", lambda: fmengine.sample(teacher, guide=student, guidance=2)),
        ("no velocity", lambda: fmengine.sweep(student, fit=True)),
        ("no velocity", lambda: fmengine.export(student, tmp_path / "out", "diffusers")),
        ("no velocity", lambda: train(jobs.small(tmp_path / "out", f"train.init_from={student}"))),
        ("no velocity", lambda: fmengine.distill(student, tmp_path / "out")),
        ("takes only --nfe", lambda: fmengine.sample(student, solver="dopri5")),
        ("takes only --nfe", lambda: fmengine.sample(student, solver="fitted", nfe=2)),
        ("takes only --nfe", lambda: fmengine.sample(student, tol=1e-3)),
        ("at most 4", lambda: fmengine.sample(student, nfe=5)),
        ("guidance 2", lambda: fmengine.sample(student, guidance=3)),
        ("label", lambda: field.sample(x)),
        ("not a student", lambda: fmengine.distill(teacher, teacher)),
        ("distill.guidance was 2", lambda: fmengine.distill(teacher, student, guidance=3)),
        ("its teacher's", lambda: fmengine.distill(teacher, tmp_path / "out", overrides=["model.blocks=2"])),
        ("Leave out --condition", lambda: fmengine.distill(teacher, tmp_path / "out", condition=images)),
        ("must be a path", lambda: fmengine.distill(teacher, tmp_path / "out", condition=np.zeros((99, 2)))),
        ("its own loss", lambda: train(student_config(teacher, tmp_path / "out"), loss=print)),
    ]
    for message, attempt in refusals:
        with pytest.raises(FmengineError, match=message):
            attempt()
    assert not (tmp_path / "out").exists()


def test_a_teacher_that_trains_on_is_still_found_and_not_mistaken(tmp_path):
    teacher = teacher_in(tmp_path / "teacher", network=jobs.MLP)
    student = fmengine.distill(teacher, tmp_path / "student", overrides=QUICK)
    before = fmengine.sweep(student, n=4, reference_nfe=8)["runs"]["student"]["points"][0]["mse"]
    teacher_in(teacher, "train.steps=8", network=jobs.MLP)
    assert fmengine.sweep(student, n=4, reference_nfe=8)["runs"]["student"]["points"][0]["mse"] == before
    with pytest.raises(FmengineError, match="other weights"):
        fmengine.distill(teacher, student, overrides=["train.steps=6"])


def test_guidance_by_a_worse_model_is_folded_in(tmp_path):
    teacher = teacher_in(tmp_path / "teacher", "train.milestones=[1]", network=jobs.MLP)
    guide, still = teacher / "checkpoints" / "step-00000001", [*QUICK, "train.learning_rate=1e-8"]
    runs = [
        fmengine.distill(teacher, tmp_path / name, overrides=still, **options)
        for name, options in {"plain": {}, "guided": {"guide": guide, "guidance": 3}}.items()
    ]
    assert jobs.rows(runs[0])[-1]["held_out_loss"] != pytest.approx(jobs.rows(runs[1])[-1]["held_out_loss"], rel=0.01)
    plain, guided = (run["points"][0]["mse"] for run in fmengine.sweep(runs, n=4, reference_nfe=8)["runs"].values())
    assert plain != pytest.approx(guided, rel=0.01)


@pytest.mark.parametrize("kind", ["vectors", "super-resolution"])
def test_conditions_are_read_from_the_runs_files_or_asked_for(tmp_path, kind):
    np.save(given := tmp_path / "given.npy", np.random.default_rng(0).normal(size=(21, 2)))
    setting, flag, source = {
        "vectors": (f"data.condition_path={given}", "condition", given),
        "super-resolution": ("model.low_resolution_size=2", "data", tmp_path / "images.npz"),
    }[kind]
    export = fmengine.export(teacher_in(tmp_path / "teacher", setting), tmp_path / "export")
    with pytest.raises(FmengineError, match=f"--{flag}"):
        fmengine.distill(export, tmp_path / "a", overrides=QUICK)
    moved = shutil.copy(source, tmp_path / f"moved{source.suffix}")
    if kind == "super-resolution":
        with pytest.raises(FmengineError, match="with --data"):
            fmengine.distill(export, tmp_path / "a", overrides=QUICK, condition=moved)
    fmengine.distill(export, tmp_path / "a", overrides=QUICK, **{flag: moved})
    fmengine.distill(tmp_path / "teacher", tmp_path / "b", overrides=QUICK)
    jobs.assert_same_run(tmp_path / "a", tmp_path / "b")
    asked = {"condition" if kind == "vectors" else "originals": source}
    assert fmengine.sample(tmp_path / "a", n=2, nfe=1, **asked).x.shape == (2, 4, 4, 3)
    assert json.loads((tmp_path / "a" / "config.json").read_text())["distill"]["teacher"] == str(export)
