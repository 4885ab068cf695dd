"""Arguments and output that several commands share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from fmengine.errors import FmengineError

# torchrun and deepspeed take --n for an abbreviation of their own options, wherever it stands.
COUNT_FLAGS = ("--n", "-n")

Run = Annotated[str, Argument(help="A run folder, a checkpoint, an export or a Hugging Face id.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a config key; repeatable.")]
Seed = Annotated[int, Option(min=0)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
BatchSize = Annotated[int | None, Option(min=1, help="Samples that a device holds at once.")]
Precision = Annotated[
    Literal["auto", "fp32", "fp16", "bf16", "fp8"],
    Option(help="The network's. auto is fp16 on a GPU where --tol allows, and otherwise fp32."),
]
Kernels = Annotated[Literal["auto", "reference"], Option(help="reference runs the network without Triton.")]
Guidance = Annotated[float, Option(help="Classifier-free guidance scale; 1 is none.")]
GuidanceInterval = Annotated[tuple[float, float], Option(help="The times between which guidance applies.")]
Images = Annotated[Path | None, Option(help="Super-resolution: the small images to enlarge.")]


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
