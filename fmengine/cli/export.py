from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import fmengine
from fmengine.cli.options import Network, Run, build_network


def export(
    run: Run,
    out: Path,
    kind: Annotated[Literal["fmengine", "diffusers"], Option("--format")] = "fmengine",
    network: Network = None,
) -> None:
    """Write the EMA weights and a model card, for sharing."""
    fmengine.export(run, out, kind, network=build_network(network), network_name=network)
    print(f"Wrote {out}.")
