from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from fmengine.cli.options import Run


def export(
    run: Run,
    out: Path,
    kind: Annotated[Literal["fmengine", "diffusers"], Option("--format")] = "fmengine",
) -> None:
    """Write the EMA weights, the config and a model card, for sharing."""
    from fmengine.api import export as write

    write(run, out, kind)
    print(f"Wrote {out}.")
