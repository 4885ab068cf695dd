from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fmengine.cli import options
from fmengine.files import refuse_existing


def sweep(
    runs: Annotated[list[str], Argument(help="Run folders or exports.")],
    out: Annotated[Path, Option(help="The folder for sweep.json and the pictures.")],
    n: Annotated[int, Option(*options.COUNT_FLAGS, min=1, help="Samples that the error is measured on.")] = 256,
    solver: Annotated[
        list[str] | None, Option(help="Repeatable; euler, midpoint, rk4, multistep and dopri5 by default.")
    ] = None,
    nfe: Annotated[list[int] | None, Option(min=1, help="Repeatable; 4, 8, 12, 20, 40 and 100 by default.")] = None,
    tol: Annotated[list[float] | None, Option(help="Repeatable; 1e-2, 1e-3 and 1e-5 by default.")] = None,
    error: Annotated[float, Option(min=0, help="Name the cheapest setting under this mean squared error.")] = 1e-4,
    reference_nfe: Annotated[int, Option(min=2, help="Midpoint evaluations of the reference solution.")] = 1000,
    score_against: Annotated[str | None, Option(help="Real images: also give each setting's Fréchet distance.")] = None,
    features: Annotated[str, Option(help="As for `fmengine score`.")] = "inception",
    score_n: Annotated[int, Option(min=2, help="Samples in each Fréchet distance.")] = 10_000,
    fit: Annotated[
        bool, Option("--fit", help="First fit a solver for each --nfe (10 by default) and store it with the model.")
    ] = False,
    fit_n: Annotated[int, Option(min=1, help="Reference solutions to fit to.")] = 256,
    seed: options.Seed = 0,
    guidance: options.Guidance = 1.0,
    guidance_interval: options.GuidanceInterval = (0.0, 1.0),
    images: options.Images = None,
    precision: options.Precision = "auto",
    kernels: options.Kernels = "auto",
    batch_size: options.BatchSize = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Measure each solver's error and speed by number of evaluations: the paper's Fig. 7."""
    from fmengine.evaluation import sweep as library
    from fmengine.evaluation.fitted import DEFAULT_NFE, fit_and_store, stored_solvers
    from fmengine.evaluation.generate import open_images_to_enlarge
    from fmengine.evaluation.runtime import open_field
    from fmengine.evaluation.sampling import Request, Sampler
    from fmengine.evaluation.sweep_report import describe_sweep, draw_run, run_names, write_report
    from fmengine.ranks import joined
    from fmengine.store import read_model

    tolerances = tol or library.TOLERANCES
    solvers = library.settings(
        solver or library.SOLVER_NAMES, nfe or library.NFES, tolerances, guidance != 1, strict=bool(solver)
    )
    sweeps = {}
    with joined() as ranks:
        ranks.on_first_rank(lambda: refuse_existing(out, overwrite))
        names = run_names(runs)
        for run in runs[1:]:
            read_model(run)  # a misspelt last run must not cost the sweeps before it
        for name, run in zip(names, runs, strict=True):
            field, precision_used = open_field(run, precision, min(tolerances), kernels)
            small = open_images_to_enlarge(field.config, images, False) if images else None
            sampler = Sampler(field, Request(seed, None, guidance, guidance_interval, small), batch_size)
            scoring = library.Scoring.open(sampler, score_against, features, score_n) if score_against else None
            if fit:
                fit_and_store(run, sampler, nfe or [DEFAULT_NFE], fit_n)
            sweeps[name] = library.sweep(sampler, [*solvers, *stored_solvers(sampler)], n, reference_nfe, scoring)
            if ranks.is_first:
                draw_run(name, sampler, sweeps[name], out)
                settings = {"n": n, "seed": seed, "reference_nfe": reference_nfe, "precision": precision_used}
                write_report(sweeps, settings | {"guidance": guidance, "device": str(ranks.device)}, error, out)
            options.say(describe_sweep(name, sweeps[name], error))
    options.say(f"Wrote {out / 'sweep.json'} and its pictures.")
