from pathlib import Path
from typing import Annotated

from typer import Option

import fmengine
from fmengine.cli.likelihood import likelihood
from fmengine.cli.options import Overrides
from fmengine.cli.sample import sample
from fmengine.cli.sweep import sweep
from fmengine.cli.train import train
from fmengine.errors import FmengineError

_STUDENT_STEPS = 256


def demo(out: Annotated[Path, Option(help="The run folder.")] = Path("runs/demo"), overrides: Overrides = None) -> None:
    """Train on digits and sample them, with no GPU or download."""
    from fmengine.data.digits import write_digits
    from fmengine.store import RunFolder

    if not RunFolder(out).exists and any(
        (out / name).exists() for name in ("samples.png", "one-step.png", "student", "sweep")
    ):
        raise FmengineError(f"{out} holds files that the demo would replace. Choose another --out.")
    digits, held_out = write_digits()
    paths = [f"output_dir={out}", f"data.path={digits}", f"data.held_out_path={held_out}"]
    train("digits", overrides=[*(overrides or []), *paths])
    sample(str(out), out / "samples.png", n=100, nfe=20, guidance=2.0, overwrite=True)
    likelihood(str(out), str(held_out), n=16, tol=1e-3)
    student = fmengine.distill(out, _student_folder(out), guidance=2.0, overrides=_student_settings(out))
    solvers = ["euler", "midpoint", "multistep"]
    sweep(
        [str(out), str(student)],
        out / "sweep",
        n=8,
        solver=solvers,
        nfe=[4, 8, 16, 32],
        error=1e-3,
        reference_nfe=100,
        guidance=[2.0],
        overwrite=True,
    )
    sample(str(student), out / "one-step.png", n=100, nfe=1, overwrite=True)
    print(
        f"Look at {out / 'samples.png'}, {out / 'loss.png'}, {out / 'sweep' / 'sweep.png'} and {out / 'one-step.png'}."
    )


def _student_folder(teacher: Path) -> Path:
    """A teacher that has trained on since the last demo gets a new student, and the earlier one is kept."""
    from fmengine.store import read_model

    model, earlier = read_model(teacher), teacher / "student" / "config.json"
    is_outdated = earlier.is_file() and fmengine.load_config(earlier).distill.teacher_checksum != model.checksum
    return teacher / (f"student-{model.step}" if is_outdated else "student")


def _student_settings(teacher: Path) -> list[str]:
    """A short lesson, and shorter still for a teacher that was cut short."""
    train = fmengine.load_config(teacher / "config.json").train
    steps = min(train.steps, _STUDENT_STEPS)
    sizes = [f"train.steps={steps}", f"train.warmup_steps={steps // 30}", f"train.batch_size={train.batch_size}"]
    return [*sizes, "distill.teacher_steps=8", "distill.pool=16", "eval.grid_images=0", "train.log_every=50"]
