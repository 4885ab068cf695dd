"""Arguments and output that several commands share."""

import json
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from fmengine.errors import FmengineError

if TYPE_CHECKING:
    from torch import nn

# torchrun and deepspeed take --n for an abbreviation of their own options, wherever it stands.
COUNT_FLAGS = ("--n", "-n")

Run = Annotated[str, Argument(help="A run folder, a checkpoint, an export or a Hugging Face id.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a config key; repeatable.")]
Seed = Annotated[int, Option(min=0)]
Size = Annotated[str | None, Option(metavar="N|HxW", help="Crop and resize to this many pixels.")]
Network = Annotated[
    str | None, Option(metavar="MODULE:CALLABLE", help="Your own network: what builds it, in a module or a .py file.")
]
IgnoreProfiles = Annotated[
    bool, Option("--ignore-profiles", help="Do not convert colour profiles to sRGB, as in the paper's presets.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
BatchSize = Annotated[int | None, Option(min=1, help="Samples that a device holds at once.")]
Precision = Annotated[
    Literal["auto", "fp32", "fp16", "bf16", "fp8"],
    Option(help="The network's. auto is fp16 on a GPU where --tol allows, and otherwise fp32."),
]
Kernels = Annotated[Literal["auto", "reference"], Option(help="reference runs without Triton.")]
Guidance = Annotated[float, Option(help="The weight of guidance, by --guide or else by the condition; 1 is none.")]
Guide = Annotated[
    str | None, Option(metavar="RUN", help="A worse model to guide by. The run's own folder is its early checkpoint.")
]
GuidanceInterval = Annotated[tuple[float, float], Option(help="The times between which guidance applies.")]
Condition = Annotated[
    str | None, Option("--condition", "--images", help="The vectors or images to condition on, or to enlarge.")
]


def build_network(name: str | None, seed: int = 0) -> "nn.Module | None":
    """The one place where a user's code is run, and only on their own word."""
    if name is None:
        return None
    import torch

    module, colon, attribute = name.rpartition(":")
    if not (colon and module and attribute):
        raise FmengineError(f"--network takes MODULE:CALLABLE, such as my_model:Network, not {name!r}.")
    is_file = module.endswith(".py")
    sys.path.insert(0, str(Path(module).absolute().parent if is_file else Path.cwd()))
    try:
        build = runpy.run_path(module)[attribute] if is_file else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, KeyError, ValueError) as error:
        raise FmengineError(f"--network {name} cannot be found: {type(error).__name__}: {error}") from None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # so that the same command trains the same run
        try:
            network = build()
        except TypeError as error:
            raise FmengineError(f"--network {name} must be callable with no arguments: {error}") from None
    if not isinstance(network, torch.nn.Module):
        raise FmengineError(f"--network {name} must give a torch.nn.Module, not a {type(network).__name__}.")
    return network


def with_network(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as its Python function takes them."""
    passed = {name: value for name, value in arguments.items() if name != "as_json"}
    return passed | {"network": build_network(arguments["network"])}


def say(text: str) -> None:
    """Once for the whole job."""
    from fmengine.ranks import Ranks

    if Ranks.from_environment().is_first:
        print(text, flush=True)


def say_result(values: dict[str, Any], text: str, as_json: bool) -> None:
    say(json.dumps(values) if as_json else text)


def raise_if_failed(failed: Sequence[int], what: str) -> None:
    """After the result is out: it stands, but no script should take it for a complete one."""
    if failed:
        shown = ", ".join(map(str, failed[:10])) + (", ..." if len(failed) > 10 else "")
        raise FmengineError(
            f"{len(failed)} {what} went non-finite or ran out of steps, and were left out (numbers {shown}). "
            "Try --precision fp32."
        )
