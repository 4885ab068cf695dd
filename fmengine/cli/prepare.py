from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fmengine.cli.options import Overwrite


def prepare(
    source: Annotated[str, Argument(help="An image folder, an array file or an archive of batches.")],
    out: Path,
    size: Annotated[int, Option(min=1, help="Side in pixels.")],
    channels: Annotated[int | None, Option(help="1 for greyscale; 3 by default.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Decode, crop and resize images once, into arrays. The same command again resumes."""
    from fmengine import data
    from fmengine.evaluation.progress import progress_bar

    with progress_bar("Preparing") as update:
        prepared = data.prepare(source, out, size, channels, overwrite, update)
    print(prepared)
