"""The commands. Each parses, calls the library and prints; each imports what it needs only when it runs."""

import ctypes
import io
import logging
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import fmengine
from fmengine.cli import demo, distill, export, imports, likelihood, plan, prepare, sample, score, sweep, train
from fmengine.errors import FmengineError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

app = typer.Typer(
    help="Train, sample and score Flow Matching image models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    plan.plan,
    prepare.prepare,
    train.train,
    distill.distill,
    sample.sample,
    likelihood.likelihood,
    score.score,
    sweep.sweep,
    export.export,
):
    app.command()(command)
app.command("import")(imports.import_model)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fmengine {fmengine.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    # DeepSpeed's launcher adds this flag; the rank is in the environment too.
    words = [
        word for word in (sys.argv[1:] if arguments is None else arguments) if not word.startswith("--local_rank=")
    ]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be UTF-8
    logging.basicConfig(format="%(message)s")
    _keep_freed_memory()
    try:
        app(words, prog_name="fmengine")
    except FmengineError as error:
        _fail(str(error), getattr(error, "exit_code", 1))
    except OSError as error:
        _fail(
            f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}. Put that right and run again."
        )
    except (RuntimeError, MemoryError) as error:
        if type(error).__name__ == "OutOfMemoryError":
            _fail("The GPU ran out of memory. Give a smaller --batch-size.")
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            _fail("The machine ran out of memory. Ask for smaller images, a smaller network or a smaller batch.")
        raise


def _keep_freed_memory() -> None:
    """Or glibc returns a CPU's activations after every evaluation, and faulting them in again takes a fifth of it."""
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def _fail(message: str, code: int = 1) -> NoReturn:
    print(f"fmengine: {message}", file=sys.stderr)
    sys.exit(code)
