"""Few-step solvers fitted to one model, and kept with it in solvers.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fmengine import ode
from fmengine.errors import FmengineError
from fmengine.evaluation.sampler import Sampler, Setting
from fmengine.files import replacing
from fmengine.progress import progress_bar
from fmengine.ranks import Ranks
from fmengine.store.models import SOLVERS_FILE

DEFAULT_NFE = 10
MOST_FITTED_SAMPLES = 100_000


class _Fitted(BaseModel):
    step: int
    weights: str | None = None
    """Their checksum. Version 1 stored only the step."""
    guidance: tuple[float, float, float] | None
    """Scale and interval."""
    guide: str | None = None
    """The checksum of the guide's weights."""
    nfe: int
    solver: dict[str, Any]


class _Stored(BaseModel):
    format_version: Literal[1, 2] = 2
    solvers: list[_Fitted] = []


def fit_and_store(run: str | Path, sampler: Sampler, nfes: Sequence[int], count: int) -> None:
    """Fit on noise that no seed of `sample` or `sweep` gives, so that their errors are held-out ones."""
    if not Path(run).expanduser().is_dir():
        raise FmengineError(f"--fit stores its result with the model. Download {run} and give its folder.")

    def fit() -> None:
        field, stored = sampler.field, _read(sampler)
        start = sampler.start(range(sampler.available(count)), stream="fit")
        with progress_bar("Fitting") as update:
            fitter = ode.SolverFitter(
                sampler.velocity, start.x0, start.cond, sampler.batch_size, lambda done: update(done, len(start.x0))
            )
        kept = [one for one in stored.solvers if not _is_for(one, sampler) or one.nfe not in nfes]
        purpose = {"step": field.step, "weights": field.checksum, "guidance": _guidance(sampler)}
        purpose["guide"] = _guide(sampler)
        new = [_Fitted(**purpose, nfe=nfe, solver=fitter.fit(nfe)) for nfe in set(nfes)]
        with replacing(field.folder / SOLVERS_FILE) as draft:
            draft.write_text(_Stored(solvers=sorted(kept + new, key=lambda one: one.nfe)).model_dump_json())

    Ranks.connected().on_first_rank(fit)


def fitted_settings(sampler: Sampler) -> list[Setting]:
    """Those fitted to these very weights and this guidance."""
    matching = [one for one in _read(sampler).solvers if _is_for(one, sampler)]
    return [Setting(Setting.choose(nfe=one.nfe).options, one.solver) for one in matching]


def fitted_setting(sampler: Sampler, nfe: int | None, required: bool) -> Setting | None:
    setting = next((one for one in fitted_settings(sampler) if one.options.nfe == nfe), None)
    if required and not setting:
        raise FmengineError(
            "The model has no solver fitted to its weights at this --nfe, --guidance and --guide. "
            "Run `fmengine sweep --fit`."
        )
    return setting


def _is_for(fitted: _Fitted, sampler: Sampler) -> bool:
    field = sampler.field
    by_step = fitted.weights is None and field.config.begun_in_format == 1 and fitted.step == field.step
    same_guidance = (fitted.guidance, fitted.guide) == (_guidance(sampler), _guide(sampler))
    return sampler.takes_fitted_solvers and same_guidance and (by_step or fitted.weights == field.checksum)


def _guide(sampler: Sampler) -> str | None:
    request = sampler.request
    return None if request.guide is None or request.guidance == 1 else request.guide.checksum


def _guidance(sampler: Sampler) -> tuple[float, float, float] | None:
    request = sampler.request
    return None if request.guidance == 1 else (request.guidance, *request.guidance_interval)


def _read(sampler: Sampler) -> _Stored:
    file = sampler.field.folder / SOLVERS_FILE
    try:
        return _Stored.model_validate_json(file.read_bytes()) if file.is_file() else _Stored()
    except ValidationError:
        raise FmengineError(f"{file} is damaged or from a newer fmengine. Delete it and fit again.") from None
