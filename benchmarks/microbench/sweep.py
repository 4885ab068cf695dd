"""Fill a tuning table: time each candidate launch setting, then race the tuned attention against PyTorch's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor
from triton.errors import TritonError

from fmkernels.attention import race_problem
from fmkernels.tuning import Table, trying
from microbench.cases import DTYPE, Case
from microbench.measure import device_seconds, relative_error
from microbench.shapes import Shape

WORTH_CHANGING = 0.97  # a gain of under 3% may be noise
SAME_RESULT = 0.02  # other tiles add in another order, which moves bfloat16 results a little


def best_settings(
    step: Callable[[], Sequence[Tensor]], table: Table, entry: str, candidates: Iterable[Any]
) -> dict[str, Any] | None:
    """The fastest candidate for one entry that reproduces the default's results; None if the default is as fast."""
    others = {name: settings for name, settings in table.settings.items() if name != entry}
    with trying(Table(others)):
        expected, best_seconds, best = step(), WORTH_CHANGING * device_seconds(step), None
    for candidate in map(asdict, candidates):
        with trying(Table(others | {entry: candidate})):
            try:
                error = relative_error(step(), expected)
            except TritonError:  # too large for this GPU's shared memory
                continue
            if error < SAME_RESULT and (seconds := device_seconds(step)) < best_seconds:
                best_seconds, best = seconds, candidate
    return best


def tune(case: Case, table: Table, done: set[str]) -> None:
    """Update the table's entries for all that this case launches, but for those that an earlier case settled."""
    with trying(table) as trial:
        step = case.step(case.ours)
        step()
    for entry, (tunable, problem) in trial.asked.items():
        if entry not in done:
            done.add(entry)
            best = best_settings(step, table, entry, tunable.candidates(*problem))
            table.settings.pop(entry, None)
            if best:
                table.settings[entry] = best


def race_attention(shape: Shape, case: Case, table: Table) -> None:
    """Note in the table where `auto` should leave this shape to SDPA: in training, in sampling, or both."""
    contenders = case.ours, case.baselines["sdpa"]
    for with_backward in (False, True):
        with trying(table):
            runs = (case.step(each) if with_backward else partial(each, case.inputs[0].detach()) for each in contenders)
            ours, library = map(device_seconds, runs)
        problem = race_problem(shape.tokens, shape.detail, DTYPE, with_backward)
        others = [won for won in table.library_wins.get("attention", []) if tuple(won) != problem]
        table.library_wins["attention"] = [*others, problem] if library < WORTH_CHANGING * ours else others
