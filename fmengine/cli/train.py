from typing import Annotated

from typer import Option

from fmengine.cli.options import Overrides, say
from fmengine.errors import FmengineError


def train(
    config: Annotated[str | None, Option(metavar="FILE_OR_PRESET")] = None,
    data: Annotated[
        str | None, Option(help="Your images. Without --config, a network and recipe are chosen for them.")
    ] = None,
    size: Annotated[int | None, Option(min=1, help="The side to train at, in pixels.")] = None,
    overrides: Overrides = None,
) -> None:
    """Train a model. The same command again resumes it."""
    from fmengine.config import load_config

    settings = [
        f"{key}={value}" for key, value in (("data.path", data), ("data.image_size", size)) if value is not None
    ]
    settings += overrides or []
    if config is not None:
        chosen = load_config(config, settings)
    elif data is not None:
        from fmengine.training.plan import make_plan
        from fmengine.training.recipe import recipe_for

        chosen = load_config(recipe_for(data, size), settings)
        say(str(make_plan(chosen)))
    else:
        raise FmengineError("Give --config FILE_OR_PRESET, or --data FOLDER --size N.")

    from fmengine.api import fit

    fit(chosen)
