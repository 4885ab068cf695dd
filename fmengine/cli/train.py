from typing import Annotated

from typer import Option

from fmengine.cli import options
from fmengine.errors import FmengineError


def train(
    config: Annotated[str | None, Option(metavar="FILE_OR_PRESET")] = None,
    data: Annotated[str | None, Option(help="Your data. Without --config, a network and recipe are chosen.")] = None,
    size: options.Size = None,
    overrides: options.Overrides = None,
    network: options.Network = None,
) -> None:
    """Train a model. The same command again resumes it."""
    from fmengine.config import load_config

    given = {"data.path": data, "data.image_size": size}
    settings = [*(f"{key}={value}" for key, value in given.items() if value is not None), *(overrides or [])]
    if config is not None:
        chosen = load_config(config, settings)
    elif data is not None:
        from fmengine.training.recipe import recipe_for

        chosen = recipe_for(settings, own=network is not None)
    else:
        raise FmengineError("Give --config FILE_OR_PRESET, or --data PATH.")

    import torch

    from fmengine.api import fit
    from fmengine.training.plan import make_plan

    module = options.build_network(network, chosen.seed)
    if config is None and module is None and torch.cuda.is_available():  # its hours are a GPU's
        options.say(str(make_plan(chosen)))
    fit(chosen, module)
