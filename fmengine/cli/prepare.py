from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from fmengine.cli.options import IgnoreProfiles, Overwrite, Size, say


def prepare(
    source: Annotated[str, Argument(help="A folder, an array file or an archive.")],
    out: Path,
    size: Size = None,
    channels: Annotated[int | None, Option(help="1 for greyscale; 3 by default.")] = None,
    axes: Annotated[Literal["HWC", "CHW", "HW"] | None, Option(help="An array's order, if it is unclear.")] = None,
    encoder: Annotated[
        str | None,
        Option(metavar="VAE", help="Store the latents of this diffusers VAE: a Hugging Face id or a folder."),
    ] = None,
    ignore_profiles: IgnoreProfiles = False,
    overwrite: Overwrite = False,
) -> None:
    """Decode and resize images once, into pixels or latents."""
    from fmengine import data
    from fmengine.config import data_settings
    from fmengine.progress import progress_bar
    from fmengine.ranks import Ranks

    sides = data_settings([f"data.image_size={size}"]).image_size if size else None
    with progress_bar("Preparing" if Ranks.from_environment().is_first else None) as update:
        prepared = data.prepare(
            source, out, sides, channels, overwrite, update, "ignore" if ignore_profiles else "convert", axes, encoder
        )
    say(str(prepared))
