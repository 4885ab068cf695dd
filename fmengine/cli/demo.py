from pathlib import Path
from typing import Annotated

from typer import Option

from fmengine.cli.likelihood import likelihood
from fmengine.cli.options import Overrides
from fmengine.cli.sample import sample
from fmengine.cli.sweep import sweep
from fmengine.cli.train import train
from fmengine.errors import FmengineError


def demo(out: Annotated[Path, Option(help="The run folder.")] = Path("runs/demo"), overrides: Overrides = None) -> None:
    """Train on digits and sample them, with no GPU or download."""
    from fmengine.data.digits import write_digits
    from fmengine.store import RunFolder

    if not RunFolder(out).exists and any((out / name).exists() for name in ("samples.png", "sweep")):
        raise FmengineError(f"{out} holds files that the demo would replace. Choose another --out.")
    digits, held_out = write_digits()
    paths = [f"output_dir={out}", f"data.path={digits}", f"data.held_out_path={held_out}"]
    train("digits", overrides=[*(overrides or []), *paths])
    sample(str(out), out / "samples.png", n=100, nfe=20, guidance=2.0, overwrite=True)
    likelihood(str(out), str(held_out), n=16, tol=1e-3)
    solvers = ["euler", "midpoint", "multistep"]
    sweep(
        [str(out)],
        out / "sweep",
        n=8,
        solver=solvers,
        nfe=[4, 8, 16, 32],
        error=1e-3,
        reference_nfe=200,
        overwrite=True,
    )
    print(f"Look at {out / 'samples.png'}, {out / 'loss.png'} and {out / 'sweep' / 'sweep.png'}.")
