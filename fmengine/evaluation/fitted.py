"""Few-step solvers fitted to one model, and kept with it in solvers.json."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from torch import Tensor

from fmengine import ode
from fmengine.errors import FmengineError
from fmengine.evaluation.sampler import Sampler, Setting
from fmengine.files import replacing
from fmengine.ode.fitting import fitted_steps
from fmengine.progress import progress_bar
from fmengine.ranks import Ranks
from fmengine.store.models import SOLVERS_FILE

log = logging.getLogger(__name__)

DEFAULT_NFE = 10
MOST_FITTED_SAMPLES = 100_000
_TRIAL_ELEMENTS = 2**12
_HARMLESS_MSE = 1e-6  # an eighth of a pixel's level, squared. Not far below, dopri5 is no judge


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
    for nfe in nfes:
        fitted_steps(sampler.velocity, nfe)  # refuse a bad budget before the references are paid for

    def fit() -> None:
        _read(sampler)  # a damaged file is refused now
        start = sampler.start(range(count), stream="fit")
        with progress_bar("Fitting") as update:
            fitter = ode.SolverFitter(
                sampler.velocity, start.x0, start.cond, sampler.batch_size, lambda done: update(done, len(start.x0))
            )
        trial = _Trial(sampler, first=count)
        for nfe in nfes:
            solver = fitter.fit(nfe)
            error, usual = (trial.error(Setting(Setting.choose(nfe=nfe).options, each)) for each in (solver, None))
            if error > max(2 * usual, _HARMLESS_MSE):
                log.warning(
                    f"The solver fitted at {nfe} NFE is not kept: on unseen noise its MSE is {error:.1e}, and "
                    f"multistep's is {usual:.1e}. Give a --fit-n above {count:,}, or use multistep."
                )
            else:
                _store(sampler, nfe, solver)

    Ranks.connected().on_first_rank(fit)


class _Trial:
    """A few samples that the fit has not seen. Fitted to too few, a solver suits those alone, yet `sample` takes it."""

    def __init__(self, sampler: Sampler, first: int) -> None:
        count = min(max(_TRIAL_ELEMENTS // sampler.field.space.dimensions, 4), 256)
        self._sampler, self._start = sampler, sampler.start(range(first, first + count), stream="fit")
        self._exact = self._solve(Setting.choose())

    def error(self, setting: Setting) -> float:
        """A failed solve counts as an infinite error, unless dopri5 failed too."""
        errors = (self._solve(setting) - self._exact).square().nan_to_num(math.inf)
        return errors[self._exact.isfinite()].mean().item()

    def _solve(self, setting: Setting) -> Tensor:
        x0, cond = self._start.x0, self._start.cond
        return self._sampler.integrator(setting, max(len(x0), 1))(x0, cond).x


def _store(sampler: Sampler, nfe: int, solver: dict[str, Any]) -> None:
    """Beside what the file holds now, which another sweep may have added to."""
    field, guidance, guide = sampler.field, _guidance(sampler), _guide(sampler)
    kept = [one for one in _read(sampler).solvers if one.nfe != nfe or not _is_for(one, sampler)]
    new = _Fitted(step=field.step, weights=field.checksum, guidance=guidance, guide=guide, nfe=nfe, solver=solver)
    with replacing(field.folder / SOLVERS_FILE) as draft:
        draft.write_text(_Stored(solvers=sorted([*kept, new], key=lambda one: one.nfe)).model_dump_json())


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
