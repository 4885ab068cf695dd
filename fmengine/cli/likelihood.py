from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import fmengine
from fmengine.cli import options


def likelihood(
    run: options.Run,
    data: Annotated[str | None, Option(help="The data to score. The checkerboard brings its own points.")] = None,
    condition: options.Condition = None,
    out: Annotated[Path | None, Option(metavar="X.csv", help="Also write a row for each sample.")] = None,
    n: Annotated[int | None, Option(*options.COUNT_FLAGS, min=1, help="Score a random subset of this size.")] = None,
    k: Annotated[int, Option(min=1, help="Dequantisation draws an image.")] = 1,
    trace: Annotated[Literal["hutchinson", "exact"] | None, Option(help="By default exact up to 8 dimensions.")] = None,
    probes: Annotated[int | None, Option(min=1, help="Hutchinson probes a solve: 1, or 4 with --out.")] = None,
    tol: Annotated[float | None, Option(help="By default 1e-4, if a few samples agree with 1e-5.")] = None,
    seed: options.Seed = 0,
    precision: options.Precision = "auto",
    kernels: options.Kernels = "auto",
    batch_size: options.BatchSize = None,
    overwrite: options.Overwrite = False,
    network: options.Network = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure bits per dimension and log-density."""
    result = fmengine.likelihood(**options.with_network(locals()))
    options.say_result(asdict(result), str(result), as_json)
    options.raise_if_failed(result.failed, "samples")
