from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fmengine
from fmengine.cli import options


def distill(
    run: options.Run,
    out: Annotated[Path, Argument(help="The student's run folder.")],
    data: Annotated[str | None, Option(help="For super-resolution: images to shrink. By default the run's.")] = None,
    condition: Annotated[
        str | None, Option(help="The vectors or images to condition on. By default the run's.")
    ] = None,
    guide: options.Guide = None,
    guidance: Annotated[float | None, Option(help="Fold in guidance of this weight.")] = None,
    guidance_interval: Annotated[tuple[float, float] | None, Option(help="The times between which it applies.")] = None,
    overrides: options.Overrides = None,
    network: options.Network = None,
) -> None:
    """Teach a model to sample in 1 to 4 evaluations."""
    fmengine.distill(**options.with_network(locals()))
    options.say(f"Sample the student with: fmengine sample {out} --nfe 1 --out samples.png")
