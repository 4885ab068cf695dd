from dataclasses import asdict
from typing import Annotated

from typer import Option

from fmengine.cli.options import AsJson, Network, Overrides, build_network, say_result


def plan(
    config: Annotated[str, Option(metavar="FILE_OR_PRESET")],
    overrides: Overrides = None,
    network: Network = None,
    as_json: AsJson = False,
) -> None:
    """Count a run's parameters, FLOPs, memory and GPU-hours."""
    from fmengine.config import load_config

    chosen = load_config(config, overrides or [])

    from fmengine.training.plan import make_plan

    counted = make_plan(chosen, build_network(network))
    say_result(asdict(counted), str(counted), as_json)
