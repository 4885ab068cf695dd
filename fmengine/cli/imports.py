from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import fmengine
from fmengine.cli.options import Overrides


def import_model(
    source: Annotated[
        str, Argument(help="A diffusers folder or Hugging Face id, or a checkpoint of torchcfm or flow_matching.")
    ],
    out: Path,
    size: Annotated[str | None, Option(metavar="N|HxW", help="The size of its images, if not recorded.")] = None,
    attention_order: Annotated[
        Literal["legacy", "new"] | None, Option(help="new if an ADM U-Net has use_new_attention_order.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Make an export of a model that was trained elsewhere."""
    settings = [*[f"data.image_size={size}"] * bool(size), *(overrides or [])]
    imported = fmengine.import_model(source, out, settings, attention_order=attention_order)
    print(*imported.notes, f"Wrote {out}. Try: fmengine sample {out} --nfe 10", sep="\n")
