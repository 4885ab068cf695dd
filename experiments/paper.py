"""The paper's Table 1 and Fig. 7 at a scale that two CPU cores can reach. Without --data, the checkerboard alone."""

from collections.abc import Mapping

from fmengine.evaluation.plots import plot_plane, plot_sweeps
from fmengine.evaluation.sweep import measure, settings
from study import Run, Study, mean_and_spread, print_table

METHODS = ("ddpm", "score-matching", "scoreflow", "fm-diffusion", "fm-ot")
SEEDS = (0, 1, 2)
NFES = (4, 8, 12, 20, 40)
TARGET_MSE = 1e-3


def figure_7(study: Study, name: str, runs: Mapping[str, Run], count: int) -> dict[str, str]:
    """Draws the figure. Gives each method's straightness and its midpoint error at 20 NFE, as table cells."""
    solvers = settings(["euler", "midpoint", "rk4", "multistep"], NFES, [])
    sweeps = {method: measure(run.sampler(), solvers, count) for method, run in runs.items()}
    plot_sweeps({method: one.to_json(TARGET_MSE) for method, one in sweeps.items()}, study.out / name / "sweep.png")
    errors = {method: {str(point.setting): point.mse for point in one.points} for method, one in sweeps.items()}
    return {
        method: f"{errors[method]['midpoint at 20 NFE']:.1e} | {sweeps[method].straightness:.2f}" for method in runs
    }


def checkerboard(study: Study) -> None:
    runs = {method: [study.points(f"flow.method={method}", f"seed={seed}") for seed in SEEDS] for method in METHODS}
    cells = figure_7(study, "checkerboard-sweep", {method: seeds[0] for method, seeds in runs.items()}, 128)
    plot_plane(runs["fm-ot"][0].sampler(), study.out / "checkerboard-sweep" / "plane.png")
    print_table(
        ["Method", "bpd", "Samples on the board", "NFE", "MSE, midpoint at 20", "Straightness"],
        (
            [
                method,
                mean_and_spread((run.bpd() for run in seeds), 3),
                mean_and_spread((run.share_on_board() for run in seeds), 3),
                mean_and_spread((run.nfe() for run in seeds), 0),
                cells[method],
            ]
            for method, seeds in runs.items()
        ),
    )


def images(study: Study) -> None:
    runs = {method: study.images("tiny", f"flow.method={method}") for method in METHODS}
    cells = figure_7(study, "images-sweep", runs, 8)
    print_table(
        ["Method", "bpd", "Feature distance", "NFE", "MSE, midpoint at 20", "Straightness"],
        ([method, *run.quality(), cells[method]] for method, run in runs.items()),
    )


if __name__ == "__main__":
    chosen = Study.from_command_line(__doc__, needs_data=False)
    checkerboard(chosen)
    if chosen.data:
        images(chosen)
