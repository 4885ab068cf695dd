from dataclasses import asdict
from typing import Annotated, Literal

from typer import Option

from fmengine.cli import options
from fmengine.errors import FmengineError


def likelihood(
    run: options.Run,
    data: Annotated[str | None, Option(help="The images to score. The checkerboard brings its own points.")] = None,
    n: Annotated[int | None, Option(*options.COUNT_FLAGS, min=1, help="Score a random subset of this size.")] = None,
    k: Annotated[int, Option(min=1, help="Dequantisation draws an image.")] = 1,
    trace: Annotated[Literal["hutchinson", "exact"] | None, Option(help="By default exact for points only.")] = None,
    probes: Annotated[int, Option(min=1, help="Hutchinson probes a solve.")] = 1,
    tol: float = 1e-5,
    seed: options.Seed = 0,
    precision: options.Precision = "auto",
    kernels: options.Kernels = "auto",
    batch_size: options.BatchSize = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure bits per dimension."""
    from fmengine.data import Checkerboard, open_dataset
    from fmengine.evaluation.likelihood import measure_bpd
    from fmengine.evaluation.runtime import open_field
    from fmengine.ranks import joined

    with joined():
        field, precision_used = open_field(run, precision, tol, kernels, "likelihood")
        trained_on = field.config.data
        if trained_on.kind == "checkerboard" and (data not in (None, "checkerboard") or k > 1):
            raise FmengineError("A checkerboard model is scored on held-out points. Leave out --data and --k.")
        if trained_on.kind == "images" and data is None:
            raise FmengineError("Name the images to score with --data.")
        if data and trained_on.kind == "images":
            dataset = open_dataset(data, trained_on.image_size, trained_on.channels, held_out=True)
        else:
            dataset, n = Checkerboard(), n or 4096
        result = measure_bpd(field, dataset, n, k, trace, probes, tol, seed, batch_size)
    options.say_result(asdict(result) | {"precision": precision_used}, f"{result}, {precision_used}", as_json)
    options.raise_if_failed(result.failed, "images")
