"""Few-step solvers fitted to one model, and kept with it in solvers.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fmengine import ode
from fmengine.errors import FmengineError
from fmengine.evaluation.progress import progress_bar
from fmengine.evaluation.sampling import Sampler, Solver
from fmengine.files import replacing
from fmengine.ranks import Ranks

FILE = "solvers.json"
DEFAULT_NFE = 10


class _Fitted(BaseModel):
    step: int
    guidance: tuple[float, float, float] | None
    """Scale and interval. With `step`, this says which field the solver is for."""
    nfe: int
    solver: dict[str, Any]


class _Stored(BaseModel):
    format_version: Literal[1] = 1
    solvers: list[_Fitted] = []


def fit_and_store(run: str, sampler: Sampler, nfes: Sequence[int], count: int) -> None:
    """Fit on noise that no seed of `sample` or `sweep` gives, so that their errors are held-out ones."""
    if not Path(run).is_dir():
        raise FmengineError(f"--fit stores its result with the model. Download {run} and give its folder.")

    def fit() -> None:
        purpose, stored = _purpose(sampler), _read(sampler)
        start = sampler.start(range(sampler.available(count)), stream="fit")
        with progress_bar("Fitting") as update:
            fitter = ode.SolverFitter(
                sampler.velocity, start.x0, start.cond, sampler.batch_size, lambda done: update(done, len(start.x0))
            )
        kept = [one for one in stored.solvers if (one.step, one.guidance) != purpose or one.nfe not in nfes]
        new = [_Fitted(step=purpose[0], guidance=purpose[1], nfe=nfe, solver=fitter.fit(nfe)) for nfe in set(nfes)]
        with replacing(Path(run) / FILE) as draft:
            draft.write_text(_Stored(solvers=sorted(kept + new, key=lambda one: one.nfe)).model_dump_json())

    Ranks.connected().on_first_rank(fit)


def stored_solvers(sampler: Sampler) -> list[Solver]:
    """Those fitted to these very weights and this guidance."""
    matching = [one for one in _read(sampler).solvers if (one.step, one.guidance) == _purpose(sampler)]
    return [Solver("fitted", one.nfe, None, fitted=one.solver) for one in matching]


def fitted_solver(sampler: Sampler, nfe: int | None, required: bool) -> Solver | None:
    solver = next((one for one in stored_solvers(sampler) if one.nfe == nfe), None)
    if required and not solver:
        raise FmengineError(
            "The model has no solver fitted to its weights at this --nfe and --guidance. Run `fmengine sweep --fit`."
        )
    return solver


def _purpose(sampler: Sampler) -> tuple[int, tuple[float, float, float] | None]:
    request = sampler.request
    return sampler.field.step, None if request.guidance == 1 else (request.guidance, *request.guidance_interval)


def _read(sampler: Sampler) -> _Stored:
    file = sampler.field.folder / FILE
    try:
        return _Stored.model_validate_json(file.read_bytes()) if file.is_file() else _Stored()
    except ValidationError:
        raise FmengineError(f"{file} is damaged or from a newer fmengine. Delete it and fit again.") from None
