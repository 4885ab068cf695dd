"""What minibatch OT does to the checkerboard's few-step error."""

from fmengine.evaluation.sweep import measure, settings
from study import Study, print_table

SEEDS = (0, 1)


def row(study: Study, coupling: str, seed: int) -> list[str]:
    run = study.points(f"flow.coupling={coupling}", f"seed={seed}")
    swept = measure(run.sampler(), settings(["euler"], [1, 4], []), 1024, reference_nfe=200)
    errors = [f"{point.mse:.1e}" for point in swept.points]
    return [coupling, str(seed), *errors, f"{swept.straightness:.2f}", f"{run.share_on_board():.2f}"]


if __name__ == "__main__":
    chosen = Study.from_command_line(__doc__, needs_data=False)
    print_table(
        ["Coupling", "Seed", "MSE, Euler at 1", "At 4", "Straightness", "Samples on the board"],
        (row(chosen, coupling, seed) for coupling in ("independent", "ot") for seed in SEEDS),
    )
